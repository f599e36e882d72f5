#pragma once

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include <secateur/model.hpp>

#include "devices/engine.hpp"

// An engine's work, written once for both executors.

namespace cli {

/// `bring(view)` gives the same values in the executor's space.
template <class Executor, class Bring>
auto prune_smallest_on(Executor& ex, double share, std::span<const sec::any_view<>> tensors,
                       const Bring& bring) {
  std::vector<sec::level<sec::any_view<typename Executor::space_type>>> criteria;
  criteria.reserve(tensors.size());
  for (const sec::any_view<>& one : tensors) {
    criteria.emplace_back(bring(one));
  }
  return sec::allocate(ex, criteria, sec::global{share});
}

template <class Executor>
pruned_model prune_on(Executor& ex, const sec::recipe& recipe, const sec::model& tensors) {
  sec::pruner pruning(ex, tensors, recipe);
  sec::round_report report = pruning.tighten(ex, tensors);
  return {std::move(pruning), std::move(report)};
}

template <class Executor, class View>
auto quantize_on(Executor& ex, const grid_choice& options, const View& in, const View& out) {
  using found = std::optional<sec::quant_params<typename Executor::space_type>>;
  const auto with = [&]<class Policy>(Policy policy) -> found {
    sec::observer watcher{ex, policy, options.grid, options.per, in.shape()};
    if constexpr (sec::range_policy<Policy>) {
      watcher.update(ex, in);
    } else {
      // Zeros are on every grid, so those of a pruned model should have no say in its range.
      watcher.update(ex, sec::masked{in, sec::to_mask(ex, in)});
    }
    if (watcher.non_finite(ex) > 0) {
      return {};
    }
    sec::quant_params params = watcher.params(ex);
    sec::fake_quantize(ex, in, params, out);
    return found(std::move(params));
  };
  return std::visit(with, options.observer);
}

}  // namespace cli
