#pragma once

#include <cstdint>
#include <string_view>

#include "secateur/mask/operations.hpp"
#include "secateur/prune/definition.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// Uniform in [0, 1), from the seed and the unit's index in the whole tensor alone (SplitMix64).
struct random_at {
  std::uint64_t seed;
  unit_places places;

  SECATEUR_HD float operator()(std::int64_t i) const {
    const std::uint64_t state =
        seed + static_cast<std::uint64_t>(places[i] + 1) * 0x9e3779b97f4a7c15U;
    return static_cast<float>(static_cast<std::int32_t>(scramble(state) >> 40U)) * 0x1p-24F;
  }
};

/// The control that any other criterion should beat.
struct by_random {
  static constexpr std::string_view name = "random";
  static constexpr criterion_traits traits{.shards = over_shards::same, .is_seeded = true};

  template <class Executor, class Space>
  SECATEUR_INLINE auto operator()(Executor& ex, const criterion_input<Space>& in) const {
    return in.ranking_by(in.computed(ex, in.grid(), random_at{in.seed, in.places}));
  }
};

}  // namespace SECATEUR_NAMESPACE::detail
