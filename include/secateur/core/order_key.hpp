#pragma once

#include <cstdint>
#include <limits>

#include "secateur/core/number.hpp"

// Selection compares signed integers, called keys, that are ordered as the scores are:
//
//   below_all < pruned < -inf < ... < -0 = +0 < ... < +inf < every NaN
//
// The key of a score that is not negative is its bit pattern, so the key of |w| costs one AND.

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class Key>
inline constexpr Key below_all_keys = std::numeric_limits<Key>::min();

/// Stands for a unit that is pruned already.
template <class Key>
inline constexpr Key pruned_key = below_all_keys<Key> + 1;

/// Also the bits of a stored number that are not its sign.
template <class Key>
inline constexpr Key highest_key = std::numeric_limits<Key>::max();

SECATEUR_HD constexpr std::int64_t infinity_key(dtype type) {
  return type == dtype::float16    ? 0x7c00
         : type == dtype::bfloat16 ? 0x7f80
         : type == dtype::float32  ? 0x7f800000
                                   : 0x7ff0000000000000;
}

template <floating T>
SECATEUR_HD constexpr bits_of<T> to_key(T score) {
  using key = bits_of<T>;
  constexpr auto infinity = static_cast<key>(infinity_key(dtype_of<T>));
  const auto bits = bit_cast<key>(score);
  const auto magnitude = static_cast<key>(bits & highest_key<key>);
  return bits < 0 && magnitude <= infinity ? static_cast<key>(-magnitude) : magnitude;
}

SECATEUR_HD constexpr double from_key(std::int64_t key) {
  return bit_cast<double>(key < 0 ? -key | below_all_keys<std::int64_t> : key);
}

/// The same, and 0 for a unit that is pruned.
SECATEUR_HD constexpr double score_of(std::int64_t key) {
  return from_key(key == pruned_key<std::int64_t> ? 0 : key);
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
