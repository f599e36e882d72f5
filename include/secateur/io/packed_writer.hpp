#pragma once

#include <concepts>
#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "secateur/io/detail/packed/record.hpp"
#include "secateur/io/safetensors_writer.hpp"

namespace SECATEUR_NAMESPACE {
namespace io {

/// Gathers tensors on the host for a `packed_file`. Each name may be added once. The same tensors
/// always give the same bytes.
class packed_writer {
 public:
  /// A dense tensor of any dtype, whose bytes must last until the file is written.
  void add(stored_tensor tensor) {
    require_new(tensor.name);
    std::string name = tensor.name;
    dense_.emplace(std::move(name), std::move(tensor));
  }

  /// A `bitmask_tensor`, `two_of_four_tensor`, `csr_tensor` or `quantized_tensor`, which the writer
  /// keeps. Floats unpack to their own dtype, and codes to `unpacked` or else to float32.
  template <detail::storable_packed Packed>
  void add(const std::string& name, Packed tensor, std::optional<dtype> unpacked = {}) {
    require_new(name);
    if constexpr (!std::same_as<Packed, quantized_tensor<host>>) {
      if (!unpacked && tensor.params() == nullptr) {
        unpacked = tensor.view().values().dtype();
      }
    }
    const auto type = static_cast<std::size_t>(unpacked.value_or(dtype::float32));
    stored_tensor whole{name,
                        std::string(detail::stored_names[type]),
                        {tensor.shape().begin(), tensor.shape().end()}};
    packed_.emplace(name, detail::packed_record(std::move(whole), std::move(tensor)));
  }

  /// Adds the file to a batch. Keys that start with "secateur.packed" belong to the format.
  void write(file_batch& batch, const std::filesystem::path& path,
             const metadata& text = {}) const {
    write_safetensors(batch, path, tensors(), described(text));
  }
  /// Writes one file, atomically and durably.
  void write(const std::filesystem::path& path, const metadata& text = {}) const {
    write_safetensors(path, tensors(), described(text));
  }
  /// The same file, in memory.
  [[nodiscard]] std::string bytes(const metadata& text = {}) const {
    return safetensors_bytes(tensors(), described(text));
  }

 private:
  void require_new(const std::string& name) const {
    if (dense_.contains(name) || packed_.contains(name)) {
      detail::fail("the tensor name ", detail::in_quotes(name), " is taken");
    }
  }

  [[nodiscard]] std::vector<stored_tensor> tensors() const {
    std::vector<stored_tensor> all;
    all.reserve(dense_.size());
    for (const auto& [name, tensor] : dense_) {
      all.push_back(tensor);
    }
    for (const auto& [name, record] : packed_) {
      all.insert(all.end(), record.parts().begin(), record.parts().end());
    }
    return all;
  }

  [[nodiscard]] metadata described(metadata text) const {
    for (const auto& [key, value] : text) {
      if (detail::is_packed_key(key)) {
        detail::fail("the metadata key ", detail::in_quotes(key), " belongs to the packed format");
      }
    }
    text[detail::packed_version_key] = detail::packed_version;
    for (const auto& [name, record] : packed_) {
      record.describe_in(text);
    }
    return text;
  }

  std::map<std::string, stored_tensor> dense_;
  std::map<std::string, detail::packed_record> packed_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
