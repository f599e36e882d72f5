#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "secateur/io/file_batch.hpp"
#include "secateur/io/safetensors_file.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The bytes that dtype and shape call for.
inline std::uint64_t data_bytes_of(const io::stored_tensor& tensor) {
  const std::uint64_t bits = stored_bits(tensor.dtype);
  const auto count = static_cast<std::uint64_t>(tensor.size());
  return count / 8 * bits + count % 8 * bits / 8;
}

/// Widest dtype first, so that each tensor is aligned with no gaps, which the format forbids.
inline void sort_for_alignment(std::vector<io::stored_tensor>& tensors) {
  using io::stored_tensor;
  std::sort(tensors.begin(), tensors.end(), [](const stored_tensor& a, const stored_tensor& b) {
    const std::uint64_t a_bits = stored_bits(a.dtype);
    const std::uint64_t b_bits = stored_bits(b.dtype);
    return a_bits != b_bits ? a_bits > b_bits : a.name < b.name;
  });
}

inline void require_within(const std::string& where, std::size_t count, std::size_t most,
                           const char* what) {
  if (count > most) {
    fail(where, " would have ", count, what, ", and the limit is ", most);
  }
}

/// The header for tensors in this order. It does not look at their bytes.
inline nlohmann::json header_object(const std::vector<io::stored_tensor>& tensors,
                                    const io::metadata& text, const std::string& where) {
  require_within(where, tensors.size(), io::max_tensors, " tensors");
  require_within(where, text.size(), io::max_metadata_entries, " metadata entries");
  for (const auto& entry : text) {
    require_within(where, entry.first.size(), io::max_name_bytes, " bytes in a metadata key");
  }
  auto header = nlohmann::json::object();
  std::uint64_t offset = 0;
  for (const io::stored_tensor& tensor : tensors) {
    require_within(where, tensor.name.size(), io::max_name_bytes, " bytes in a tensor's name");
    if (tensor.name == "__metadata__" || header.contains(tensor.name)) {
      fail(where, ": the tensor name \"", tensor.name, "\" is taken");
    }
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + data_bytes_of(tensor)}}};
    offset += data_bytes_of(tensor);
  }
  if (!text.empty()) {
    header["__metadata__"] = text;
  }
  return header;
}

inline std::string with_header_length(std::string_view json) {
  const std::uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(json);
}

/// All that comes before the data, padded so that the data is aligned to 8 bytes.
inline std::string padded_header(const nlohmann::json& header, const std::string& where) {
  // The two ways of passing over bytes that are not UTF-8 agree only if there are none.
  using on_bad_text = nlohmann::json::error_handler_t;
  std::string json = header.dump(-1, ' ', false, on_bad_text::replace);
  if (json != header.dump(-1, ' ', false, on_bad_text::ignore)) {
    fail(where, ": a tensor name or metadata entry is not UTF-8");
  }
  json.append((8 - json.size() % 8) % 8, ' ');
  require_within(where, json.size(), io::max_header_bytes, " bytes in its header");
  return with_header_length(json);
}

/// The same, from tensors that it puts in the order of their data.
inline std::string safetensors_header(std::vector<io::stored_tensor>& tensors,
                                      const io::metadata& text, const std::string& where) {
  for (const io::stored_tensor& tensor : tensors) {
    raise_if(check_stored_size(tensor, tensor.bytes.size(), where));
  }
  sort_for_alignment(tensors);
  return padded_header(header_object(tensors, text, where), where);
}

}  // namespace detail

namespace io {

/// Adds a new safetensors file to a batch. Tensors go widest dtype first, then in name order, so
/// each is aligned and the same tensors always give the same bytes. Text must be UTF-8.
inline void write_safetensors(file_batch& batch, const std::filesystem::path& path,
                              std::vector<stored_tensor> tensors, const metadata& text = {}) {
  const std::string header = detail::safetensors_header(tensors, text, path.string());
  file_batch::file& file = batch.add(path);
  file.write(0, std::as_bytes(std::span(header)));
  std::uint64_t offset = header.size();
  for (const stored_tensor& tensor : tensors) {
    file.write(offset, tensor.bytes);
    offset += tensor.bytes.size();
  }
}

/// Writes one file, atomically and durably.
inline void write_safetensors(const std::filesystem::path& path, std::vector<stored_tensor> tensors,
                              const metadata& text = {}) {
  file_batch batch;
  write_safetensors(batch, path, std::move(tensors), text);
  batch.commit();
}

/// The same file, in memory.
[[nodiscard]] inline std::string safetensors_bytes(std::vector<stored_tensor> tensors,
                                                   const metadata& text = {}) {
  std::string content = detail::safetensors_header(tensors, text, "the data");
  for (const stored_tensor& tensor : tensors) {
    content.append(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
  }
  return content;
}

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
