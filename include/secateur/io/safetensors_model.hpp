#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>
#include <filesystem>
#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/io/detail/model_folder/bounds.hpp"
#include "secateur/io/detail/model_folder/names.hpp"
#include "secateur/io/safetensors_file.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Calls `on_entry(tensor, shard)` for each entry of an index's "weight_map", and keeps none.
/// Returns what is wrong with it.
template <class OnEntry>
problem read_index(const std::string& where, std::string_view text, const OnEntry& on_entry) {
  if (text.size() > io::max_header_bytes) {
    return refusal(where, " has ", text.size(), " bytes, and the limit of a shard index is ",
                   io::max_header_bytes);
  }
  json_cursor json(without_byte_order_mark(text));
  std::size_t maps = 0;
  std::size_t entries = 0;
  const auto read_entry = [&](const std::string& tensor) {
    if (++entries > io::max_tensors) {
      return json.stop("too many");
    }
    const std::string name = json.peek() == json_kind::text ? json.text(PATH_MAX) : "";
    if (json.ok()) {
      on_entry(tensor, name);
    }
  };
  if (json.peek() == json_kind::object) {
    json.members([&](const std::string& key) {
      const bool is_map = key == "weight_map" && json.peek() == json_kind::object;
      maps += is_map ? 1 : 0;
      is_map ? json.members(read_entry) : json.skip();
    });
  } else {
    json.skip();
  }
  json.finish();
  if (entries > io::max_tensors) {
    return refusal(where, " lists more tensors than the limit of ", io::max_tensors);
  }
  if (!json.ok()) {
    const problem other = other_format(where, text);
    return other ? *other
                 : refusal(where,
                           " is not a shard index: it is not valid JSON in UTF-8: ", json.fault(),
                           ", at byte ", json.offset());
  }
  if (maps != 1) {
    return refusal(where, " is not a shard index: it has ", maps == 0 ? "no" : "more than one",
                   R"( "weight_map" object)");
  }
  return {};
}

}  // namespace detail

namespace io {

/// The tensors of a safetensors file, of the shards that an index names, or of a folder that holds
/// either. Their bytes stay valid while the model, or a copy of it, lives. If a killed `file_batch`
/// left it half replaced, opening it first puts the old files back.
class safetensors_model {
 public:
  explicit safetensors_model(const std::filesystem::path& path) : entry_(path) {
    std::error_code unreadable;  // opening the path then reports it
    is_folder_ = std::filesystem::is_directory(path, unreadable);
    if (is_folder_ || is_sharded()) {
      detail::raise_if(detail::settle_folder(is_folder_ ? path : path.parent_path()));
    }
    if (is_folder_) {
      entry_ = detail::model_in_folder(path);
    }
    if (is_sharded()) {
      read_shards();
    } else {
      tensors_ = files_.emplace_back(entry_).tensors();
    }
  }

  /// In name order, across all shards.
  [[nodiscard]] const std::vector<stored_tensor>& tensors() const { return tensors_; }
  /// Null if there is none of that name.
  [[nodiscard]] const stored_tensor* find(std::string_view name) const {
    return detail::find_by_name(tensors_, name);
  }
  [[nodiscard]] const std::vector<safetensors_file>& files() const { return files_; }
  /// The index, or else the only file.
  [[nodiscard]] const std::filesystem::path& entry() const { return entry_; }
  [[nodiscard]] bool is_sharded() const { return detail::is_index_name(entry_); }
  /// Whether it was opened by the name of its folder.
  [[nodiscard]] bool is_folder() const { return is_folder_; }

 private:
  void read_shards() {
    const std::string where = entry_.string();
    const auto identity = [&] {
      struct stat status{};
      ::stat(entry_.c_str(), &status);
      return status.st_ino;
    };
    const ino_t first_seen = identity();
    const detail::mapped_file text(entry_);
    const auto for_each_entry = [&](const auto& use) {
      detail::raise_if(detail::read_index(where, text.text(), use));
    };
    // The index may spell one file in several ways. As paths, names could take 25 times the room.
    std::map<std::string, std::string> spellings;
    std::map<std::string, std::size_t> places;
    for_each_entry([&](const std::string& tensor, const std::string& name) {
      if (spellings.contains(name)) {
        return;
      }
      if (spellings.size() == max_shards) {
        detail::fail(where, " names more shards than the limit of ", max_shards);
      }
      const auto shard = std::filesystem::path(name).lexically_normal();
      if (!detail::is_plain_relative(shard) || name.find('\0') != std::string::npos) {
        detail::fail(where, ": the shard of tensor ", detail::in_quotes(tensor),
                     " must be a file inside the model's folder, and not a hidden one");
      }
      places[spellings[name] = shard.string()] = 0;
    });
    detail::header_totals totals;
    const detail::model_bounds bounds(entry_);
    for (auto& [shard, place] : places) {
      bounds.require_readable(shard);
      const std::filesystem::path path = entry_.parent_path() / shard;
      place = files_.size();
      files_.push_back(
          safetensors_file::read(path, detail::mapped_file::try_open(path), totals).value());
    }
    // A writer takes the index away before it touches a shard, and brings a new one after the last.
    if (identity() != first_seen) {
      detail::fail(where, " was replaced while its shards were being opened");
    }
    for_each_entry([&](const std::string& tensor, const std::string& name) {
      if (files_[places.at(spellings.at(name))].find(tensor) == nullptr) {
        detail::fail(where, " lists tensor ", detail::in_quotes(tensor), " in ", name,
                     ", which lacks it");
      }
    });
    tensors_.reserve(totals.tensors);
    for (const safetensors_file& file : files_) {
      tensors_.insert(tensors_.end(), file.tensors().begin(), file.tensors().end());
    }
    std::sort(tensors_.begin(), tensors_.end(), detail::name_order);
    const auto twice = std::adjacent_find(
        tensors_.begin(), tensors_.end(),
        [](const stored_tensor& a, const stored_tensor& b) { return a.name == b.name; });
    if (twice != tensors_.end()) {
      detail::fail(where, ": tensor ", detail::in_quotes(twice->name), " is in two shards");
    }
  }

  std::filesystem::path entry_;
  bool is_folder_ = false;
  std::vector<safetensors_file> files_;
  std::vector<stored_tensor> tensors_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
