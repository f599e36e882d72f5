#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "secateur/model/run/masking.hpp"

// Keeps a copy of a model, and brings it back.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

template <class Executor>
void set_origin(Executor& ex, pruner_state& state, const model& tensors, snapshot_options options) {
  snapshot copy(ex, tensors, options);
  host_destination home;
  state.origin = std::make_shared<const rewind_point>(rewind_point{
      std::move(copy), options.on_host, copy_states(home, states_on(ex, state), true)});
}

/// In place, so that references to it last, and with its switches as the caller last set them.
template <class State>
void rewind_qat(std::optional<State>& now, std::optional<State>& saved) {
  if (now && saved) {
    saved->set_observing(now->is_observing());
    saved->set_quantizing(now->is_quantizing());
    *now = std::move(*saved);
  }
}

/// With a seed, each weight that a rule prunes is drawn from its tensor's saved values.
template <class Executor>
void rewind_state(Executor& ex, pruner_state& state, const model& tensors,
                  std::optional<std::uint64_t> seed) {
  if (!state.origin) {
    fail("there is no point to rewind to; call set_rewind_point first");
  }
  const masking<Executor> targets(ex, *state.plan, tensors, false);
  auto& states = states_on(ex, state);
  const model saved = state.origin->tensors.view();
  std::vector<tensor_copy> copies =
      plan_copies(ex, saved, "the rewind point", tensors, odd_state::zero);
  std::map<const std::byte*, std::uint64_t> seeds;
  for (std::size_t t = 0; seed && t < states.size(); ++t) {
    if (has_budget(state.plan->rule_of(t)) && state.plan->tensors[t].pruned_in) {
      seeds.emplace(counterpart(*state.plan, tensors, t).values.data(),
                    scramble(scramble(*seed) + t) | 1U);
    }
  }
  for (tensor_copy& copy : copies) {
    copy.seed = seeds.contains(copy.to.data()) ? seeds.at(copy.to.data()) : 0;
  }
  auto quantizers = copy_states(ex, state.origin->quantizers);
  run_copies(ex, copies);
  targets.run(states);
  for (std::size_t t = 0; t < states.size(); ++t) {
    states[t].statistic.reset();
    rewind_qat(states[t].weights, quantizers[t].weights);
    rewind_qat(states[t].activations, quantizers[t].activations);
  }
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
