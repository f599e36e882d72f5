#pragma once

#include <algorithm>
#include <string_view>

#include "secateur/prune/definition.hpp"

namespace SECATEUR_NAMESPACE::detail {

// The criteria that read only the weight, as rules take them.

struct by_level {
  static constexpr std::string_view name = "level";
  static constexpr criterion_traits traits{.units = ranked_units::elements};

  template <class Space>
  auto operator()(const criterion_input<Space>& in) const {
    return level{in.weight};
  }
};

struct by_l1 {
  static constexpr std::string_view name = "l1";
  static constexpr criterion_traits traits{.units = ranked_units::any_default_outputs,
                                           .shards = over_shards::sum};

  template <class Space>
  auto operator()(const criterion_input<Space>& in) const {
    return l1{in.weight, in.unit};
  }
};

struct by_l2 {
  static constexpr std::string_view name = "l2";
  static constexpr criterion_traits traits{.units = ranked_units::any_default_outputs,
                                           .shards = over_shards::root_of_squares};

  template <class Space>
  auto operator()(const criterion_input<Space>& in) const {
    return l2{in.weight, in.unit};
  }
};

/// The axis of a tiling by channels. One channel is the whole tensor, along any axis of extent 1.
inline int channel_axis(const tiling& units) {
  const shape& grid = units.grid();
  const shape& block = units.block();
  return static_cast<int>(grid.size() > 1
                              ? std::max_element(grid.begin(), grid.end()) - grid.begin()
                              : std::min_element(block.begin(), block.end()) - block.begin());
}

struct by_fpgm {
  static constexpr std::string_view name = "fpgm";
  static constexpr criterion_traits traits{.units = ranked_units::channels,
                                           .shards = over_shards::whole_tensor};

  template <class Space>
  auto operator()(const criterion_input<Space>& in) const {
    return fpgm{in.weight, channels{channel_axis(tiling(in.weight.shape(), in.unit))}};
  }
};

}  // namespace SECATEUR_NAMESPACE::detail
