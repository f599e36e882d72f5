#pragma once

#include <cstdint>
#include <string_view>

#include "secateur/prune/definition.hpp"

namespace SECATEUR_NAMESPACE::detail {

template <class Space>
struct mean_at {
  any_view<Space> sums;
  double samples;

  SECATEUR_HD double operator()(std::int64_t i) const {
    return samples > 0 ? sums[i] / samples : 0;
  }
};

/// Ranks a channel by the mean of a power of its outputs, after the activation function.
template <int Power>
struct by_mean_output {
  static constexpr criterion_traits traits{.statistic = statistic_of::outputs,
                                           .units = ranked_units::outputs,
                                           .shards = over_shards::same,
                                           .is_signed = Power == 1};

  template <class Space>
  [[nodiscard]] auto measure(const activation_batch<Space>& outputs) const {
    return outputs.sums_of_power(Power);
  }

  template <class Executor, class Space>
  SECATEUR_INLINE auto operator()(Executor& ex, const criterion_input<Space>& in) const {
    const statistic<Space>& seen = in.statistic();
    const mean_at<Space> mean{in.spread(seen.sums()), static_cast<double>(seen.samples())};
    return in.ranking_by(in.computed(ex, in.grid(), mean));
  }
};

/// The share of outputs that are not zero, which is 1 less the average percentage of zeros (Hu et
/// al., 2016).
struct by_apoz : by_mean_output<0> {
  static constexpr std::string_view name = "apoz";
};

/// The mean output (Molchanov et al., 2017).
struct by_mean_activation : by_mean_output<1> {
  static constexpr std::string_view name = "mean_activation";
};

}  // namespace SECATEUR_NAMESPACE::detail
