#pragma once

#include <cstddef>
#include <cstdint>

#include "secateur/core/range.hpp"
#include "secateur/mask/mask_view.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The columns of one step of a product. A scale is shared by whole steps, or by a whole row.
inline constexpr std::int64_t product_step = 16;

/// Stands for 8-bit integer codes, signed or not, where a kernel takes the type of its values.
struct byte_code {
  std::uint8_t bits;
};

/// What turns a byte into a weight: ((byte ^ flip) - bias) * step.
struct byte_scale {
  std::uint32_t flip = 0;
  float bias = 0;
  float step = 1;

  [[nodiscard]] SECATEUR_HD float operator()(byte_code code) const {
    return (static_cast<float>(code.bits ^ flip) - bias) * step;
  }
};

/// The product of a bitmask matrix with some vectors, as executors see it.
template <class Space>
struct bitmask_product {
  mask_view<Space> kept;
  const std::int64_t* offsets;
  const std::byte* values;
  std::int64_t stored;
  std::int64_t rows;
  std::int64_t columns;
  dtype type;  ///< Of the values, unless they have scales. Not float64.

  bool has_scales = false;
  bool is_signed = false;
  scale_columns scales = {};
  std::int64_t rows_per_scale = 1;
  std::int64_t columns_per_scale = 1;
  std::int64_t scales_per_row = 1;

  const float* in = nullptr;  ///< Each vector is padded with zeros to whole steps.
  std::int64_t in_stride = 0;
  std::int64_t batch = 0;
  std::byte* out = nullptr;
  dtype out_type = dtype::float32;
  std::int64_t out_row_stride = 0;  ///< Both in bytes.
  std::int64_t out_batch_stride = 0;

  [[nodiscard]] SECATEUR_HD std::int64_t first_scale(std::int64_t row) const {
    return row / rows_per_scale * scales_per_row;
  }
  [[nodiscard]] SECATEUR_HD byte_scale scale(std::int64_t unit) const {
    return {is_signed ? 128U : 0U, scales.zero_points[unit] + (is_signed ? 128.0F : 0.0F),
            scales.steps[unit]};
  }
  SECATEUR_HD void put(std::int64_t vector, std::int64_t row, float sum) const {
    store_as(out_type, out + vector * out_batch_stride + row * out_row_stride, sum);
  }

  /// Calls `visit(T{})` for the type of the values.
  template <class Visitor>
  void visit_values(const Visitor& visit) const {
    if (has_scales) {
      visit(byte_code{});
    } else if (type == dtype::float32) {
      visit(float{});
    } else if (type == dtype::bfloat16) {
      visit(bfloat16{});
    } else {
      visit(half{});
    }
  }
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
