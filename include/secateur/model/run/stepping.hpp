#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "secateur/model/run/masking.hpp"
#include "secateur/model/run/pruning_round.hpp"
#include "secateur/model/run/regrowing.hpp"

// Moves a pruner along its schedule. Each call checks all that it can before it changes anything.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// A round, which also applies the masks if it is one of the schedule's. With names it is for those
/// tensors only.
template <class Executor>
round_report tighten_state(Executor& ex, pruner_state& state, const model& tensors,
                           const std::function<double(double)>& share_now, bool applies,
                           const std::vector<std::string>* names = nullptr) {
  round_report report;
  lockstep(state.among.ranks, digit_query::most_digits).run([&](lockstep& ranks) {
    const plan& planned = *state.plan;
    const round_scope scope = names != nullptr ? scope_of(planned, *names) : whole_scope(planned);
    require_fitting(ex, planned, tensors, &scope.tensors);
    const auto targets =
        applies ? std::optional<masking<Executor>>(std::in_place, ex, planned, tensors, false)
                : std::nullopt;
    // The types and the kind of executor decide how wide the keys are.
    std::uint64_t hash = planned.recipe_fingerprint;
    for (std::size_t t = 0; ranks.size() > 1 && t < planned.tensors.size(); ++t) {
      if (planned.tensors[t].pruned_in && scope.tensors[t]) {
        mix_in(hash, t, counterpart(planned, tensors, t).values.type(),
               +states_on(ex, state)[t].statistic.has_value());
      }
    }
    mix_in(hash, +location(ex.space()).is_host(), share_now(0.5));
    ranks.expect_same(hash, "step, types of weights, accumulated gradients or kind of device");
    report = pruning_round<Executor>(ex, ranks, state, tensors, scope, share_now,
                                     selection_mode::tighten)
                 .run();
    if (targets) {
      targets->run(states_on(ex, state));
    }
  });
  report.step = state.step;
  return report;
}

/// A round to a fraction of every target.
template <class Executor>
round_report tighten_by(Executor& ex, pruner_state& state, const model& tensors, double fraction) {
  return tighten_state(ex, state, tensors, [=](double all) { return fraction * all; }, false);
}

/// A round to the targets of some tensors.
template <class Executor>
round_report tighten_named(Executor& ex, pruner_state& state, const model& tensors,
                           const std::vector<std::string>& names) {
  return tighten_state(ex, state, tensors, std::identity{}, false, &names);
}

/// A round to every target, with a state that has only masks and lasts no longer.
template <class Executor>
model_masks<space_of<Executor>> choose_masks(Executor& ex, const model& tensors,
                                             const recipe& given) {
  const auto planned = std::make_shared<const plan>(given, describe(tensors));
  const std::vector<tensor_plan>& all = planned->tensors;
  for (std::size_t t = 0; t < all.size(); ++t) {
    if (all[t].shard) {
      fail(named(all[t].name), " is a shard, which takes a pruner");
    }
    if (const any_criterion& by = planned->rule_of(t).by; all[t].pruned_in && by.needs_batches()) {
      fail(named(all[t].name), " is ranked by ", by.name(), ", which needs batches of its ",
           by.traits().statistic, " and so takes a pruner");
    }
  }
  pruner_state state{planned, tensor_states<space_of<Executor>>(all.size()), ex.space(), 0,
                     nullptr};
  auto& states = states_on(ex, state);
  add_masks(ex, *planned, tensors, states, uninitialized{});
  model_masks<space_of<Executor>> result;
  lockstep(state.among.ranks, digit_query::most_digits).run([&](lockstep& ranks) {
    result.report = pruning_round<Executor>(ex, ranks, state, tensors, whole_scope(*planned),
                                            std::identity{}, selection_mode::replace)
                        .run();
  });
  for (std::size_t t = 0; t < all.size(); ++t) {
    if (auto& bits = states[t].bits) {
      result.masks.emplace(all[t].name, std::move(*bits));
    }
  }
  return result;
}

/// Moves to a later step, prunes or regrows if that is due, and applies the masks.
template <class Executor>
std::optional<round_report> advance(Executor& ex, pruner_state& state, const model& tensors,
                                    std::int64_t step) {
  const schedule timing = state.plan->recipe.schedule;
  std::optional<round_report> report;
  if (state.step < timing.end && timing.round_after(state.step) == step) {
    report = tighten_state(
        ex, state, tensors, [&](double all) { return timing.share_at(step, all); }, true);
    report->step = step;
  } else if (state.plan->regrows_at(step)) {
    report = regrow_state(ex, state, tensors, step);
  } else {
    apply_state(ex, state, tensors, false);
  }
  state.step = step;
  return report;
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
