#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "secateur/io/safetensors_writer.hpp"
#include "secateur/mask/mask_view.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

inline constexpr const char* version_key = "secateur.version";
inline constexpr const char* file_version = "1";
inline constexpr std::string_view mask_prefix = "mask/";

}  // namespace detail

namespace io {

/// Masks by the name of their tensor.
using named_masks = std::map<std::string, mask_view<host>>;

/// Adds a safetensors file of masks to a batch. docs/formats.md gives the layout.
inline void write_masks(file_batch& batch, const std::filesystem::path& path,
                        const named_masks& masks) {
  std::vector<stored_tensor> tensors;
  metadata text{{detail::version_key, detail::file_version}};
  for (const auto& [name, bits] : masks) {
    const auto bytes = static_cast<std::size_t>(bits.byte_count());
    tensors.push_back({std::string(detail::mask_prefix) + name,
                       "U8",
                       {bytes},
                       std::as_bytes(std::span(bits.data(), bytes))});
    text[tensors.back().name] = to_string(bits.shape());
  }
  write_safetensors(batch, path, std::move(tensors), text);
}

/// Writes one file, atomically and durably.
inline void write_masks(const std::filesystem::path& path, const named_masks& masks) {
  file_batch batch;
  write_masks(batch, path, masks);
  batch.commit();
}

/// The masks in a file that `write_masks` wrote, as views of its mapping.
inline named_masks read_masks(const safetensors_file& file) {
  const std::string where = file.path().string();
  const auto entry = [&](const std::string& key) {
    const auto found = file.metadata().find(key);
    return found == file.metadata().end() ? "" : found->second;
  };
  const std::string version = entry(detail::version_key);
  if (version.empty()) {
    detail::fail(where, " holds no masks: its metadata has no ", detail::version_key);
  }
  if (version != detail::file_version) {
    detail::fail(where, " has format version ", version, "; this release reads version ",
                 detail::file_version);
  }
  named_masks masks;
  for (const stored_tensor& tensor : file.tensors()) {
    if (tensor.name.starts_with(detail::mask_prefix)) {
      const auto extents = nlohmann::json::parse(entry(tensor.name), nullptr, false);
      if (!detail::is_counts(extents) || tensor.dtype != "U8") {
        detail::fail(where, ": \"", tensor.name, "\" is not U8 with a shape in the metadata");
      }
      const shape logical = extents.get<std::vector<std::uint64_t>>();
      if (detail::ceil_div(logical.size(), 8) != std::ssize(tensor.bytes)) {
        detail::fail(where, ": \"", tensor.name, "\" has ", tensor.bytes.size(),
                     " bytes, which is not the size of a mask of shape ", logical);
      }
      masks.emplace(tensor.name.substr(detail::mask_prefix.size()),
                    mask_view{tensor.bytes.data(), tensor.bytes.size(), logical});
    }
  }
  return masks;
}
named_masks read_masks(const safetensors_file&& file) = delete;

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
