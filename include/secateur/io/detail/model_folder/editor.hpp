#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/io/detail/files/spool_file.hpp"
#include "secateur/io/detail/json/fields.hpp"
#include "secateur/io/detail/model_folder/target.hpp"
#include "secateur/io/safetensors_writer.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// If `json` is a header of just these tensors and this text, puts the tensors in its order.
inline bool take_order_of(std::string_view json, std::vector<io::stored_tensor>& tensors,
                          const io::metadata& text, const std::string& where) {
  // Counting first keeps a hostile file from making the parser build much.
  std::size_t most = text.size() + 2;
  for (const io::stored_tensor& tensor : tensors) {
    most += 6 + tensor.shape.size();
  }
  json_cursor cursor(json);
  cursor.skip();
  cursor.finish();
  if (!cursor.ok() || cursor.skipped() > most) {
    return false;
  }
  const nlohmann::json header = nlohmann::json::parse(json, nullptr, false);
  std::map<std::string, std::vector<std::uint64_t>> offsets;
  for (const io::stored_tensor& tensor : tensors) {
    const auto entry = header.find(tensor.name);
    if (entry == header.end() || !entry->contains("data_offsets") ||
        !is_counts((*entry)["data_offsets"])) {
      return false;
    }
    (*entry)["data_offsets"].get_to(offsets[tensor.name]);
  }
  std::vector<io::stored_tensor> ordered = tensors;
  std::sort(ordered.begin(), ordered.end(),
            [&](const auto& a, const auto& b) { return offsets[a.name] < offsets[b.name]; });
  nlohmann::json expected = header_object(ordered, text, where);
  if (text.empty() && header.contains("__metadata__") && header["__metadata__"].empty()) {
    expected["__metadata__"] =
        header["__metadata__"].is_null() ? nlohmann::json() : nlohmann::json::object();
  }
  // As text, since the number 4.0 equals 4 but is no offset.
  if (expected.dump() != header.dump()) {
    return false;
  }
  tensors = std::move(ordered);
  return true;
}

/// Writes a model again with other tensors in the same files, and the index to match. It holds no
/// tensor in memory. The source and the batch must outlive it.
class model_editor {
 public:
  using sink = std::function<void(std::span<const std::byte>)>;
  /// Gives all the bytes of a tensor to the sink, in order.
  using producer = std::function<void(const sink&)>;

  /// Without a batch it writes nothing, but does the rest. `written` is as for `model_target`.
  model_editor(io::file_batch* batch, const io::safetensors_model& source,
               const std::filesystem::path& target,
               const std::vector<std::filesystem::path>& written = {})
      : batch_(batch), source_(source) {
    if (batch != nullptr) {
      target_.emplace(source, target, written).begin(*batch);
    }
    for (const io::safetensors_file& file : source.files()) {
      shard& one = shards_[&file];
      one.out = batch != nullptr ? &batch->add(target_->path_of(file)) : nullptr;
      one.text = file.metadata();
      for (const io::stored_tensor& tensor : file.tensors()) {
        one.pieces[tensor.name] = {tensor, {}};
        homes_[tensor.name] = &file;
      }
    }
  }
  model_editor(const model_editor&) = delete;
  model_editor& operator=(const model_editor&) = delete;
  ~model_editor() = default;

  /// The file of the source that has, or will have, this tensor. Null if there is none.
  [[nodiscard]] const io::safetensors_file* file_of(const std::string& name) const {
    const auto found = homes_.find(name);
    return found != homes_.end() ? found->second : nullptr;
  }

  io::metadata& metadata_of(const io::safetensors_file& file) { return edit(file).text; }

  /// The file gets this header, and so its order and padding, if it describes the new content.
  void prefer_header(const io::safetensors_file& file, std::string_view json) {
    edit(file).preferred = json;
  }

  void remove(const std::string& name) {
    edit(*homes_.at(name)).pieces.erase(name);
    homes_.erase(name);
  }

  /// Adds a tensor whose bytes `finish` will ask for.
  void add(const io::safetensors_file& file, io::stored_tensor tensor, producer produce) {
    if (!homes_.emplace(tensor.name, &file).second) {
      fail(file.path().string(), ": the tensor name ", in_quotes(tensor.name), " is taken");
    }
    tensor.bytes = {};
    edit(file).pieces[tensor.name] = {tensor, std::move(produce)};
  }

  /// Adds a tensor whose bytes need not outlast the call.
  void add(const io::safetensors_file& file, const io::stored_tensor& tensor) {
    raise_if(check_stored_size(tensor, tensor.bytes.size(), file.path().string()));
    if (!target_) {
      return add(file, tensor, [](const sink& /*take*/) {});
    }
    if (!spool_) {
      spool_.emplace(target_->path_of(file));
    }
    add(file, tensor,
        [this, offset = spool_->append(tensor.bytes),
         count = tensor.bytes.size()](const sink& take) { spool_->read(offset, count, take); });
  }

  /// Writes the files, and calls `after(tensor)` for each tensor. Returns their bytes.
  std::uint64_t finish(const std::function<void(const io::stored_tensor&)>& after = {}) {
    std::uint64_t total = 0;
    for (const io::safetensors_file& file : source_.files()) {
      total += write(file, after);
    }
    spool_.reset();
    if (target_ && source_.is_sharded()) {
      write_index();
    }
    return total;
  }

 private:
  struct piece {
    io::stored_tensor tensor;
    producer produce;  ///< None if the tensor has its bytes.
  };
  struct shard {
    io::file_batch::file* out = nullptr;
    std::map<std::string, piece> pieces;
    io::metadata text;
    std::string preferred;
    bool edited = false;
  };

  shard& edit(const io::safetensors_file& file) {
    shard& one = shards_.at(&file);
    one.edited = true;
    return one;
  }

  std::uint64_t write(const io::safetensors_file& file,
                      const std::function<void(const io::stored_tensor&)>& after) {
    const shard& one = shards_.at(&file);
    std::uint64_t offset = 0;
    const sink take = [&](std::span<const std::byte> bytes) {
      if (one.out != nullptr) {
        one.out->write(offset, bytes);
      }
      offset += bytes.size();
    };
    if (!one.edited) {
      take(file.bytes());
      return offset;
    }
    const std::string where = file.path().string();
    std::vector<io::stored_tensor> tensors;
    tensors.reserve(one.pieces.size());
    for (const auto& [name, held] : one.pieces) {
      tensors.push_back(held.tensor);
    }
    sort_for_alignment(tensors);
    const std::string header = take_order_of(one.preferred, tensors, one.text, where)
                                   ? with_header_length(one.preferred)
                                   : padded_header(header_object(tensors, one.text, where), where);
    take(std::as_bytes(std::span(header)));
    for (const io::stored_tensor& tensor : tensors) {
      const std::uint64_t end = offset + data_bytes_of(tensor);
      const producer& produce = one.pieces.at(tensor.name).produce;
      produce ? produce(take) : take(tensor.bytes);
      offset = end;
      if (after) {
        after(tensor);
      }
    }
    return offset;
  }

  void write_index() {
    const mapped_file old(source_.entry());
    if (std::none_of(shards_.begin(), shards_.end(),
                     [](const auto& one) { return one.second.edited; })) {
      return batch_->add(target_->entry(), old.bytes());
    }
    // Laid out as transformers does it. The rest of the index stays as it is written.
    std::string places = "{";
    std::uint64_t total = 0;
    for (const auto& [name, file] : homes_) {
      places += concat(places.size() > 1 ? "," : "", "\n    ", json_text(name), ": ",
                       json_text(model_target::shard_name(source_, *file).generic_string()));
      total += data_bytes_of(shards_.at(file).pieces.at(name).tensor);
    }
    const std::string_view index = without_byte_order_mark(old.text());
    json_cursor json(index);
    std::string text;
    std::size_t copied = 0;
    const auto replace_value = [&](const std::string& value) {
      json.peek();
      text.append(index.substr(copied, json.offset() - copied)).append(value);
      json.skip();
      copied = json.offset();
    };
    json.members([&](const std::string& key) {
      const bool is_object = json.peek() == json_kind::object;
      if (is_object && key == "weight_map") {
        replace_value(places + "\n  }");
      } else if (is_object && key == "metadata") {
        json.members([&](const std::string& inner) {
          inner == "total_size" ? replace_value(std::to_string(total)) : json.skip();
        });
      } else {
        json.skip();
      }
    });
    text.append(index.substr(copied));
    batch_->add(target_->entry(), std::as_bytes(std::span(text)));
  }

  io::file_batch* batch_;
  const io::safetensors_model& source_;
  std::optional<model_target> target_;
  std::optional<spool_file> spool_;
  std::map<const io::safetensors_file*, shard> shards_;
  std::map<std::string, const io::safetensors_file*> homes_;
};

}  // namespace SECATEUR_NAMESPACE::detail
