#pragma once

#include <cstddef>

#include "secateur/core/config.hpp"

// Past these, readers refuse a file before it has cost them 1 GB, and writers do not make one.

namespace SECATEUR_NAMESPACE::io {

/// Of a safetensors header, which is the format's own limit; also of the headers of all of a
/// model's shards together, of their index, of a GGUF header, and of each file that goes into one.
inline constexpr std::size_t max_header_bytes = 100'000'000;
/// In a file, or in all shards together.
inline constexpr std::size_t max_tensors = 1'000'000;
/// Likewise.
inline constexpr std::size_t max_metadata_entries = 1'000'000;
/// The files of one model.
inline constexpr std::size_t max_shards = 10'000;
/// Of a tensor in a file. One that is computed with has at most `max_rank` axes.
inline constexpr std::size_t max_stored_rank = 32;
/// Of a tensor's name, and of any other key in JSON.
inline constexpr std::size_t max_name_bytes = 65'536;
/// Of lists and objects inside each other, in any JSON.
inline constexpr std::size_t max_json_depth = 16;
/// In a recipe, or in one metadata entry of a checkpoint.
inline constexpr std::size_t max_json_values = 4'000'000;
/// Of a recipe's JSON.
inline constexpr std::size_t max_recipe_bytes = std::size_t{16} << 20U;
/// Of the tensors in a GGUF file, in bytes.
inline constexpr std::size_t max_gguf_alignment = std::size_t{2} << 20U;

}  // namespace SECATEUR_NAMESPACE::io
