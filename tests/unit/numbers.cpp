#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <limits>

#include <secateur/core/number.hpp>

namespace {

namespace sec = secateur;

/// The value of a finite, non-negative pattern, from the definition of the format.
template <class T>
double value_of(unsigned bits) {
  constexpr int fraction = std::is_same_v<T, sec::half> ? 10 : 7;
  constexpr int bias = std::is_same_v<T, sec::half> ? 15 : 127;
  const int exponent = static_cast<int>(bits >> fraction);
  const unsigned significand = bits % (1U << fraction) + (exponent > 0 ? 1U << fraction : 0);
  return std::ldexp(significand, std::max(exponent, 1) - bias - fraction);
}

TEST_CASE_TEMPLATE("every 16-bit value widens exactly, and narrowing rounds half to even", T,
                   sec::half, sec::bfloat16) {
  const unsigned infinity = std::is_same_v<T, sec::half> ? 0x7c00 : 0x7f80;
  int wrong = 0;
  for (unsigned bits = 0; bits < infinity; ++bits) {
    const double value = value_of<T>(bits);
    const double midpoint = (value + value_of<T>(bits + 1)) / 2;
    const auto narrows_around_midpoint = [&]<class Wide>(Wide middle) {
      return T(middle).bits() == bits + bits % 2 &&
             T(std::nextafter(middle, Wide{0})).bits() == bits &&
             T(std::nextafter(middle, std::numeric_limits<Wide>::max())).bits() == bits + 1;
    };
    const bool right = T::from_bits(bits) == value && T::from_bits(bits | 0x8000U) == -value &&
                       T(-value).bits() == (bits | 0x8000U) && narrows_around_midpoint(midpoint) &&
                       narrows_around_midpoint(static_cast<float>(midpoint));
    wrong += right ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(T(1e300).bits() == infinity);
  CHECK(T(1e-300).bits() == 0);
  CHECK(T(3) == 3.0F);
  CHECK(static_cast<float>(T::from_bits(infinity)) == std::numeric_limits<float>::infinity());
  CHECK(std::isnan(static_cast<float>(T::from_bits(infinity + 1))));
  CHECK(std::isnan(static_cast<float>(T(sec::detail::bit_cast<float>(0x7f800001)))));
}

}  // namespace
