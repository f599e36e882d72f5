#pragma once

#include <cstdint>

#include "secateur/core/config.hpp"

// Selection across ranks narrows in on its cut by counting digits of (key, position).

namespace SECATEUR_NAMESPACE::detail {

/// Where the units of one rank's slice lie among those of all tensors: in runs, at a stride.
struct unit_places {
  std::int64_t first = 0;
  std::int64_t run = 1;
  std::int64_t stride = 1;

  SECATEUR_HD constexpr std::int64_t operator[](std::int64_t index) const {
    return first + (run == stride ? index : index / run * stride + index % run);
  }
};

/// Asks how many units have each value of the next digit: of the key until that is one value, and
/// then of the position.
struct digit_query {
  static constexpr int key_digit_bits = 11;
  /// Three such digits cover 2^40 positions.
  static constexpr std::int64_t most_digits = 10'400;

  std::int64_t lowest_key;
  std::uint64_t key_span;  ///< The highest key, less the lowest.
  int key_shift;
  std::int64_t first_position;
  std::int64_t positions;
  std::int64_t positions_per_digit;

  /// -1 for a unit that is no longer a candidate.
  [[nodiscard]] SECATEUR_HD constexpr std::int64_t digit(std::int64_t key,
                                                         const unit_places& places,
                                                         std::int64_t index) const {
    const auto above = static_cast<std::uint64_t>(key) - static_cast<std::uint64_t>(lowest_key);
    if (above > key_span || key_span > 0) {
      return above > key_span ? -1 : static_cast<std::int64_t>(above >> key_shift);
    }
    const std::int64_t beyond = places[index] - first_position;
    return beyond < 0 || beyond >= positions ? -1 : beyond / positions_per_digit;
  }
};

}  // namespace SECATEUR_NAMESPACE::detail
