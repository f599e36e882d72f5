#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include <nlohmann/json.hpp>

#include "secateur/io/mapped_file.hpp"
#include "secateur/io/stored_tensor.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Says what a file is that failed to open as safetensors, if it is a common stand-in.
inline void refuse_other_formats(const std::string& path, std::string_view content) {
  if (content.starts_with("version https://git-lfs")) {
    fail(path, " is a Git LFS pointer, not the weights; fetch them with `git lfs pull`");
  }
  const bool has_header = content.size() > 8 && content[8] == '{';
  const bool pickle =
      content.size() > 2 && content[0] == '\x80' && content[1] >= 2 && content[1] <= 5;
  if (!has_header && (pickle || content.starts_with("PK\x03\x04"))) {
    fail(path, " is a pickle or zip archive, as torch.save writes; convert it to safetensors");
  }
  if (content.starts_with("GGUF")) {
    fail(path, " is a GGUF file, not safetensors");
  }
}

inline bool is_counts(const nlohmann::json& value) {
  return value.is_array() &&
         std::all_of(value.begin(), value.end(),
                     [](const nlohmann::json& item) { return item.is_number_unsigned(); });
}

/// The tensor with this name in a range sorted by name, or null.
inline const io::stored_tensor* find_by_name(const std::vector<io::stored_tensor>& tensors,
                                             std::string_view name) {
  const auto found =
      std::partition_point(tensors.begin(), tensors.end(),
                           [&](const io::stored_tensor& one) { return one.name < name; });
  return found != tensors.end() && found->name == name ? &*found : nullptr;
}

}  // namespace detail

namespace io {

/// One safetensors file, checked and memory-mapped. Its tensors' bytes stay valid while it, or a
/// copy of it, lives.
class safetensors_file {
 public:
  /// The format's own limit.
  static constexpr std::uint64_t max_header_bytes = 100'000'000;

  explicit safetensors_file(const std::filesystem::path& path)
      : safetensors_file(path, detail::mapped_file(path)) {}

  /// The content of a file, from memory. Messages call it `name`.
  static safetensors_file from_bytes(std::string content, const std::string& name = "the data") {
    return {name, detail::mapped_file(std::make_shared<std::string>(std::move(content)))};
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// In name order.
  [[nodiscard]] const std::vector<stored_tensor>& tensors() const { return tensors_; }
  /// Null if there is none of that name.
  [[nodiscard]] const stored_tensor* find(std::string_view name) const {
    return detail::find_by_name(tensors_, name);
  }
  [[nodiscard]] const io::metadata& metadata() const { return metadata_; }
  /// The whole file.
  [[nodiscard]] std::span<const std::byte> bytes() const { return file_.bytes(); }
  /// All that comes before the data: the length of the header, and the header.
  [[nodiscard]] std::span<const std::byte> header_bytes() const {
    return bytes().first(data_start_);
  }

 private:
  safetensors_file(std::filesystem::path path, detail::mapped_file file)
      : path_(std::move(path)), file_(std::move(file)) {
    const nlohmann::json header = read_header();
    for (const auto& item : header.items()) {
      if (item.key() == "__metadata__") {
        read_metadata(item.value());
      } else {
        read_tensor(item.key(), item.value());
      }
    }
    require_exact_cover();
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    detail::fail(path_.string(), parts...);
  }

  nlohmann::json read_header() {
    const std::string_view content = file_.text();
    const std::uint64_t length =
        content.size() < 8 ? 0 : detail::load<std::uint64_t>(content.data());
    if (content.size() < 8 || length > content.size() - 8 || length > max_header_bytes) {
      detail::refuse_other_formats(path_.string(), content);
      if (content.size() < 8) {
        refuse(content.empty() ? " is empty" : " is truncated: it has under 8 bytes");
      }
      if (length > max_header_bytes) {
        refuse(" is not a safetensors file: its first 8 bytes give a header of ", length,
               " bytes, and the limit is ", max_header_bytes);
      }
      refuse(" is truncated: it has ", content.size(), " bytes but its header alone takes ",
             length + 8);
    }
    data_start_ = 8 + length;
    nlohmann::json header = nlohmann::json::parse(content.substr(8, length), nullptr, false);
    if (!header.is_object()) {
      detail::refuse_other_formats(path_.string(), content);
      refuse(" is not a safetensors file: its header is not a JSON object");
    }
    return header;
  }

  void read_metadata(const nlohmann::json& entries) {
    if (!entries.is_null() && !entries.is_object()) {
      refuse(": __metadata__ is not an object");
    }
    for (const auto& item : entries.items()) {
      if (!item.value().is_string()) {
        refuse(": the metadata entry \"", item.key(), "\" is not a string");
      }
      metadata_[item.key()] = item.value().get<std::string>();
    }
  }

  void read_tensor(const std::string& name, const nlohmann::json& entry) {
    // The reference reader also takes the three fields as a list.
    const auto field = [&](const char* key, std::size_t place) -> const nlohmann::json& {
      if (entry.is_array() && entry.size() == 3) {
        return entry[place];
      }
      if (!entry.contains(key)) {
        refuse(": tensor \"", name, "\" has no ", key);
      }
      return entry[key];
    };
    const nlohmann::json& dtype = field("dtype", 0);
    const nlohmann::json& shape = field("shape", 1);
    const nlohmann::json& offsets = field("data_offsets", 2);
    if (!dtype.is_string() || !detail::is_counts(shape) || !detail::is_counts(offsets) ||
        offsets.size() != 2 || offsets[0].get<std::uint64_t>() > offsets[1].get<std::uint64_t>()) {
      refuse(": tensor \"", name, "\" has a malformed dtype, shape or data_offsets");
    }
    const auto first = offsets[0].get<std::uint64_t>();
    const auto last = offsets[1].get<std::uint64_t>();
    stored_tensor tensor{name, dtype.get<std::string>(), shape.get<std::vector<std::uint64_t>>()};
    detail::require_stored_size(tensor, last - first, path_.string());
    const std::span<const std::byte> data = bytes().subspan(data_start_);
    if (last > data.size()) {
      refuse(" is truncated: it has ", data.size(), " bytes of data but tensor \"", name,
             "\" ends at byte ", last);
    }
    tensor.bytes = data.subspan(first, last - first);
    tensors_.push_back(std::move(tensor));
  }

  void require_exact_cover() const {
    std::vector<std::tuple<const std::byte*, std::size_t, const std::string*>> in_file_order;
    in_file_order.reserve(tensors_.size());
    for (const stored_tensor& tensor : tensors_) {
      in_file_order.emplace_back(tensor.bytes.data(), tensor.bytes.size(), &tensor.name);
    }
    std::sort(in_file_order.begin(), in_file_order.end());
    const std::byte* next = bytes().data() + data_start_;
    for (const auto& [data, size, name] : in_file_order) {
      if (data != next) {
        refuse(": tensor \"", *name, data < next ? "\" overlaps another" : "\" follows a gap");
      }
      next += size;
    }
    if (const std::byte* const end = bytes().data() + bytes().size(); next != end) {
      refuse(" has ", end - next, " bytes after its last tensor");
    }
  }

  std::filesystem::path path_;
  detail::mapped_file file_;
  std::size_t data_start_ = 0;
  std::vector<stored_tensor> tensors_;
  io::metadata metadata_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
