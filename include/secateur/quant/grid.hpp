#pragma once

#include <cstdint>
#include <string>

#include "secateur/core/number.hpp"
#include "secateur/core/result.hpp"
#include "secateur/core/unit.hpp"

namespace SECATEUR_NAMESPACE {

/// How a value is brought to the scale of an integer grid. The two differ next to rounding ties.
enum class scaling : std::uint8_t {
  reciprocal,  ///< x * float(1 / s), as in PyTorch.
  division,    ///< x / s, as in ONNX.
};

/// Evenly spaced levels: y = (code - zero point) * scale.
struct int_grid {
  /// From 2 to 16.
  int bits = 8;
  /// Fixes the zero point in the middle: 0 if signed, else 2^(bits - 1). Otherwise it is affine.
  bool symmetric = true;
  bool is_signed = true;
  /// Leaves out the lowest code: [-127, 127] rather than [-128, 127], or [1, 255].
  bool narrow = false;
  /// The type that scales will be stored in. They are rounded to it before any code is made.
  dtype scale_dtype = dtype::float32;
  scaling formula = scaling::reciprocal;
  /// Keeps an affine grid's zero point on one of its two middle codes, so that 4 bits reach from -8
  /// to 7 steps or from -7 to 8, whichever suits the unit. A format whose scales have a sign, as
  /// ggml's Q4_0 is, holds that with no zero points.
  bool centred = false;

  friend bool operator==(const int_grid&, const int_grid&) = default;
};

/// The small floats of a `float_grid`, each with its kind of scale.
enum class float_format : std::uint8_t {
  fp8_e4m3,    ///< Up to 448.
  fp8_e5m2,    ///< Up to 57344.
  mxfp8_e4m3,  ///< Scales are powers of two; the standard unit is 32 along the last axis.
  mxfp8_e5m2,  ///< Likewise.
  mxfp4,       ///< Likewise, with E2M1 elements, which go up to 6.
  nvfp4,       ///< E2M1 elements; an E4M3 scale for every 16, times one float for the tensor.
};

inline std::string to_string(float_format format) {
  constexpr const char* names[] = {"fp8_e4m3",   "fp8_e5m2", "mxfp8_e4m3",
                                   "mxfp8_e5m2", "mxfp4",    "nvfp4"};
  return names[static_cast<std::size_t>(format)];
}

/// The levels of a small floating-point type: y = element * scale.
struct float_grid {
  float_format format = float_format::fp8_e4m3;
  /// As for `int_grid`. Only the two plain FP8 formats leave the choice.
  dtype scale_dtype = dtype::float32;

  friend bool operator==(const float_grid&, const float_grid&) = default;
};

namespace detail {

/// What the element functions need to know of a grid.
struct code_format {
  static constexpr int divides = 1;
  static constexpr int floats = 2;

  int form = 0;  ///< A sum of the two flags. Kernels are built for each.
  int bits = 8;
  float low = 0;
  float high = 0;
  int mantissa_bits = 0;
  int min_exponent = 0;  ///< That of the smallest normal element.
};

SECATEUR_HD constexpr code_format e4m3_codes() {
  return {code_format::floats, 8, -448, 448, 3, -6};
}

inline problem check_scale_dtype(dtype type) {
  if (type >= dtype::float64) {
    return refusal("scales are stored as float32, float16 or bfloat16, not float64");
  }
  return {};
}

inline problem check_grid(const int_grid& grid) {
  if (grid.bits < 2 || grid.bits > 16) {
    return refusal("int_grid: bits is ", grid.bits, " but must be in [2, 16]");
  }
  if (grid.centred && (grid.symmetric || grid.narrow)) {
    return refusal("int_grid: centred moves the zero point between the two middle codes, so it ",
                   "needs symmetric = false and narrow = false");
  }
  return check_scale_dtype(grid.scale_dtype);
}

inline problem check_grid(const float_grid& grid) {
  if (grid.format > float_format::nvfp4) {
    return refusal("float_grid: there is no format ", static_cast<int>(grid.format));
  }
  if (grid.format > float_format::fp8_e5m2 && grid.scale_dtype < dtype::float32) {
    return refusal("float_grid: ", grid.format, " fixes the type of its scales; it cannot be ",
                   grid.scale_dtype);
  }
  return check_scale_dtype(grid.scale_dtype);
}

struct grid_access;

}  // namespace detail

/// An `int_grid` or a `float_grid`, checked. Trivially copyable.
class any_grid {
 public:
  any_grid(const int_grid& grid = {}) : integers_(grid) {
    detail::raise_if(detail::check_grid(grid));
    const int first = grid.is_signed ? -(1 << (grid.bits - 1)) : 0;
    codes_ = {.form = grid.formula == scaling::division ? detail::code_format::divides : 0,
              .bits = grid.bits,
              .low = static_cast<float>(first + (grid.narrow ? 1 : 0)),
              .high = static_cast<float>(first + (1 << grid.bits) - 1)};
  }

  any_grid(const float_grid& grid) : floats_(grid) {
    using enum float_format;
    detail::raise_if(detail::check_grid(grid));
    const bool plain = grid.format == fp8_e4m3 || grid.format == fp8_e5m2;
    codes_ = detail::e4m3_codes();
    if (grid.format == fp8_e5m2 || grid.format == mxfp8_e5m2) {
      codes_ = {detail::code_format::floats, 8, -57344, 57344, 2, -14};
    } else if (grid.format == mxfp4 || grid.format == nvfp4) {
      codes_ = {detail::code_format::floats, 4, -6, 6, 1, 0};
    }
    codes_.form += plain ? detail::code_format::divides : 0;
  }

  [[nodiscard]] SECATEUR_HD constexpr bool is_integer() const {
    return codes_.form < detail::code_format::floats;
  }
  /// The grid as it was given. Each is meaningful only for its own kind.
  [[nodiscard]] SECATEUR_HD constexpr const int_grid& as_int() const { return integers_; }
  [[nodiscard]] SECATEUR_HD constexpr const float_grid& as_float() const { return floats_; }

  /// The bits of one code.
  [[nodiscard]] SECATEUR_HD constexpr int bits() const { return codes_.bits; }
  /// The ends of the grid before scaling: integer codes, or values of the element type.
  [[nodiscard]] SECATEUR_HD constexpr float lowest() const { return codes_.low; }
  [[nodiscard]] SECATEUR_HD constexpr float highest() const { return codes_.high; }
  /// Whether the zero point is fixed.
  [[nodiscard]] SECATEUR_HD constexpr bool is_symmetric() const { return integers_.symmetric; }

  /// The unit that the format's standard gives a scale to; the whole tensor if it has none.
  [[nodiscard]] unit standard_unit() const {
    if (floats_.format < float_format::mxfp8_e4m3) {
      return whole_tensor{};
    }
    return groups{floats_.format == float_format::nvfp4 ? 16 : 32};
  }

  friend bool operator==(const any_grid& a, const any_grid& b) {
    return a.is_integer() == b.is_integer() && a.integers_ == b.integers_ && a.floats_ == b.floats_;
  }

  /// As "int4", "uint8" or "nvfp4".
  friend std::string to_string(const any_grid& grid) {
    return grid.is_integer()
               ? detail::concat(grid.integers_.is_signed ? "int" : "uint", grid.bits())
               : to_string(grid.floats_.format);
  }

 private:
  friend struct detail::grid_access;

  int_grid integers_;
  float_grid floats_;
  detail::code_format codes_;
};

namespace detail {

struct grid_access {
  SECATEUR_HD static constexpr const code_format& codes(const any_grid& grid) {
    return grid.codes_;
  }
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
