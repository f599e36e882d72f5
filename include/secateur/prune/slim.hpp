#pragma once

#include <cstdint>
#include <string_view>

#include "secateur/prune/definition.hpp"

namespace SECATEUR_NAMESPACE::detail {

template <class Space>
struct magnitude_at {
  any_view<Space> values;

  SECATEUR_HD double operator()(std::int64_t i) const { return magnitude{}(values[i]); }
};

/// Network slimming (Liu et al., 2017): the magnitude of a channel's scale in the normalisation
/// that follows the layer.
struct by_slim {
  static constexpr std::string_view name = "slim";
  static constexpr criterion_traits traits{.units = ranked_units::outputs,
                                           .shards = over_shards::same,
                                           .sibling = sibling_use::per_output};

  template <class Executor, class Space>
  SECATEUR_INLINE auto operator()(Executor& ex, const criterion_input<Space>& in) const {
    return in.ranking_by(in.computed(ex, in.grid(), magnitude_at<Space>{in.sibling()}));
  }
};

}  // namespace SECATEUR_NAMESPACE::detail
