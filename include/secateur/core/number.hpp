#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// std::bit_cast, which device code can call only with an nvcc flag.
template <class To, class From>
SECATEUR_HD constexpr To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

/// Reads a T at any alignment, whatever type the memory was written as.
template <class T>
SECATEUR_HD inline T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
SECATEUR_HD inline void store(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

/// The signed integer as wide as T.
template <class T>
using bits_of = std::conditional_t<
    sizeof(T) == 1, std::int8_t,
    std::conditional_t<sizeof(T) == 2, std::int16_t,
                       std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>>>;

/// Rounds to odd, after which rounding to a 16-bit type equals rounding the double directly.
SECATEUR_HD constexpr float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  const bool too_far = value > 0 ? nearest > value : nearest < value;
  const bool inexact = nearest < value || nearest > value;
  return bit_cast<float>((bit_cast<std::uint32_t>(nearest) - (too_far ? 1U : 0U)) |
                         (inexact ? 1U : 0U));
}

}  // namespace detail

/// IEEE 754 binary16, laid out as CUDA's `__half`. Narrowing rounds to nearest even.
class half {
 public:
  half() = default;
  SECATEUR_HD constexpr explicit half(float value) : bits_(narrow(value)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  SECATEUR_HD constexpr explicit half(T value)
      : half(detail::round_to_odd(static_cast<double>(value))) {}

  SECATEUR_HD static constexpr half from_bits(std::uint16_t bits) {
    half result{};
    result.bits_ = bits;
    return result;
  }
  [[nodiscard]] SECATEUR_HD constexpr std::uint16_t bits() const { return bits_; }

  SECATEUR_HD constexpr operator float() const {
    const std::uint32_t magnitude = bits_ & 0x7fffU;
    const std::uint32_t rebias = (magnitude >= 0x7c00U ? 255U - 31U : 127U - 15U) << 23U;
    const std::uint32_t wide =
        magnitude < 0x400U
            ? detail::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F)
            : (magnitude << 13U) + rebias;
    return detail::bit_cast<float>(wide | (bits_ & 0x8000U) << 16U);
  }

 private:
  SECATEUR_HD static constexpr std::uint16_t narrow(float value) {
    const auto wide = detail::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7fffffffU;
    std::uint32_t result = 0;
    if (magnitude >= 0x47800000U) {  // 65536 and beyond
      result = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < 0x38800000U) {
      // Floats just above 0.5 are spaced as subnormal halves are, so the addition does the
      // rounding.
      result =
          detail::bit_cast<std::uint32_t>(detail::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
    } else {
      result = (magnitude - ((127U - 15U) << 23U) + 0xfffU + (magnitude >> 13U & 1U)) >> 13U;
    }
    return static_cast<std::uint16_t>(result | (wide >> 16U & 0x8000U));
  }

  std::uint16_t bits_;
};

/// The upper half of a float, laid out as CUDA's `__nv_bfloat16`. Narrowing rounds to nearest even.
class bfloat16 {
 public:
  bfloat16() = default;
  SECATEUR_HD constexpr explicit bfloat16(float value) : bits_(narrow(value)) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  SECATEUR_HD constexpr explicit bfloat16(T value)
      : bfloat16(detail::round_to_odd(static_cast<double>(value))) {}

  SECATEUR_HD static constexpr bfloat16 from_bits(std::uint16_t bits) {
    bfloat16 result{};
    result.bits_ = bits;
    return result;
  }
  [[nodiscard]] SECATEUR_HD constexpr std::uint16_t bits() const { return bits_; }

  SECATEUR_HD constexpr operator float() const {
    return detail::bit_cast<float>(std::uint32_t{bits_} << 16U);
  }

 private:
  SECATEUR_HD static constexpr std::uint16_t narrow(float value) {
    const auto wide = detail::bit_cast<std::uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    return static_cast<std::uint16_t>(
        (is_nan ? wide | 0x400000U : wide + 0x7fffU + (wide >> 16U & 1U)) >> 16U);
  }

  std::uint16_t bits_;
};

/// The element types of weights, gradients and scores.
template <class T>
concept floating =
    std::same_as<std::remove_const_t<T>, half> || std::same_as<std::remove_const_t<T>, bfloat16> ||
    std::same_as<std::remove_const_t<T>, float> || std::same_as<std::remove_const_t<T>, double>;

/// A `floating` type as a run-time value.
enum class dtype : std::uint8_t { float16, bfloat16, float32, float64 };

/// The run-time value for a `floating` type.
template <floating T>
inline constexpr dtype dtype_of = std::same_as<const T, const half>       ? dtype::float16
                                  : std::same_as<const T, const bfloat16> ? dtype::bfloat16
                                  : std::same_as<const T, const float>    ? dtype::float32
                                                                          : dtype::float64;

/// The bytes that one element takes.
SECATEUR_HD constexpr int size_of(dtype type) {
  return type == dtype::float64 ? 8 : type == dtype::float32 ? 4 : 2;
}

inline std::string to_string(dtype type) {
  constexpr const char* names[] = {"float16", "bfloat16", "float32", "float64"};
  return names[static_cast<std::size_t>(type)];
}

namespace detail {

/// The type in which a functor receives a stored T.
template <class T>
using real_of = std::conditional_t<std::same_as<T, double>, double, float>;

SECATEUR_HD constexpr double largest_finite(dtype type) {
  return type == dtype::float16    ? 0x1.ffcp15
         : type == dtype::bfloat16 ? 0x1.fep127
         : type == dtype::float32  ? 0x1.fffffep127
                                   : 0x1.fffffffffffffp1023;
}

/// These two and `clamped` pass a NaN in `value` on, and are one instruction each in a vector loop.
template <class T>
SECATEUR_INLINE SECATEUR_HD constexpr T at_least(T value, T least) {
  return least > value ? least : value;
}
template <class T>
SECATEUR_INLINE SECATEUR_HD constexpr T at_most(T value, T most) {
  return most < value ? most : value;
}
template <class T>
SECATEUR_INLINE SECATEUR_HD constexpr T clamped(T value, T least, T most) {
  return at_most(at_least(value, least), most);
}

SECATEUR_INLINE SECATEUR_HD constexpr bool is_finite(float value) {
  return (bit_cast<std::int32_t>(value) & 0x7fffffff) < 0x7f800000;
}

/// A finite value stays finite.
SECATEUR_INLINE SECATEUR_HD constexpr float saturate_to_float(double value) {
  const double most = largest_finite(dtype::float32);
  const bool finite = (bit_cast<std::int64_t>(value) >> 52 & 0x7ff) != 0x7ff;
  return static_cast<float>(finite ? clamped(value, -most, most) : value);
}

/// A product that no compiler fuses with a later sum.
SECATEUR_HD inline float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float product = a * b;
  return product;
#endif
}

/// For exponents from -126 to 127.
SECATEUR_HD constexpr float power_of_two(int exponent) {
  return bit_cast<float>((exponent + 127) << 23);
}

/// floor(log2(|value|)), or -127 for zero and subnormals.
SECATEUR_HD constexpr int exponent_of(float value) {
  return (bit_cast<std::int32_t>(value) >> 23 & 0xff) - 127;
}

/// Rounds a value to a type that is known only at run time, and stores it.
SECATEUR_HD inline void store_as(dtype type, void* address, double value) {
  if (type == dtype::float16) {
    store(address, half(value));
  } else if (type == dtype::bfloat16) {
    store(address, bfloat16(value));
  } else if (type == dtype::float32) {
    store(address, static_cast<float>(value));
  } else {
    store(address, value);
  }
}

/// The narrowest type that holds every value of both.
constexpr dtype common_dtype(dtype a, dtype b) {
  if (a == b) {
    return a;
  }
  return a == dtype::float64 || b == dtype::float64 ? dtype::float64 : dtype::float32;
}

/// Calls `visit(T{})` for the T that `type` names. Unless `Known` is void, only that one is built.
template <class Known = void, class Visitor>
decltype(auto) visit_dtype([[maybe_unused]] dtype type, Visitor&& visit) {
  if constexpr (!std::is_void_v<Known>) {
    return visit(Known{});
  } else {
    switch (type) {
      case dtype::float16:
        return visit(half{});
      case dtype::bfloat16:
        return visit(bfloat16{});
      case dtype::float32:
        return visit(float{});
      case dtype::float64:
        break;
    }
    return visit(double{});
  }
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
