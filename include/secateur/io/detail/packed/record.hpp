#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "secateur/io/detail/packed/format.hpp"
#include "secateur/io/detail/packed/stored_params.hpp"
#include "secateur/io/safetensors_file.hpp"
#include "secateur/packed/unpack.hpp"

namespace SECATEUR_NAMESPACE::detail {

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

/// The tensors of the file that hold a packed one. Any that the file lacks is left out.
inline std::vector<const io::stored_tensor*> parts_of(const packed_description& packed,
                                                      const io::safetensors_file& file) {
  using enum io::stored_form;
  const auto& grid = packed.grid;
  const std::pair<const char*, bool> parts[] = {
      {"values", true},
      {"mask", packed.form == bitmask},
      {"indices", packed.form == two_of_four},
      {"column_indices", packed.form == csr},
      {"row_offsets", packed.form == bitmask || packed.form == csr},
      {"scales", grid.has_value()},
      {"zero_points", grid && !grid->is_symmetric()},
      {"tensor_scale", grid && has_tensor_scale(*grid)}};
  std::vector<const io::stored_tensor*> found;
  for (const auto& [part, has] : parts) {
    if (const auto* const one =
            has ? file.find(packed_part_name(part, packed.tensor.name)) : nullptr) {
      found.push_back(one);
    }
  }
  return found;
}

}  // namespace SECATEUR_NAMESPACE::detail
