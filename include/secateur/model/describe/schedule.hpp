#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>

#include "secateur/core/error.hpp"

namespace SECATEUR_NAMESPACE {

/// How a share goes from s0 to its target S as the progress p goes from 0 to 1.
enum class curve : std::uint8_t {
  one_shot,  ///< S, at the end alone.
  linear,    ///< s0 + (S - s0) p.
  agp,       ///< S + (s0 - S) (1 - p)^3 (Zhu and Gupta, 2017).
  lottery,   ///< Each round keeps the same share of the survivors (Frankle and Carbin, 2019).
};

inline std::string to_string(curve shape) {
  constexpr const char* names[] = {"one_shot", "linear", "agp", "lottery"};
  return names[static_cast<std::size_t>(shape)];
}

/// When to prune, and how far. Steps count from 1. A round falls every `every` steps after `begin`,
/// and always at `end`, where it reaches the target.
struct schedule {
  secateur::curve curve = curve::one_shot;
  std::int64_t begin = 0;
  std::int64_t end = 1;
  std::int64_t every = 1;
  /// s0. A lower target is reached in the first round.
  double initial = 0;

  /// One round at each of the first `count` steps.
  static constexpr schedule rounds(secateur::curve shape, std::int64_t count) {
    return {shape, 0, count};
  }

  void check() const {
    if (begin < 0 || end <= begin || every < 1) {
      detail::fail("a schedule needs 0 <= begin < end and every >= 1, but has begin ", begin,
                   ", end ", end, " and every ", every);
    }
    const bool in_range = initial >= 0 && initial <= 1;
    if (!in_range) {
      detail::fail("a schedule's initial share is ", initial, " but must be in [0, 1]");
    }
  }

  /// The step of the first round after `step`, which is before `end`.
  [[nodiscard]] std::int64_t round_after(std::int64_t step) const {
    const std::int64_t last = begin + std::max<std::int64_t>(step - begin, 0) / every * every;
    return curve == curve::one_shot || every >= end - last ? end : last + every;
  }

  /// The share at a step on the way to `target`.
  [[nodiscard]] double share_at(std::int64_t step, double target) const {
    if (step >= end || step <= begin || curve == curve::one_shot) {
      return step >= end ? target : 0;
    }
    const double from = std::min(initial, target);
    const double done = static_cast<double>(step - begin) / static_cast<double>(end - begin);
    const double weight = curve == curve::agp ? 1 - std::pow(1 - done, 3) : done;
    const double share = curve == curve::lottery
                             ? 1 - std::pow(1 - from, 1 - done) * std::pow(1 - target, done)
                             : std::fma(target - from, weight, from);
    return std::clamp(share, from, target);
  }

  friend bool operator==(const schedule&, const schedule&) = default;
};

}  // namespace SECATEUR_NAMESPACE
