#pragma once

#include <type_traits>

#include "secateur/quant/codec.hpp"

// The levels of codec.hpp for a register of elements, with the same bits. Registers cannot enter
// device functions, and have no conditions but `where_equal`. Every function takes a value that is
// already scaled. `Vector` is a simd_vector of cpu/simd/vectors.hpp.

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class Vector>
struct vector_scale {
  Vector step;
  Vector zero_point;
};

/// Rounds half to even, to the spacing of the numbers next to `large`.
template <class Vector>
SECATEUR_INLINE Vector round_beside(const Vector& large, const Vector& value) {
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__)
  const volatile auto sum = (value + large).lanes;  // these modes would cancel the two steps
  return sum - large.lanes;
#else
  return (value + large) - large;
#endif
}

/// Set in a NaN, and in no sum of a code and `rounder`. It stands for `no_code`.
template <class Real>
inline constexpr bits_of<Real> no_code_bit = bits_of<Real>{1} << (8 * sizeof(Real) - 3);

template <class Vector>
class integer_vector_levels {
 public:
  using real = typename Vector::element;
  using codes = typename Vector::integers;
  using scale = vector_scale<Vector>;

  SECATEUR_INLINE integer_vector_levels(const code_format& format, real /*limit*/)
      : low_(format.low),
        high_(format.high),
        sign_(bit_cast<bits_of<real>>(rounder<real>()) +
              (format.low < 0 ? 1 << (format.bits - 1) : 0)) {}

  [[nodiscard]] SECATEUR_INLINE Vector level(const scale& unit, const Vector& scaled) const {
    return round_beside<Vector>(rounder<real>(), clamped(unit, scaled));
  }
  [[nodiscard]] SECATEUR_INLINE Vector value(const scale& unit, const Vector& scaled) const {
    return level(unit, scaled) * unit.step;
  }

  /// +0 unless the rounded value needs no clamping; if not `Inside`, the reverse.
  template <bool Inside = true>
  [[nodiscard]] SECATEUR_INLINE Vector if_inside(const scale& unit, const Vector& scaled,
                                                 const Vector& result) const {
    return result.template where_equal<Inside>(scaled + rounder<real>(),
                                               clamped(unit, scaled) + rounder<real>());
  }

  /// The code is in the lowest bits. Those above it mean nothing, but for `no_code_bit`.
  [[nodiscard]] SECATEUR_INLINE codes encode(const scale& unit, const Vector& scaled) const {
    return (clamped(unit, scaled) + rounder<real>() + unit.zero_point).bits();
  }
  [[nodiscard]] SECATEUR_INLINE Vector decode(const scale& unit, const codes& code) const {
    return ((code ^ sign_).as_reals() - (sign_.as_reals() + unit.zero_point)) * unit.step;
  }

 private:
  [[nodiscard]] SECATEUR_INLINE Vector clamped(const scale& unit, const Vector& scaled) const {
    return scaled.at_least(low_ - unit.zero_point).at_most(high_ - unit.zero_point);
  }

  Vector low_;
  Vector high_;
  codes sign_;  ///< A signed code's top bit, in the low bits of `rounder`.
};

/// A magnitude is rounded by adding the power of two whose neighbours are spaced as its levels are.
template <class Vector>
class float_vector_levels {
 public:
  using real = typename Vector::element;
  using codes = typename Vector::integers;
  using scale = vector_scale<Vector>;

  SECATEUR_INLINE float_vector_levels(const code_format& format, real limit)
      : high_(format.high),
        most_(limit),
        least_normal_(power_of_two(format.min_exponent)),
        to_rounder_(bits{scalar::shift - format.mantissa_bits} << scalar::shift),
        sign_(1 << (format.bits - 1)),
        nan_code_(format.bits == 8 ? 0x7f : no_code_bit<real>),
        dropped_(scalar::shift - format.mantissa_bits),
        sign_shift_(8 * static_cast<int>(sizeof(real)) - format.bits) {}

  [[nodiscard]] SECATEUR_INLINE Vector level(const scale& /*unit*/, const Vector& scaled) const {
    return with_sign(nearest(size_of(scaled).at_most(high_)), scaled.bits());
  }
  [[nodiscard]] SECATEUR_INLINE Vector value(const scale& unit, const Vector& scaled) const {
    return value_of(unit, nearest(size_of(scaled).at_most(high_)), scaled.bits());
  }

  template <bool Inside = true>
  [[nodiscard]] SECATEUR_INLINE Vector if_inside(const scale& /*unit*/, const Vector& scaled,
                                                 const Vector& result) const {
    const Vector size = nearest(size_of(scaled).at_most(high_ + high_));
    return result.template where_equal<Inside>(size, size.at_most(high_));
  }

  [[nodiscard]] SECATEUR_INLINE codes encode(const scale& /*unit*/, const Vector& scaled) const {
    const Vector size = size_of(scaled).at_most(high_);
    const codes power = power_below(size);
    const codes steps = (size + (power + to_rounder_).as_reals()).bits() & 0xff;
    const codes code = (((power - least_normal_.bits()) >> dropped_) + steps) |
                       (scaled.bits() >> sign_shift_ & sign_);
    return (code ^ nan_code_).as_reals().where_equal(scaled, scaled).bits() ^ nan_code_;
  }

  [[nodiscard]] SECATEUR_INLINE Vector decode(const scale& unit, const codes& code) const {
    // Read as normal, a subnormal code is halfway from its value to the least normal number.
    const codes lowest = least_normal_.bits() - (bits{1} << scalar::shift);
    const Vector normal = (((code & ~sign_) << dropped_) + lowest).as_reals();
    const Vector size = normal.at_most(normal + normal - least_normal_);
    const Vector nan = codes(scalar::exponent_bits | bits{1} << (scalar::shift - 1)).as_reals();
    const codes beyond = nan.template where_equal<false>(size, size.at_most(high_)).bits();
    return value_of(unit, (size.bits() | beyond).as_reals(), code << sign_shift_);
  }

 private:
  using scalar = float_levels<real>;
  using bits = bits_of<real>;

  SECATEUR_INLINE static Vector size_of(const Vector& value) {
    return (value.bits() & highest_key<bits>).as_reals();
  }
  SECATEUR_INLINE static Vector with_sign(const Vector& size, const codes& of) {
    return (size.bits() | (of & below_all_keys<bits>)).as_reals();
  }
  [[nodiscard]] SECATEUR_INLINE codes power_below(const Vector& size) const {
    // A NaN gives the least, so that adding to these bits cannot overflow.
    return (least_normal_.at_least(size).bits() & scalar::exponent_bits);
  }
  [[nodiscard]] SECATEUR_INLINE Vector nearest(const Vector& size) const {
    return round_beside((power_below(size) + to_rounder_).as_reals(), size);
  }
  [[nodiscard]] SECATEUR_INLINE Vector value_of(const scale& unit, const Vector& size,
                                                const codes& sign) const {
    return with_sign((size * unit.step).at_most(most_), sign);
  }

  Vector high_;
  Vector most_;
  Vector least_normal_;
  codes to_rounder_;
  codes sign_;
  codes nan_code_;
  int dropped_;  ///< The bits of a Real's mantissa that a code lacks.
  int sign_shift_;
};

/// Up to this step, no level of an integer grid leaves the output's range.
template <class Op>
float safe_step(const element_op<Op>& op) {
  return saturate_to_float(op.limit * power_of_two(-op.format.bits));
}

/// An element_op on registers. `Floats` is the kind of its grid.
template <class Op, bool Floats, class Vector>
class vector_op {
 public:
  using scale = vector_scale<Vector>;
  using real = typename Vector::element;
  static constexpr auto missing = no_code_bit<real>;

  SECATEUR_INLINE explicit vector_op(const element_op<Op>& op)
      : levels_(op.format, static_cast<real>(op.limit)), limit_(static_cast<real>(op.limit)) {}

  /// Whether results must still be `saturated`, if their step is above `safe_step`.
  static constexpr bool overflows =
      !Floats && (std::is_same_v<Op, fake_quantize_op> || std::is_same_v<Op, decode_op>);
  [[nodiscard]] SECATEUR_INLINE Vector saturated(const Vector& result) const {
    return result.at_least(-limit_).at_most(limit_);
  }

  template <class Input>
  SECATEUR_INLINE auto operator()(const scale& unit, const Input& input) const {
    if constexpr (std::is_same_v<Op, fake_quantize_op>) {
      return levels_.value(unit, input);
    } else if constexpr (std::is_same_v<Op, encode_op>) {
      return levels_.encode(unit, input);
    } else {
      static_assert(std::is_same_v<Op, decode_op>);
      return levels_.decode(unit, input);
    }
  }

  SECATEUR_INLINE Vector operator()(const scale& unit, const Vector& scaled,
                                    const Vector& gradient) const {
    if constexpr (std::is_same_v<Op, straight_through_op>) {
      return levels_.if_inside(unit, scaled, gradient);
    } else if constexpr (std::is_same_v<Op, scale_term_op>) {
      return gradient * (levels_.level(unit, scaled) - levels_.if_inside(unit, scaled, scaled));
    } else {
      static_assert(std::is_same_v<Op, zero_point_term_op>);
      return levels_.template if_inside<false>(unit, scaled, -gradient * unit.step);
    }
  }

 private:
  std::conditional_t<Floats, float_vector_levels<Vector>, integer_vector_levels<Vector>> levels_;
  real limit_;
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
