#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "secateur/model/run/host_selection.hpp"
#include "secateur/prune/blank_scores.hpp"

// A round's refusal of statistics and gradients that are all zero.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Fails on every rank if a tensor, or a layer of a stack, is to lose units although the gradients
/// or statistics of all that it has left are zero.
template <class Executor, class Space>
void require_informed_choices(const criterion_inputs<Executor>& inputs,
                              const std::vector<std::size_t>& masked,
                              const tensor_states<Space>& states,
                              const std::vector<selection_bits>& bits) {
  const plan& planned = inputs.planned;
  struct layer {
    std::size_t tensor;
    std::int64_t index;  ///< In its stack, or -1.
  };
  std::vector<layer> layers;
  std::vector<std::int64_t> votes;  // for each layer, whether it is informed and whether blind
  for (const std::size_t t : masked) {
    if (!states[t].statistic && !planned.traits(t).reads_gradient) {
      continue;
    }
    const tensor_plan& tensor = planned.tensors[t];
    const bool is_stack = planned.layer(t).axes.batch == 0 && planned.units(t).block()[0] == 1;
    const shard part = tensor.shard.value_or(shard{});
    const std::size_t first = layers.size() + (is_stack && part.axis == 0 ? part.offset : 0);
    for (std::int64_t i = 0; i < (is_stack ? tensor.shape[0] : 1); ++i) {
      layers.push_back({t, is_stack ? i : -1});
    }
    votes.resize(2 * layers.size());
    if (bits[t].units == 0 || !speaks_for(planned, inputs.ranks, t)) {
      continue;
    }
    const criterion_input<Space> input = inputs.of(t, states[t], bits[t]);
    const any_view<Space> values =
        states[t].statistic ? input.spread(input.statistic().sums()) : input.gradient();
    const std::int64_t own = is_stack ? tensor.local_shape[0] : 1;
    typename backend<Executor>::scratch scratch(inputs.ex);
    const findings there = probe_choice(inputs.ex, scratch, values, bits[t], own);
    const std::vector<finding> here = read_all(inputs.ex, there.found, own * there.parts);
    for (std::int64_t i = 0; i < own; ++i) {
      const finding found = findings{here.data(), there.parts}.of_layer(i);
      votes[2 * (first + i)] = found == finding::informed ? 1 : 0;
      votes[2 * (first + i) + 1] = found == finding::blind ? 1 : 0;
    }
  }
  if (!layers.empty()) {
    inputs.ranks.sum(std::span(votes));
  }
  for (std::size_t i = 0; i < layers.size(); ++i) {
    if (votes[2 * i] == 0 && votes[2 * i + 1] > 0) {
      const std::size_t t = layers[i].tensor;
      const std::string cause =
          planned.measures_activations(t)
              ? concat("its ", planned.traits(t).statistic,
                       " had no rows or only zeros; calibrate on data that reaches it")
          : states[t].statistic ? "the scores from its weights and gradients were all zero; "
                                  "accumulate batches that reach it"
                                : "its gradient is all zero; prune between the backward pass and "
                                  "zeroing the gradients";
      fail(layers[i].index < 0 ? "" : concat("layer ", layers[i].index, " of "),
           named(planned.tensors[t].name), " is ranked by ", planned.rule_of(t).by.name(), ", but ",
           cause, ", or exclude it");
    }
  }
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
