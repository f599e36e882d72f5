#pragma once

#include <cstdint>

#include "secateur/core/number.hpp"
#include "secateur/core/unit.hpp"

namespace SECATEUR_NAMESPACE {

/// The lowest and the highest of some values. The default holds none.
struct value_range {
  float low = detail::bit_cast<float>(0x7f800000U);
  float high = detail::bit_cast<float>(0xff800000U);

  [[nodiscard]] SECATEUR_HD constexpr bool empty() const { return low > high; }

  /// The smallest range that holds both.
  [[nodiscard]] SECATEUR_HD constexpr value_range joined(value_range other) const {
    return {detail::at_most(low, other.low), detail::at_least(high, other.high)};
  }

  /// The largest magnitude; 0 if the range is empty.
  [[nodiscard]] SECATEUR_HD constexpr float magnitude() const {
    return detail::at_least(detail::at_least(0.0F, high), -low);
  }

  friend bool operator==(value_range, value_range) = default;
};

namespace detail {

// A histogram has `bins` bins on each side of zero, in ascending order. A value x falls
// floor(|x| / width) bins from zero. The width is the smallest power of two that covers every value
// so far, so widening and merging only add neighbouring bins, whatever the order of arrival.

/// The base-2 logarithm of the width. `bins` is a power of two.
SECATEUR_HD constexpr int bin_exponent(value_range seen, int bins) {
  return at_least(exponent_of(seen.magnitude()) + 1 - exponent_of(static_cast<float>(bins)), -126);
}

/// The bin of a finite value, in [-bins, bins). `per_width` is 1 / width.
SECATEUR_INLINE SECATEUR_HD constexpr std::int32_t bin_of(float value, float per_width,
                                                          std::int32_t bins) {
  const auto bits = bit_cast<std::int32_t>(value);
  const std::int32_t size = bits & 0x7fffffff;
  const std::int32_t below_zero = (bits & -size) >> 31;
  return at_most(static_cast<std::int32_t>(bit_cast<float>(size) * per_width), bins - 1) ^
         below_zero;
}

/// What the elements of one unit share when they are quantized.
struct unit_scale {
  float step = 1;
  float inverse = 1;
  float zero_point = 0;
};

/// One `unit_scale` for each unit, stored field by field.
struct scale_columns {
  const float* steps;
  const float* inverses;
  const float* zero_points;

  SECATEUR_HD constexpr unit_scale operator[](std::int64_t unit) const {
    return {steps[unit], inverses[unit], zero_points[unit]};
  }
};

struct scaled_units {
  tiling units;
  scale_columns columns;
};

/// No grid has this code. Encoders give it to a NaN that they cannot store.
inline constexpr std::int32_t no_code = 1 << 16;

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
