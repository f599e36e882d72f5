#pragma once

#include <cmath>
#include <cstdint>

#include "secateur/core/field.hpp"
#include "secateur/core/range.hpp"
#include "secateur/quant/grid.hpp"

// The mathematics of one element. `level` alone decides where a value lands, and forward, backward
// and conversion all call it. There are no branches, so that loops over these functions vectorise,
// and no rounded product feeds a sum alone, so that no compiler can fuse the two.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The numbers next to this one are 1 apart, so adding it rounds, and leaves the integer in the
/// low bits.
template <class Real>
SECATEUR_INLINE SECATEUR_HD constexpr Real rounder() {
  return sizeof(Real) == 4 ? Real{0x1.8p23} : Real{0x1.8p52};
}

/// Rounds half to even, with +0 for every zero. Beyond 2^22 it only stays that large.
template <class Real>
SECATEUR_INLINE SECATEUR_HD Real round_to_integer(Real value) {
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__)
  return std::rint(value);  // these modes would cancel the two steps below
#else
  return (value + rounder<Real>()) - rounder<Real>();
#endif
}

/// The low 16 bits of an integer, in two's complement. Unlike a cast, it is defined for NaN.
template <class Real>
SECATEUR_INLINE SECATEUR_HD std::int32_t low_bits_of(Real integer) {
  return static_cast<std::int32_t>(bit_cast<bits_of<Real>>(integer + rounder<Real>()) & 0xffff);
}

template <class Real>
SECATEUR_INLINE SECATEUR_HD bool is_nan(Real value) {
  return bit_cast<bits_of<Real>>(magnitude{}(value)) >
         static_cast<bits_of<Real>>(infinity_key(dtype_of<Real>));
}

/// Levels are codes less the zero point.
template <class Real>
struct integer_levels {
  SECATEUR_INLINE SECATEUR_HD static Real level(const code_format& format, Real zero_point,
                                                Real scaled) {
    return round_to_integer(clamped(scaled, format.low - zero_point, format.high - zero_point));
  }

  SECATEUR_INLINE SECATEUR_HD static bool inside(const code_format& format, Real zero_point,
                                                 Real scaled) {
    return round_to_integer(scaled) == level(format, zero_point, scaled);
  }

  SECATEUR_INLINE SECATEUR_HD static std::int32_t encode(const code_format& format, Real zero_point,
                                                         Real level) {
    return (low_bits_of(level + zero_point) & ((1 << format.bits) - 1)) |
           (is_nan(level) ? no_code : 0);
  }

  SECATEUR_INLINE SECATEUR_HD static Real decode(const code_format& format, Real zero_point,
                                                 std::int32_t code) {
    const std::int32_t sign = static_cast<std::int32_t>(format.low < 0) << (format.bits - 1);
    return static_cast<Real>((code ^ sign) - sign) - zero_point;
  }
};

/// Levels are the values of the element type. Within one exponent they are an integer grid.
template <class Real>
struct float_levels {
  using bits = bits_of<Real>;
  static constexpr int shift = sizeof(Real) == 4 ? 23 : 52;
  static constexpr bits bias = sizeof(Real) == 4 ? 127 : 1023;
  static constexpr bits exponent_bits = (2 * bias + 1) << shift;

  /// The bits of the distance between the levels around a value.
  SECATEUR_INLINE SECATEUR_HD static bits spacing(const code_format& format, Real value) {
    return at_least(bit_cast<bits>(value) & exponent_bits, (bias + format.min_exponent) << shift) -
           (static_cast<bits>(format.mantissa_bits) << shift);
  }

  SECATEUR_INLINE SECATEUR_HD static Real in_steps(Real value, bits spacing) {
    return value * bit_cast<Real>((2 * bias << shift) - spacing);
  }

  SECATEUR_INLINE SECATEUR_HD static Real nearest(const code_format& format, Real size) {
    const bits step = spacing(format, size);
    return round_to_integer(in_steps(size, step)) * bit_cast<Real>(step);
  }

  SECATEUR_INLINE SECATEUR_HD static Real level(const code_format& format, Real /*zero_point*/,
                                                Real scaled) {
    const Real size = nearest(format, at_most<Real>(magnitude{}(scaled), format.high));
    return bit_cast<Real>(bit_cast<bits>(size) | (bit_cast<bits>(scaled) & below_all_keys<bits>));
  }

  SECATEUR_INLINE SECATEUR_HD static bool inside(const code_format& format, Real /*zero_point*/,
                                                 Real scaled) {
    return bit_cast<bits>(magnitude{}(nearest(format, magnitude{}(scaled)))) <=
           bit_cast<bits, Real>(format.high);
  }

  SECATEUR_INLINE SECATEUR_HD static std::int32_t encode(const code_format& format,
                                                         Real /*zero_point*/, Real level) {
    const bits step = spacing(format, level);
    const auto exponent = static_cast<std::int32_t>((step - spacing(format, 0)) >> shift);
    const std::int32_t sign = (bit_cast<bits>(level) < 0 ? -1 : 0) & 1 << (format.bits - 1);
    const std::int32_t code =
        (exponent << format.mantissa_bits) + low_bits_of(in_steps(magnitude{}(level), step));
    const std::int32_t nan = is_nan(level) ? -1 : 0;
    return ((code | sign) & ~nan) | ((format.bits == 8 ? 0x7f : no_code) & nan);
  }

  SECATEUR_INLINE SECATEUR_HD static Real decode(const code_format& format, Real /*zero_point*/,
                                                 std::int32_t code) {
    const std::int32_t sign = 1 << (format.bits - 1);
    const std::int32_t rest = code & (sign - 1);
    const std::int32_t exponent = at_least(rest >> format.mantissa_bits, 1) - 1;
    const Real size = static_cast<Real>(rest - (exponent << format.mantissa_bits)) *
                      bit_cast<Real>(spacing(format, 0) + (bits{exponent} << shift));
    const bits nan = size > format.high ? exponent_bits | bits{1} << (shift - 1) : 0;
    return bit_cast<Real>(bit_cast<bits>(size) | nan | (rest != code ? below_all_keys<bits> : 0));
  }
};

/// The element functions for one `code_format::form`.
template <int Form, class Real>
struct codec {
  using levels = std::conditional_t<(Form & code_format::floats) != 0, float_levels<Real>,
                                    integer_levels<Real>>;

  const code_format& format;
  unit_scale scale;

  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD Real scaled(Real value) const {
    if constexpr ((Form & code_format::divides) != 0) {
      return value / scale.step;
    }
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Real) == 4) {
      return __fmul_rn(value, scale.inverse);
    } else {
      return __dmul_rn(value, scale.inverse);
    }
#else
    return value * scale.inverse;
#endif
  }
  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD Real level(Real value) const {
    return levels::level(format, scale.zero_point, scaled(value));
  }
  /// Whether the value, once rounded, needs no clamping.
  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD bool inside(Real value) const {
    return levels::inside(format, scale.zero_point, scaled(value));
  }
  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD Real value_of(Real level, Real limit) const {
    return clamped<Real>(level * scale.step, -limit, limit);
  }
};

template <class Real>
SECATEUR_INLINE SECATEUR_HD Real value_if(bool condition, Real value) {
  return bit_cast<Real>(bit_cast<bits_of<Real>>(value) & (condition ? bits_of<Real>{-1} : 0));
}

// Ops are what executors apply to elements. `limit` is the output type's largest finite value.

struct fake_quantize_op {
  template <class Codec, class Real>
  SECATEUR_INLINE SECATEUR_HD static Real apply(const Codec& codec, Real limit, Real value) {
    return codec.value_of(codec.level(value), limit);
  }
};

struct straight_through_op {
  template <class Codec, class Real>
  SECATEUR_INLINE SECATEUR_HD static Real apply(const Codec& codec, Real /*limit*/, Real value,
                                                Real gradient) {
    return value_if(codec.inside(value), gradient);
  }
};

/// One element's share of the gradient of its scale (Esser et al., 2020).
struct scale_term_op {
  template <class Codec, class Real>
  SECATEUR_INLINE SECATEUR_HD static Real apply(const Codec& codec, Real /*limit*/, Real value,
                                                Real gradient) {
    return gradient * (codec.level(value) - value_if(codec.inside(value), codec.scaled(value)));
  }
};

struct zero_point_term_op {
  template <class Codec, class Real>
  SECATEUR_INLINE SECATEUR_HD static Real apply(const Codec& codec, Real /*limit*/, Real value,
                                                Real gradient) {
    return value_if<Real>(!codec.inside(value), -gradient * codec.scale.step);
  }
};

struct encode_op {
  template <class Codec, class Real>
  SECATEUR_INLINE SECATEUR_HD static std::int32_t apply(const Codec& codec, Real /*limit*/,
                                                        Real value) {
    return Codec::levels::encode(codec.format, codec.scale.zero_point, codec.level(value));
  }
};

struct decode_op {
  template <class Codec, class Real>
  SECATEUR_INLINE SECATEUR_HD static Real apply(const Codec& codec, Real limit, std::int32_t code) {
    return codec.value_of(Codec::levels::decode(codec.format, codec.scale.zero_point, code), limit);
  }
};

template <class Op, bool Floats, class Vector>
class vector_op;

/// An op bound to a grid and an output type. A kernel may pick the form once for many elements.
template <class Op>
struct element_op {
  /// The same op for the CPU's registers, in vector_codec.hpp.
  template <bool Floats, class Vector>
  using on_vectors = vector_op<Op, Floats, Vector>;

  code_format format;
  double limit;

  [[nodiscard]] SECATEUR_HD int form() const { return format.form; }

  template <int Form, class Real, class... Inputs>
  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD auto in_form(unit_scale scale, Inputs... inputs) const {
    return Op::apply(codec<Form, Real>{format, scale}, static_cast<Real>(limit), inputs...);
  }

  template <class Real, class... Inputs>
  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD auto apply(unit_scale scale, Inputs... inputs) const {
    return form() == 0   ? in_form<0, Real>(scale, inputs...)
           : form() == 1 ? in_form<1, Real>(scale, inputs...)
           : form() == 2 ? in_form<2, Real>(scale, inputs...)
                         : in_form<3, Real>(scale, inputs...);
  }
};

template <class Op>
SECATEUR_HD element_op<Op> op_for(const any_grid& grid, dtype output) {
  return {grid_access::codes(grid), largest_finite(output)};
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
