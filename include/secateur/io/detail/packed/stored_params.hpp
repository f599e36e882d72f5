#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "secateur/io/stored_tensor.hpp"
#include "secateur/quant/params.hpp"

// Scales and zero points as a packed file holds them: each in the narrowest type that is exact.

namespace SECATEUR_NAMESPACE::detail {

/// MX formats keep an exponent (E8M0) and NVFP4 an E4M3 code, each as a plain byte.
inline storage_type scale_storage(const any_grid& grid) {
  return has_tensor_scale(grid) || has_power_of_two_scales(grid)
             ? storage_type::uint8
             : storage_type_for(scale_dtype_of(grid));
}

inline storage_type zero_point_storage(const any_grid& grid) {
  using enum storage_type;
  const bool wide = grid.bits() > 8;
  return grid.as_int().is_signed ? (wide ? int16 : int8) : (wide ? uint16 : uint8);
}

inline std::vector<std::byte> scale_bytes(const any_grid& grid, std::span<const float> scales) {
  const auto width = static_cast<std::size_t>(size_of(scale_storage(grid)));
  std::vector<std::byte> bytes(scales.size() * width);
  for (std::size_t i = 0; i < scales.size(); ++i) {
    if (has_tensor_scale(grid)) {
      bytes[i] = static_cast<std::byte>(float_levels<float>::encode(e4m3_codes(), 0, scales[i]));
    } else if (has_power_of_two_scales(grid)) {
      bytes[i] = static_cast<std::byte>(exponent_of(scales[i]) + 127);
    } else {
      store_as(scale_dtype_of(grid), &bytes[i * width], scales[i]);
    }
  }
  return bytes;
}

inline std::vector<std::byte> zero_point_bytes(const any_grid& grid,
                                               std::span<const float> zero_points) {
  const auto width = static_cast<std::size_t>(size_of(zero_point_storage(grid)));
  std::vector<std::byte> bytes(zero_points.size() * width);
  for (std::size_t i = 0; i < zero_points.size(); ++i) {
    const auto value = static_cast<std::int32_t>(zero_points[i]);
    std::memcpy(&bytes[i * width], &value, width);
  }
  return bytes;
}

/// Reads the bytes that `scale_bytes` makes, at any alignment.
struct stored_scales {
  any_grid grid;
  const std::byte* data = nullptr;

  SECATEUR_HD double operator[](std::int64_t unit) const {
    if (has_tensor_scale(grid)) {
      return float_levels<float>::decode(e4m3_codes(), 0, load<std::uint8_t>(data + unit));
    }
    if (has_power_of_two_scales(grid)) {
      return bit_cast<float>(std::uint32_t{load<std::uint8_t>(data + unit)} << 23U);
    }
    const dtype type = scale_dtype_of(grid);
    return type == dtype::float16    ? static_cast<float>(load<half>(data + unit * 2))
           : type == dtype::bfloat16 ? static_cast<float>(load<bfloat16>(data + unit * 2))
                                     : load<float>(data + unit * 4);
  }
};

/// Likewise for `zero_point_bytes`. A symmetric grid has none.
struct stored_zero_points {
  any_grid grid;
  const std::byte* data = nullptr;

  SECATEUR_HD double operator[](std::int64_t unit) const {
    if (grid.is_symmetric()) {
      return fixed_zero_point(grid);
    }
    const bool is_signed = grid.as_int().is_signed;
    if (grid.bits() > 8) {
      return is_signed ? load<std::int16_t>(data + unit * 2) : load<std::uint16_t>(data + unit * 2);
    }
    return is_signed ? load<std::int8_t>(data + unit) : load<std::uint8_t>(data + unit);
  }
};

/// The parameters of one tensor, still in its file.
struct stored_params {
  tiling units;
  stored_scales scales;
  stored_zero_points zero_points;
  float tensor_scale = 1;

  [[nodiscard]] const any_grid& grid() const { return scales.grid; }
  [[nodiscard]] std::int64_t count() const { return units.grid().size(); }

  /// What the constructors of `quant_params` check.
  [[nodiscard]] problem check() const {
    if (problem found = check_tensor_scale(grid(), tensor_scale)) {
      return found;
    }
    const check_given_scale<given> each{values(nullptr)};
    for (std::int64_t unit = 0; unit < count(); ++unit) {
      if (each.is_bad(unit)) {
        return each.report(unit).failure();
      }
    }
    return {};
  }

  /// The floats of a `scale_table`, which is what kernels read.
  [[nodiscard]] std::vector<float> expanded() const {
    std::vector<float> floats(scale_table::bytes(grid(), count()) / sizeof(float));
    floats[0] = tensor_scale;
    const store_given_scale<given> fill{values(floats.data())};
    for (std::int64_t unit = 0; unit < count(); ++unit) {
      fill(unit);
    }
    return floats;
  }

  /// Of what `expanded` gave.
  [[nodiscard]] quant_params_view<host> view(std::vector<float>& floats) const {
    return params_access::view(grid(), units,
                               scale_table{grid(), floats.data(), count()}.columns());
  }

  template <class Executor>
  [[nodiscard]] SECATEUR_INLINE quant_params<host> owned(Executor& ex) const {
    quant_params<host> params =
        params_access::unwritten(ex, grid(), unit_layout(blocks{units.block()}, units.shape()));
    const scale_table table = params_access::table(params);
    table.data[0] = tensor_scale;
    detail::assign_scales(ex, table, scales, zero_points, false);
    return params;
  }

 private:
  using given = given_scales<stored_scales, stored_zero_points>;

  [[nodiscard]] given values(float* table) const {
    return {{grid(), table, count()}, scales, zero_points, &tensor_scale, false};
  }
};

}  // namespace SECATEUR_NAMESPACE::detail
