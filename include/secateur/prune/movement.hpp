#pragma once

#include <string_view>
#include <variant>

#include "secateur/prune/definition.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// Positive if descent moves the weight away from zero. NaN for an infinity too, which no later
/// batch could undo.
struct movement_term {
  template <class Real>
  SECATEUR_HD constexpr Real operator()(Real weight, Real gradient) const {
    const Real change = weight * gradient;
    return change * 0 - change;
  }
};

/// Movement pruning (Sanh et al., 2020): the sum of -w * g over all of training, which is what
/// plain gradient descent makes of the paper's learned scores.
struct by_movement {
  static constexpr std::string_view name = "movement";
  static constexpr criterion_traits traits{
      .statistic = statistic_of::gradients, .shards = over_shards::sum, .outlasts_rounds = true};

  template <class Space>
  [[nodiscard]] auto measure(const criterion_input<Space>& in) const {
    using both = operands_of<any_view<Space>, any_view<Space>>;
    using single = mapped_field<both, movement_term>;
    using summed = summed_field<both, movement_term>;
    using field = std::variant<single, summed>;
    const both inputs = make_operands(in.weight, in.gradient());
    const tiling units(in.weight.shape(), in.unit);
    return criterion_base<Space, field>(units, units.is_by_elements()
                                                   ? field(single{inputs, {}})
                                                   : field(summed{inputs, units, {}}));
  }

  template <class Space>
  auto operator()(const criterion_input<Space>& in) const {
    return in.ranking_by(in.statistic().sums());
  }
};

}  // namespace SECATEUR_NAMESPACE::detail
