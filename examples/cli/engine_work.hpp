#pragma once

#include <optional>
#include <variant>

#include <secateur/model.hpp>

#include "engine.hpp"

// An engine's work, written once for both executors.

namespace cli {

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
