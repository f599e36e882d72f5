#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/io/detail/safetensors/checksum.hpp"
#include "secateur/io/safetensors_writer.hpp"

// The library's own files are safetensors with a format version and a checksum.

namespace SECATEUR_NAMESPACE::detail {

inline constexpr const char* version_key = "secateur.version";
inline constexpr const char* checksum_key = "secateur.checksum";
inline constexpr const char* file_version = "1";
inline constexpr const char* mask_prefix = "mask/";

/// Of the content alone, so it outlasts another writer's order and padding. The tensors are in name
/// order.
inline std::string checksum_of(const std::vector<io::stored_tensor>& tensors,
                               const io::metadata& text) {
  std::uint64_t hash = 0;
  const auto add = [&](const auto& items) { hash = xxh64(std::as_bytes(std::span(items)), hash); };
  for (const auto& [key, value] : text) {
    if (key != checksum_key) {
      add(key);
      add(value);
    }
  }
  for (const io::stored_tensor& tensor : tensors) {
    add(tensor.name);
    add(tensor.dtype);
    add(tensor.shape);
    add(tensor.bytes);
  }
  return std::to_string(hash);
}

/// The metadata with the version and the checksum.
inline io::metadata sealed(std::vector<io::stored_tensor> tensors, io::metadata text) {
  std::sort(tensors.begin(), tensors.end(),
            [](const io::stored_tensor& a, const io::stored_tensor& b) { return a.name < b.name; });
  text[version_key] = file_version;
  text[checksum_key] = checksum_of(tensors, text);
  return text;
}

/// Empty if the file has no such metadata.
inline std::string_view entry_of(const io::safetensors_file& file, const std::string& key) {
  const auto found = file.metadata().find(key);
  return found == file.metadata().end() ? std::string_view() : found->second;
}

/// Reads the whole file. `holding` says what it should be.
inline void require_sealed(const io::safetensors_file& file, const char* holding) {
  const std::string where = file.path().string();
  const std::string_view version = entry_of(file, version_key);
  if (version.empty()) {
    fail(where, " holds no ", holding, ": its metadata has no ", version_key);
  }
  if (version != file_version) {
    fail(where, " has format version ", printable(version, 32), "; this release reads version ",
         file_version);
  }
  // Masks alone may come with no checksum, so that any tool can write them.
  const bool only_masks =
      std::all_of(file.metadata().begin(), file.metadata().end(), [](const auto& one) {
        return one.first == version_key || !one.first.starts_with("secateur.");
      });
  if (!only_masks && entry_of(file, checksum_key) != checksum_of(file.tensors(), file.metadata())) {
    fail(where, " is damaged: its content does not match its checksum");
  }
}

}  // namespace SECATEUR_NAMESPACE::detail
