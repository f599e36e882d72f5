#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>

#include "secateur/io/detail/model_folder/names.hpp"
#include "secateur/io/detail/packed/format.hpp"
#include "secateur/io/detail/safetensors/sealed_file.hpp"

namespace SECATEUR_NAMESPACE::io {

/// Which reader a safetensors file is for.
enum class file_content : std::uint8_t {
  plain,       ///< None of the below, as a framework's model is.
  packed,      ///< For `packed_file`, whatever it held before it was packed.
  masks,       ///< A checkpoint of masks alone, as `write_masks` makes.
  checkpoint,  ///< Any other.
};

/// By its header. It checks nothing, so that reader may still refuse the file.
[[nodiscard]] inline file_content content_of(const safetensors_file& file) {
  if (file.metadata().contains(detail::packed_version_key)) {
    return file_content::packed;
  }
  if (!file.metadata().contains(detail::version_key)) {
    return file_content::plain;
  }
  const auto is_mask = [](const stored_tensor& one) {
    return one.name.starts_with(detail::mask_prefix);
  };
  return !file.metadata().contains("secateur.pruner") &&
                 std::ranges::all_of(file.tensors(), is_mask)
             ? file_content::masks
             : file_content::checkpoint;
}

/// Whether a loader could take a file of this name for a model, a shard or an index.
[[nodiscard]] inline bool is_named_as_model(const std::filesystem::path& path) {
  return detail::model_file_name::of(path.filename().string()).has_value();
}

}  // namespace SECATEUR_NAMESPACE::io
