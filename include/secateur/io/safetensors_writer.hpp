#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "secateur/io/file_batch.hpp"
#include "secateur/io/safetensors_file.hpp"

namespace SECATEUR_NAMESPACE {
namespace io {

/// Adds a new safetensors file to a batch. Tensors go widest dtype first, then in name order, so
/// each is aligned and the same tensors always give the same bytes. Text must be UTF-8.
inline void write_safetensors(file_batch& batch, const std::filesystem::path& path,
                              std::vector<stored_tensor> tensors, const metadata& text = {}) {
  std::sort(tensors.begin(), tensors.end(), [](const stored_tensor& a, const stored_tensor& b) {
    const std::uint64_t a_bits = detail::stored_bits(a.dtype);
    const std::uint64_t b_bits = detail::stored_bits(b.dtype);
    return a_bits != b_bits ? a_bits > b_bits : a.name < b.name;
  });
  auto header = nlohmann::json::object();
  std::uint64_t offset = 0;
  for (const stored_tensor& tensor : tensors) {
    detail::require_stored_size(tensor, tensor.bytes.size(), path.string());
    if (tensor.name == "__metadata__" || header.contains(tensor.name)) {
      detail::fail(path.string(), ": the tensor name \"", tensor.name, "\" is taken");
    }
    header[tensor.name] = {{"dtype", tensor.dtype},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  if (!text.empty()) {
    header["__metadata__"] = text;
  }
  // The two ways of passing over bytes that are not UTF-8 agree only if there are none.
  using on_bad_text = nlohmann::json::error_handler_t;
  std::string json = header.dump(-1, ' ', false, on_bad_text::replace);
  if (json != header.dump(-1, ' ', false, on_bad_text::ignore)) {
    detail::fail(path.string(), ": a tensor name or metadata entry is not UTF-8");
  }
  json.append((8 - json.size() % 8) % 8, ' ');
  const std::uint64_t length = json.size();
  if (length > safetensors_file::max_header_bytes) {
    detail::fail(path.string(), ": the header would take ", length, " bytes, and the limit is ",
                 safetensors_file::max_header_bytes);
  }

  file_batch::file& file = batch.add(path);
  file.write(0, std::as_bytes(std::span(&length, 1)));
  file.write(8, std::as_bytes(std::span(json)));
  offset = 8 + length;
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

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
