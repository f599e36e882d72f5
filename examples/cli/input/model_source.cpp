#include "input/model_source.hpp"

#include <stdexcept>

#include <secateur/io/file_content.hpp>

namespace cli {

using sec::io::file_content;

std::vector<std::filesystem::path> model_source::paths() const {
  std::vector<std::filesystem::path> all;
  all.reserve(files_.files().size());
  for (const sec::io::safetensors_file& file : files_.files()) {
    all.push_back(file.path());
  }
  return all;
}

std::int64_t model_source::file_bytes() const {
  std::int64_t bytes = 0;
  for (const sec::io::safetensors_file& file : files_.files()) {
    bytes += std::ssize(file.bytes());
  }
  return bytes;
}

model_source open_unpacked(const std::string& path) {
  model_source model(path);
  for (const sec::io::safetensors_file& file : model.safetensors().files()) {
    require_unpacked(file, path);
  }
  require_no_checkpoint(model);
  return model;
}

void require_unpacked(const sec::io::safetensors_file& file, const std::string& path) {
  if (content_of(file) == file_content::packed) {
    throw std::runtime_error(path + " is packed; run secateur unpack on it first");
  }
}

void require_no_checkpoint(const model_source& model) {
  for (const sec::io::safetensors_file& file : model.safetensors().files()) {
    // One that is packed already needs unpack to become a checkpoint again.
    if (const file_content content = content_of(file);
        content == file_content::masks || content == file_content::checkpoint) {
      throw std::runtime_error(
          file.path().string() + " is a secateur checkpoint" +
          (content == file_content::masks
               ? " of masks alone, and no model; a mask file goes after --masks"
               : ", and no model; save the model's own tensors as safetensors, "
                 "or give the checkpoint to apply --masks"));
    }
  }
}

}  // namespace cli
