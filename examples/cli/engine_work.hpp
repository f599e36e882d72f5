#pragma once

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include <secateur/model.hpp>

#include "engine.hpp"

// An engine's work, written once for both executors.

namespace cli {

template <class Executor, class Criterion>
auto allocate_by(Executor& ex, const prune_options& options,
                 const std::vector<Criterion>& criteria) {
  std::vector<sec::mask<typename Executor::space_type>> masks;
  if (options.within == scope::row) {
    masks.push_back(
        sec::allocate(ex, criteria[0], sec::per_row{options.sparsity, options.axis.value_or(0)}));
  } else if (options.within == scope::pattern) {
    masks.push_back(sec::allocate(ex, criteria[0],
                                  options.axis ? sec::n_of_m{options.n, options.m, *options.axis}
                                               : sec::n_of_m{options.n, options.m}));
  } else {
    masks = sec::allocate(ex, criteria, sec::global{options.sparsity});
  }
  return masks;
}

/// `bring(view)` gives the same values in the executor's space.
template <class Executor, class Bring>
auto allocate_on(Executor& ex, const prune_options& options, std::span<const ranked_tensor> tensors,
                 const Bring& bring) {
  const sec::channels channels{options.axis.value_or(0)};
  const auto by = [&](const auto& make) {
    std::vector<decltype(make(tensors[0]))> criteria;
    criteria.reserve(tensors.size());
    for (const ranked_tensor& one : tensors) {
      criteria.push_back(make(one));
    }
    return allocate_by(ex, options, criteria);
  };
  switch (options.by) {
    case method::l1:
      return by([&](const ranked_tensor& t) { return sec::l1{bring(t.weight), channels}; });
    case method::l2:
      return by([&](const ranked_tensor& t) { return sec::l2{bring(t.weight), channels}; });
    case method::fpgm:
      return by([&](const ranked_tensor& t) { return sec::fpgm{bring(t.weight), channels}; });
    case method::taylor:
      return by([&](const ranked_tensor& t) {
        return sec::taylor_fo{bring(t.weight), bring(t.gradient),
                              options.by_channels() ? sec::unit{channels} : sec::elements{}};
      });
    case method::level:
      break;
  }
  return by([&](const ranked_tensor& t) { return sec::level{bring(t.weight)}; });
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
