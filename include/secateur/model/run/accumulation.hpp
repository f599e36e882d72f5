#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <vector>

#include "secateur/model/run/distribution.hpp"
#include "secateur/model/run/informed_choices.hpp"

// Adds batches to the statistics that the next round ranks by.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

template <class Executor, class Space = space_of<Executor>>
void accumulate_batch(Executor& ex, lockstep& ranks, pruner_state& state, const model& tensors) {
  const std::shared_ptr<const plan> planned = state.plan;
  const criterion_inputs<Executor> all(ex, *planned, tensors, ranks);
  std::vector<std::size_t> among;
  std::vector<criterion_input<Space>> inputs;
  std::int64_t words = 0;
  for (std::size_t t = 0; t < planned->tensors.size(); ++t) {
    if (all.gradients[t] && has_budget(planned->rule_of(t)) && planned->rule_of(t).by.is_taylor()) {
      among.push_back(t);
      inputs.push_back(all[t]);
      words += word_count(planned->local_units(t).grid().size());
    }
  }
  if (among.empty()) {
    const auto ranks_by_gradient = [&](const pool& one) {
      return planned->recipe.rules[one.rule].by.is_taylor();
    };
    if (std::any_of(planned->pools.begin(), planned->pools.end(), ranks_by_gradient)) {
      fail("there is nothing to accumulate: no tensor that is ranked by taylor has a gradient");
    }
    return;
  }
  tensor_states<Space>& states = states_on(ex, state);

  // A selection of nothing finds any NaN before the first tensor's sums have changed.
  typename backend<Executor>::scratch scratch(ex);
  auto* staged = scratch.template take<std::uint64_t>(words);
  std::vector<selection_bits> bits;
  std::vector<count_limits> limits;
  std::vector<std::optional<taylor_accumulator<Space>>> new_sums(among.size());
  for (std::size_t i = 0; i < among.size(); ++i) {
    const tiling units = planned->local_units(among[i]);
    const std::uint64_t* const kept = states[among[i]].bits.value().view().words();
    bits.push_back({units.shape().size(), units.grid().size(), kept,
                    units.is_by_elements() ? kept : nullptr, staged});
    limits.push_back({0, units.grid().size()});
    staged += word_count(units.grid().size());
    if (!states[among[i]].sums) {
      new_sums[i].emplace(ex, units.shape(), inputs[i].unit,
                          form_of(planned->rule_of(among[i]).by));
    }
  }
  // A sum of products is NaN wherever a sum of their squares is, and also where infinities cancel.
  ex.wait();
  all.naming_nan(among, [&] {
    gradient_ranker<Executor>(taylor_form::square_of_sum)
        ->select(ex, inputs, limited_count{0, limits}, bits.data());
  });
  ranks.expect_same(fingerprint_of(std::as_bytes(std::span(among))), "tensors with gradients");
  std::vector<std::optional<taylor_accumulator<Space>>> of_all_ranks(among.size());
  for (std::size_t i = 0; i < among.size(); ++i) {
    if (ranks.size() > 1 && !state.among.averaged_gradients && !planned->tensors[among[i]].shard) {
      auto& batch = of_all_ranks[i].emplace(ex, inputs[i].weight.shape(), inputs[i].unit,
                                            form_of(planned->rule_of(among[i]).by));
      accumulator_access::update(ex, batch, inputs[i].weight, inputs[i].gradient(), bits[i]);
      add_over_ranks(ex, ranks, batch);
    }
  }
  const auto add_batch = [&](std::size_t i, taylor_accumulator<Space>& sums) {
    if (const auto& batch = of_all_ranks[i]) {
      sums.merge(ex, *batch);
    } else {
      accumulator_access::update(ex, sums, inputs[i].weight, inputs[i].gradient(), bits[i]);
    }
  };
  // Sums over larger units take scratch, which may fail, so they go into copies. Those of single
  // elements are too large to copy, but all take the scratch that the first of them does.
  for (std::size_t i = 0; i < among.size(); ++i) {
    const auto& sums = states[among[i]].sums;
    if (std::is_same_v<Space, host> && sums && !sums->units().is_by_elements()) {
      new_sums[i] = sums;
    }
    if (new_sums[i]) {
      add_batch(i, new_sums[i].value());
    }
  }
  ranks.close();
  for (std::size_t i = 0; i < among.size(); ++i) {
    if (!new_sums[i]) {
      add_batch(i, states[among[i]].sums.value());
    }
  }
  for (std::size_t i = 0; i < among.size(); ++i) {
    if (new_sums[i]) {
      states[among[i]].sums = std::move(new_sums[i]);
    }
  }
}

template <class Executor>
void accumulate_state(Executor& ex, pruner_state& state, const model& tensors) {
  lockstep(state.among.ranks, lockstep::small_frame).run([&](lockstep& ranks) {
    accumulate_batch(ex, ranks, state, tensors);
  });
}

template <class Executor, class Space = space_of<Executor>>
void accumulate_layer_inputs(Executor& ex, pruner_state& state, std::string_view name,
                             const any_tensor& input) {
  lockstep together(state.among.ranks, lockstep::small_frame, fingerprint_of(name));
  together.run([&](lockstep& ranks) {
    const std::shared_ptr<const plan> planned = state.plan;
    const tensor_plan& tensor = planned->tensors[planned->position(name)];
    if (!planned->rule_of(tensor.owner).by.is_wanda() || !tensor.pruned_in) {
      fail("the recipe does not rank ", named(name), " by wanda");
    }
    about_tensor(name, [&] { check_wanda(tensor); });
    auto& seen = states_on(ex, state)[tensor.owner].inputs;
    wanda_accumulator<Space> batch(ex, planned->features(tensor.owner));
    ex.wait();  // so that an earlier fault is not taken for this batch's
    about([&] { return "the input of " + named(name); },
          [&] {
            // A convolution's input has one axis after its features for each of the kernel's.
            if (planned->layer(tensor.owner).axes.batch) {
              wanda_access::update(ex, batch, input.view(ex.space()), planned->depth(tensor.owner),
                                   2 - tensor.shape.rank());
            } else {
              batch.update(ex, input.view(ex.space()), 1 - tensor.shape.rank());
            }
            ex.wait();
          });
    if (ranks.size() > 1) {
      ranks.expect_same(0, "layer");
      add_over_ranks(ex, ranks, batch);
    }
    if (seen) {
      batch.merge(ex, *seen);
      ex.wait();
    }
    ranks.close();
    seen = std::move(batch);
  });
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
