#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "secateur/io/detail/packed/format.hpp"
#include "secateur/io/detail/packed/stored_params.hpp"
#include "secateur/io/safetensors_writer.hpp"
#include "secateur/packed/unpack.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class T>
concept storable_packed =
    std::same_as<T, bitmask_tensor<host>> || std::same_as<T, two_of_four_tensor<host>> ||
    std::same_as<T, csr_tensor<host>> || std::same_as<T, quantized_tensor<host>>;

/// One packed tensor as a file will hold it. It keeps the memory of its parts alive.
class packed_record {
 public:
  /// `unpacked` gives the name, dtype and shape, which has as many elements as the tensor's.
  template <storable_packed Packed>
  packed_record(io::stored_tensor unpacked, Packed tensor) {
    const auto held = std::make_shared<const Packed>(std::move(tensor));
    owners_.push_back(held);
    unpacked.bytes = {};
    description_.tensor = std::move(unpacked);
    description_.view_shape = {held->shape().begin(), held->shape().end()};
    add_parts(*held);
  }

  [[nodiscard]] const packed_description& description() const { return description_; }
  [[nodiscard]] const std::vector<io::stored_tensor>& parts() const { return parts_; }

  /// Adds its description, and the version of the format.
  void describe_in(io::metadata& text) const {
    text[packed_version_key] = packed_version;
    text[concat(packed_description_prefix, description_.tensor.name)] = description_.json();
  }

 private:
  void add(const char* part, const void* data, storage_type type, const shape& extents) {
    parts_.push_back(io::stored_tensor::of(packed_part_name(part, description_.tensor.name),
                                           any_tensor(host{}, data, type, extents)));
  }

  void add(const char* part, std::vector<std::byte> bytes, storage_type type,
           const shape& extents) {
    const auto held = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
    owners_.push_back(held);
    add(part, held->data(), type, extents);
  }

  void add_params(const quant_params<host>& params, const shape& extents) {
    const tiling units = params.view(extents).units();
    const auto count = static_cast<std::size_t>(units.grid().size());
    const any_grid& grid = description_.grid.emplace(params.grid());
    description_.block = {units.block().begin(), units.block().end()};
    add("scales", scale_bytes(grid, {params.scales().data(), count}), scale_storage(grid),
        units.grid());
    if (!grid.is_symmetric()) {
      add("zero_points", zero_point_bytes(grid, {params.zero_points().data(), count}),
          zero_point_storage(grid), units.grid());
    }
    if (has_tensor_scale(grid)) {
      add("tensor_scale", params.tensor_scale().data(), storage_type::float32, shape{1});
    }
  }

  template <class Sparse>
  void add_values(io::stored_form form, const Sparse& tensor) {
    const packed_values<host> values = tensor.view().values();
    description_.form = form;
    description_.count = static_cast<std::uint64_t>(values.size());
    if (values.is_quantized()) {
      add("values", values.data(), storage_type::uint8, shape{values.byte_count()});
      return add_params(*tensor.params(), tensor.shape());
    }
    if (description_.tensor.floating_dtype() != values.dtype()) {
      fail("tensor ", in_quotes(description_.tensor.name), " has ", values.dtype(),
           " values, so it cannot unpack to ", description_.tensor.dtype);
    }
    add("values", values.data(), storage_type_for(values.dtype()), shape{values.size()});
  }

  void add_parts(const bitmask_tensor<host>& tensor) {
    const bitmask_view<host> view = tensor.view();
    add_values(io::stored_form::bitmask, tensor);
    add("mask", view.mask().data(), storage_type::uint8, shape{view.mask().byte_count()});
    add("row_offsets", view.row_offsets(), storage_type::int64, shape{view.rows() + 1});
  }

  void add_parts(const two_of_four_tensor<host>& tensor) {
    const two_of_four_view<host> view = tensor.view();
    add_values(io::stored_form::two_of_four, tensor);
    add("indices", view.indices(), storage_type::uint8, shape{ceil_div(view.size(), 8)});
  }

  void add_parts(const csr_tensor<host>& tensor) {
    const csr_view<host> view = tensor.view();
    add_values(io::stored_form::csr, tensor);
    add("column_indices", view.column_indices(), storage_type::int32, shape{view.values().size()});
    add("row_offsets", view.row_offsets(), storage_type::int32, shape{view.rows() + 1});
  }

  void add_parts(const quantized_tensor<host>& tensor) {
    description_.form = io::stored_form::codes;
    description_.count = static_cast<std::uint64_t>(tensor.shape().size());
    add("values", tensor.codes().data(), storage_type::uint8, tensor.codes().shape());
    add_params(tensor.params(), tensor.shape());
  }

  packed_description description_;
  std::vector<io::stored_tensor> parts_;
  std::vector<std::shared_ptr<const void>> owners_;
};

}  // namespace detail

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
