#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "secateur/io/detail/safetensors/sealed_file.hpp"
#include "secateur/mask/mask_view.hpp"

namespace SECATEUR_NAMESPACE {
namespace io {

/// Masks by the name of their tensor.
using named_masks = std::map<std::string, mask_view<host>>;

}  // namespace io

namespace detail {

inline void store_mask(const std::string& name, const mask_view<host>& bits,
                       std::vector<io::stored_tensor>& tensors, io::metadata& text) {
  const auto bytes = static_cast<std::size_t>(bits.byte_count());
  tensors.push_back(
      {mask_prefix + name, "U8", {bytes}, std::as_bytes(std::span(bits.data(), bytes))});
  text[tensors.back().name] = to_string(bits.shape());
}

inline io::named_masks stored_masks(const io::safetensors_file& file) {
  const std::string where = file.path().string();
  io::named_masks masks;
  for (const io::stored_tensor& tensor : file.tensors()) {
    if (tensor.name.starts_with(mask_prefix)) {
      const auto extents = parse_counts(entry_of(file, tensor.name), max_rank);
      if (!extents || tensor.dtype != "U8") {
        fail(where, ": ", in_quotes(tensor.name), " is not U8 with a shape in the metadata");
      }
      const shape logical = *extents;
      if (ceil_div(logical.size(), 8) != std::ssize(tensor.bytes)) {
        fail(where, ": ", in_quotes(tensor.name), " has ", tensor.bytes.size(),
             " bytes, which is not the size of a mask of shape ", logical);
      }
      masks.emplace(tensor.name.substr(std::string_view(mask_prefix).size()),
                    mask_view{tensor.bytes.data(), tensor.bytes.size(), logical});
    }
  }
  return masks;
}

}  // namespace detail

namespace io {

/// Adds a checkpoint that holds only masks to a batch. docs/formats.md gives the layout.
inline void write_masks(file_batch& batch, const std::filesystem::path& path,
                        const named_masks& masks) {
  std::vector<stored_tensor> tensors;
  metadata text;
  for (const auto& [name, bits] : masks) {
    detail::store_mask(name, bits, tensors, text);
  }
  write_safetensors(batch, path, tensors, detail::sealed(tensors, std::move(text)));
}

/// Writes one file, atomically and durably.
inline void write_masks(const std::filesystem::path& path, const named_masks& masks) {
  file_batch batch;
  write_masks(batch, path, masks);
  batch.commit();
}

/// The masks in any checkpoint, which is checked first, as views of its mapping.
inline named_masks read_masks(const safetensors_file& file) {
  detail::require_sealed(file, "masks");
  return detail::stored_masks(file);
}
named_masks read_masks(const safetensors_file&& file) = delete;

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
