#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "secateur/model/plan/apportioning.hpp"
#include "secateur/model/plan/pool.hpp"
#include "secateur/model/plan/ruled_tensors.hpp"

// The targets of a rule whose tensors divide its share by ERK or OWL.

namespace SECATEUR_NAMESPACE::detail {

inline double stated_outliers(const ruled_tensors& ruled, std::size_t t) {
  const auto found = ruled.recipe.outliers.find(ruled.tensors[t].name);
  if (found == ruled.recipe.outliers.end()) {
    fail("shares by owl need the recipe's outliers, which lack ", named(ruled.tensors[t].name),
         "; measure them with outliers_of, or in Python secateur.with_outliers");
  }
  return found->second;
}

/// Each row, or each layer of a stack, loses as many.
inline claim claim_of(const ruled_tensors& ruled, const pool& one) {
  const unit_set& set = one.sets[0];
  const std::size_t t = set.scored[0];
  claim made{set.units, set.layers, set.limits()};
  if (const auto* const rows = std::get_if<per_row>(&ruled.rule_of(t).budget)) {
    const axis_split split = ruled.rows_of(t, *rows, ruled.tensors[t].shape).rows;
    made.step = set.units / (split.outer * split.inner);
  }
  made.limits.least = ceil_div(made.limits.least, made.step) * made.step;
  made.limits.most -= made.limits.most % made.step;
  if (made.limits.least > made.limits.most) {
    fail("no count for each row of ", named(ruled.tensors[t].name), " is within its limits");
  }
  return made;
}

/// The same as a density in proportion to the sum of the extents over their product.
inline double erk_slope(const tensor_plan& layer) {
  double sum = 0;
  for (int axis = 0; axis < layer.shape.rank(); ++axis) {
    sum += axis != layer.axes.batch ? static_cast<double>(layer.shape[axis]) : 0;
  }
  const std::int64_t layers = layer.axes.batch ? layer.shape[*layer.axes.batch] : 1;
  return std::max(sum, 1.0) * static_cast<double>(layers);
}

/// Sets the target of each of one rule's pools, which have a tensor each.
inline void divide_share(const ruled_tensors& ruled, const std::vector<pool*>& pools) {
  const rule& own = ruled.recipe.rules[pools[0]->rule];
  const auto tensor_of = [](const pool* one) { return one->sets[0].scored[0]; };
  double fewest = 1;
  double most = 0;
  for (std::size_t p = 0; own.shares == layer_shares::owl && p < pools.size(); ++p) {
    fewest = std::min(fewest, stated_outliers(ruled, tensor_of(pools[p])));
    most = std::max(most, stated_outliers(ruled, tensor_of(pools[p])));
  }
  std::vector<claim> claims;
  count_limits possible;
  std::int64_t total = 0;
  for (const pool* const one : pools) {
    claim& made = claims.emplace_back(claim_of(ruled, *one));
    made.slope = own.shares == layer_shares::erk ? erk_slope(ruled.layer(tensor_of(one)))
                                                 : static_cast<double>(made.weights);
    if (most > fewest) {
      const double rank = (stated_outliers(ruled, tensor_of(one)) - fewest) / (most - fewest);
      made.offset = 2 * own.spread * rank * made.slope;
    }
    possible.least += made.limits.least;
    possible.most += made.limits.most;
    total += made.weights;
  }
  const std::int64_t target = sparsity{amount_of(own.budget)}.count_of(total);
  if (possible.clamp(target) != target) {
    fail("it is to prune ", target, " of the ", total, " weights of its tensors, but the ",
         target > possible.most ? "most" : "fewest", " possible is ", possible.clamp(target));
  }
  const std::vector<std::int64_t> counts = apportion(claims, target);
  for (std::size_t p = 0; p < pools.size(); ++p) {
    if (counts[p] == claims[p].weights && target < total) {
      fail("shares by ", own.shares, " would leave ",
           named(ruled.tensors[tensor_of(pools[p])].name),
           " no weight; give the rule a max_sparsity");
    }
    pools[p]->target = counts[p];
  }
}

}  // namespace SECATEUR_NAMESPACE::detail
