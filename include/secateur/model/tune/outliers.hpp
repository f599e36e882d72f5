#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "secateur/model/run/criterion_inputs.hpp"
#include "secateur/model/run/pruner.hpp"

namespace SECATEUR_NAMESPACE {

/// For `outliers_of`.
struct outlier_options {
  /// An outlier's Wanda score is more than this many times the mean.
  double multiple = 5;
  /// Whether tensors whose names agree up to their first number, as in "layers.3.", are measured as
  /// one.
  bool by_block = true;
};

namespace detail {

/// The name up to its first part that is a number, or else all of it.
inline std::string_view block_name(std::string_view name) {
  for (std::size_t first = 0, dot = name.find('.'); dot != std::string_view::npos;
       first = dot + 1, dot = name.find('.', first)) {
    if (dot > first && name.find_first_not_of("0123456789", first) == dot) {
      return name.substr(0, dot + 1);
    }
  }
  return name;
}

/// Over one run of elements, the sum of their Wanda scores, or with a bar the count above it.
template <class Space>
struct wanda_tally {
  static constexpr std::int64_t run = 1024;

  any_view<Space> weight;
  any_view<Space> squares;
  bool counts;
  double bar;

  SECATEUR_HD double operator()(std::int64_t index) const {
    double sum = 0;
    for (std::int64_t i = index * run; i < (index + 1) * run && i < weight.size(); ++i) {
      const double score = std::sqrt(weight[i] * weight[i] * squares[i]);
      sum += !counts ? score : score > bar ? 1 : 0;
    }
    return sum;
  }
};

inline namespace SECATEUR_BASELINE {

/// That of the whole tensor.
template <class Executor, class Space = space_of<Executor>>
double tally_wanda(Executor& ex, lockstep& ranks, pruner& calibrated, const model& tensors,
                   std::size_t t, bool counts, double bar) {
  const statistic<Space>& seen = calibrated.statistic_for(ex, calibrated.plan()[t].name);
  const plan& planned = *pruner_access::state(calibrated).plan;
  const tensor_plan& tensor = planned.tensors[t];
  criterion_input<Space> in{
      tensor.name, view_for(ex, tensor.name, counterpart(planned, tensors, t).values), elements{}};
  in.spreading = spreading_of(planned, t);
  const wanda_tally<Space> tally{in.weight, in.spread(seen.sums()), counts, bar};
  const std::int64_t runs = ceil_div(in.weight.size(), wanda_tally<Space>::run);
  typename backend<Executor>::scratch scratch(ex);
  auto* const sums = scratch.template take<double>(runs + 1);
  backend<Executor>::for_each(ex, runs, 4 * wanda_tally<Space>::run,
                              store_result<double, wanda_tally<Space>>{tally, sums});
  const std::vector<double> parts = read_all(ex, sums, runs);
  double sum =
      tensor.shard || ranks.rank() == 0 ? std::accumulate(parts.begin(), parts.end(), 0.0) : 0;
  ranks.sum(std::span(&sum, 1));
  if (!std::isfinite(sum)) {
    fail(named(tensor.name), " has weights that are not finite");
  }
  return sum;
}

/// Likewise, where the tensor is.
template <class Executors>
double tally_in_place(Executors& given, lockstep& ranks, pruner& calibrated, const model& tensors,
                      std::size_t t, bool counts, double bar) {
  const auto tally = [&](auto& ex) {
    return tally_wanda(ex, ranks, calibrated, tensors, t, counts, bar);
  };
  if constexpr (set_of_executors<Executors>) {
    return given.run(tensors.at(calibrated.plan()[t].name).values.location(), tally);
  } else {
    return tally(given);
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// A recipe's `outliers`, for shares by OWL: the share of the scores that are outliers, for each
/// tensor that the pruner ranks by `wanda`. The pruner must have seen their inputs, and keeps them.
/// Among ranks it is collective.
template <detail::executor_or_set Executor>
[[nodiscard]] std::map<std::string, double> outliers_of(Executor& ex, pruner& calibrated,
                                                        const model& tensors,
                                                        const outlier_options& options = {}) {
  std::map<std::string, double> shares;
  detail::lockstep(calibrated.ranks(), detail::lockstep::small_frame)
      .run([&](detail::lockstep& ranks) {
        const bool is_positive = options.multiple > 0;
        if (!is_positive) {
          detail::fail("outliers_of: the multiple is ", options.multiple, " but must be above 0");
        }
        const std::vector<tensor_plan>& plan = calibrated.plan();
        std::map<std::string_view, std::vector<std::size_t>> by_block;
        for (std::size_t t = 0; t < plan.size(); ++t) {
          if (plan[t].owner == t && plan[t].budget.index() != 0 &&
              calibrated.recipe().rules[plan[t].rule.value()].by.is_wanda()) {
            const std::string_view name = plan[t].name;
            by_block[options.by_block ? detail::block_name(name) : name].push_back(t);
          }
        }
        if (by_block.empty()) {
          detail::fail("outliers_of: the pruner ranks no tensor by wanda");
        }
        for (const auto& block : by_block) {
          double size = 0;
          double sum = 0;
          double count = 0;
          for (const std::size_t t : block.second) {
            size += static_cast<double>(plan[t].shape.size());
            sum += detail::tally_in_place(ex, ranks, calibrated, tensors, t, false, 0);
          }
          for (const std::size_t t : block.second) {
            count += detail::tally_in_place(ex, ranks, calibrated, tensors, t, true,
                                            options.multiple * sum / size);
          }
          for (const std::size_t t : block.second) {
            shares[plan[t].name] = count / size;
          }
        }
      });
  return shares;
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
