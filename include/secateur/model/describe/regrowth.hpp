#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string>

#include "secateur/core/error.hpp"

namespace SECATEUR_NAMESPACE {

/// Which pruned weights come back.
enum class regrow_by : std::uint8_t {
  rigl,  ///< Those with the largest gradients (Evci et al., 2020).
  set,   ///< Any, at random (Mocanu et al., 2018).
};

inline std::string to_string(regrow_by method) {
  return method == regrow_by::rigl ? "rigl" : "set";
}

/// Sparse training. Once the schedule has ended, each tensor drops its smallest weights now and
/// then, and regrows as many.
struct regrowth {
  regrow_by by = regrow_by::rigl;
  /// It happens at the multiples of `every` that lie after the schedule's end and before this one.
  std::int64_t end = 0;
  std::int64_t every = 100;
  /// Of the weights that are kept.
  double share = 0.3;
  /// Whether the share falls to 0 at `end`, along half a cosine.
  bool decays = true;

  void check() const {
    if (end < 1 || every < 1) {
      detail::fail("regrowth needs end >= 1 and every >= 1, but has end ", end, " and every ",
                   every);
    }
    const bool in_range = share >= 0 && share <= 1;
    if (!in_range) {
      detail::fail("the share to regrow is ", share, " but must be in [0, 1]");
    }
  }

  [[nodiscard]] double share_at(std::int64_t step) const {
    const double done = static_cast<double>(step) / static_cast<double>(end);
    return decays ? share * (1 + std::cos(std::numbers::pi * done)) / 2 : share;
  }

  friend bool operator==(const regrowth&, const regrowth&) = default;
};

}  // namespace SECATEUR_NAMESPACE
