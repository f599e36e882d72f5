#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "secateur/core/executor.hpp"

// Divides a count of weights to prune among tensors, by a formula with one free level.

namespace SECATEUR_NAMESPACE::detail {

/// A tensor that should keep `slope * level + offset` of its weights.
struct claim {
  std::int64_t weights = 0;
  /// It loses a multiple of this, as do its limits.
  std::int64_t step = 1;
  count_limits limits = {};
  double slope = 1;
  double offset = 0;

  /// In steps, not yet whole.
  [[nodiscard]] double loss_at(double level) const {
    const double lost = static_cast<double>(weights) - std::fma(slope, level, offset);
    return std::clamp(lost, static_cast<double>(limits.least), static_cast<double>(limits.most)) /
           static_cast<double>(step);
  }
  [[nodiscard]] std::int64_t whole_loss_at(double level) const {
    return limits.clamp(static_cast<std::int64_t>(loss_at(level)) * step);
  }
};

/// What each loses, at the level where they come to the target, which their limits must allow.
/// Whole steps go by largest remainder. They fall short only by less than any step that is left.
inline std::vector<std::int64_t> apportion(const std::vector<claim>& claims, std::int64_t target) {
  double low = 0;
  double high = 0;
  for (const claim& one : claims) {
    low = std::min(low, -one.offset / one.slope);
    high = std::max(high, 2 * static_cast<double>(one.weights) / one.slope);
  }
  for (int halving = 0; halving < 128; ++halving) {
    const double level = (low + high) / 2;
    double lost = 0;
    std::int64_t whole = 0;
    for (const claim& one : claims) {
      lost = std::fma(one.loss_at(level), static_cast<double>(one.step), lost);
      whole += one.whole_loss_at(level);
    }
    (lost > static_cast<double>(target) || whole > target ? low : high) = level;
  }

  std::vector<std::int64_t> counts;
  std::multimap<double, std::size_t> by_remainder;
  std::int64_t left = target;
  for (const claim& one : claims) {
    by_remainder.emplace(std::floor(one.loss_at(high)) - one.loss_at(high), counts.size());
    left -= counts.emplace_back(one.whole_loss_at(high));
  }
  const auto take = [&](std::size_t i, std::int64_t most) {
    const std::int64_t room = std::min({most, left, claims[i].limits.most - counts[i]});
    counts[i] += room - room % claims[i].step;
    left -= room - room % claims[i].step;
  };
  for (const auto& next : by_remainder) {
    take(next.second, claims[next.second].step);
  }
  for (std::size_t i = 0; i < claims.size(); ++i) {
    take(i, left);
  }
  return counts;
}

}  // namespace SECATEUR_NAMESPACE::detail
