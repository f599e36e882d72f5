#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/io/detail/json/fields.hpp"
#include "secateur/io/detail/packed/format.hpp"
#include "secateur/io/safetensors_writer.hpp"

// The headers and the index of a model whose tensors have changed.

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
  json_cursor again(json);
  nlohmann::json header;
  read_json(again, header);
  if (!again.ok()) {
    return false;
  }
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

/// The header of what takes the place of `old`, with the tensors put in the order of their data.
/// `text` is the old metadata, with the descriptions of the tensors that are packed now.
///
/// A file that becomes packed keeps its old header in its metadata. Once it has no packed tensor
/// left it gets that back, and so the bytes that it had.
inline std::string new_header(const io::safetensors_file& old,
                              std::vector<io::stored_tensor>& tensors, io::metadata text) {
  const std::string where = old.path().string();
  const bool was_packed = old.metadata().contains(packed_version_key);
  const auto first = text.lower_bound(std::string(packed_description_prefix));
  std::string kept;
  if (was_packed && (first == text.end() || !first->first.starts_with(packed_description_prefix))) {
    kept = std::move(text[packed_header_key]);
    std::erase_if(text, [](const auto& one) { return is_packed_key(one.first); });
  } else if (const auto json = old.header_bytes().subspan(8);
             !was_packed && text.contains(packed_version_key) &&
             json.size() <= io::max_header_bytes / 10) {
    text[packed_header_key].assign(reinterpret_cast<const char*>(json.data()), json.size());
  }
  sort_for_alignment(tensors);
  return take_order_of(kept, tensors, text, where)
             ? with_header_length(kept)
             : padded_header(header_object(tensors, text, where), where);
}

/// The index with another "weight_map" and "total_size", laid out as transformers does it. The rest
/// stays as it is written. `places` gives each tensor's position in `shards`.
inline std::string new_index(std::string_view old,
                             const std::map<std::string_view, std::size_t>& places,
                             const std::vector<std::string>& shards, std::uint64_t total) {
  std::string listed = "{";
  for (const auto& [name, shard] : places) {
    listed += concat(listed.size() > 1 ? "," : "", "\n    ", json_text(std::string(name)), ": ",
                     json_text(shards[shard]));
  }
  const std::string_view index = without_byte_order_mark(old);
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
      replace_value(listed + "\n  }");
    } else if (is_object && key == "metadata") {
      json.members([&](const std::string& inner) {
        inner == "total_size" ? replace_value(std::to_string(total)) : json.skip();
      });
    } else {
      json.skip();
    }
  });
  return text.append(index.substr(copied));
}

}  // namespace SECATEUR_NAMESPACE::detail
