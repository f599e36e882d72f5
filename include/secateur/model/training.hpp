#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "secateur/model/distribution.hpp"
#include "secateur/model/round.hpp"

// The work behind a pruner's calls. Each checks all that it can before it changes anything.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// The views that the masks are to be applied to.
template <class Executor, class Space = space_of<Executor>>
class masking {
 public:
  masking(Executor& ex, const plan& planned, const model& tensors, bool only_gradients) : ex_(ex) {
    for (std::size_t t = 0; t < planned.tensors.size(); ++t) {
      if (planned.tensors[t].pruned_in) {
        add_parts(counterpart(planned, tensors, t), planned.tensors[t].owner, only_gradients);
      }
    }
    // Shared weights bring their views more than once.
    std::sort(jobs_.begin(), jobs_.end(), [](const job& a, const job& b) {
      return std::less{}(a.values.data(), b.values.data());
    });
    const auto same = [](const job& a, const job& b) { return is_same_view(a.values, b.values); };
    jobs_.erase(std::unique(jobs_.begin(), jobs_.end(), same), jobs_.end());
    if constexpr (std::is_same_v<Space, host>) {
      // `run` follows changes that cannot be undone, so the scratch for its table must be there.
      typename backend<Executor>::scratch(ex).template take<std::int64_t>(std::ssize(jobs_) + 1);
    }
  }

  void run(const tensor_states<Space>& states) const {
    backend<Executor>::apply_all(ex_, std::ssize(jobs_), [&](std::int64_t i) {
      return masked_input<Space>{jobs_[i].values,
                                 states[jobs_[i].owner].bits.value().view().data()};
    });
  }

 private:
  struct job {
    any_view<Space> values;
    std::size_t owner;
  };

  void add_parts(const model_tensor& tensor, std::size_t owner, bool only_gradients) {
    const auto add = [&](const any_tensor& part, const char* what) {
      about([&] { return what + named(tensor.name); },
            [&] {
              require_same_shape("it", part.shape(), "the mask", tensor.values.shape());
              jobs_.push_back({as_output(part.view(ex_.space())), owner});
              backend<Executor>::require_reachable(ex_, jobs_.back().values);
            });
    };
    if (tensor.gradient && (only_gradients || tensor.gradient->is_writable())) {
      add(*tensor.gradient, "the gradient of ");
    }
    if (only_gradients) {
      return;
    }
    add(tensor.values, "");
    for (const auto& state : tensor.state) {
      if (state.second.floating_dtype() && state.second.shape() == tensor.values.shape() &&
          !tensor.unmasked_state.contains(state.first)) {
        add(state.second, "the optimizer state of ");
      }
    }
  }

  Executor& ex_;
  std::vector<job> jobs_;
};

template <class Executor>
void apply_state(Executor& ex, pruner_state& state, const model& tensors, bool only_gradients) {
  const masking<Executor> targets(ex, *state.plan, tensors, only_gradients);
  targets.run(states_on(ex, state));
}

/// A round, which also applies the masks if it is one of the schedule's.
template <class Executor>
round_report tighten_state(Executor& ex, pruner_state& state, const model& tensors,
                           const std::function<double(double)>& share_now, bool applies = false) {
  round_report report;
  conference(state.among.ranks, digit_query::most_digits).hold([&](conference& ranks) {
    const plan& planned = *state.plan;
    require_fitting(ex, planned, tensors);
    const auto targets =
        applies ? std::optional<masking<Executor>>(std::in_place, ex, planned, tensors, false)
                : std::nullopt;
    // The types and the kind of executor decide how wide the keys are.
    std::uint64_t hash = planned.recipe_fingerprint;
    for (std::size_t t = 0; ranks.size() > 1 && t < planned.tensors.size(); ++t) {
      if (planned.tensors[t].pruned_in) {
        mix_in(hash, counterpart(planned, tensors, t).values.type(),
               +states_on(ex, state)[t].sums.has_value());
      }
    }
    mix_in(hash, +location(ex.space()).is_host(), share_now(0.5));
    ranks.expect_same(hash, "step, types of weights, accumulated gradients or kind of device");
    report = pruning_round<Executor>(ex, ranks, state, tensors, share_now).run();
    if (targets) {
      targets->run(states_on(ex, state));
    }
  });
  report.step = state.step;
  return report;
}

/// Moves to a later step, prunes if a round falls on it, and applies the masks.
template <class Executor>
std::optional<round_report> advance(Executor& ex, pruner_state& state, const model& tensors,
                                    std::int64_t step) {
  const schedule timing = state.plan->recipe.schedule;
  std::optional<round_report> report;
  if (state.step < timing.end && timing.round_after(state.step) == step) {
    report = tighten_state(
        ex, state, tensors, [&](double all) { return timing.share_at(step, all); }, true);
    report->step = step;
  } else {
    apply_state(ex, state, tensors, false);
  }
  state.step = step;
  return report;
}

template <class Executor, class Space = space_of<Executor>>
void accumulate_batch(Executor& ex, conference& ranks, pruner_state& state, const model& tensors) {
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
  conference(state.among.ranks, conference::small_frame).hold([&](conference& ranks) {
    accumulate_batch(ex, ranks, state, tensors);
  });
}

template <class Executor, class Space = space_of<Executor>>
void accumulate_layer_inputs(Executor& ex, pruner_state& state, std::string_view name,
                             const any_tensor& input) {
  conference meeting(state.among.ranks, conference::small_frame, fingerprint_of(name));
  meeting.hold([&](conference& ranks) {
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
    states[t].sums.reset();
    states[t].inputs.reset();
    rewind_qat(states[t].weights, quantizers[t].weights);
    rewind_qat(states[t].activations, quantizers[t].activations);
  }
}

/// Calls `use(its QAT state or null, the weight under its mask)`.
template <class Executor, class User, class Space = space_of<Executor>>
void with_weight(Executor& ex, pruner_state& state, std::string_view name, const any_tensor& weight,
                 const User& use) {
  const tensor_plan& tensor = state.plan->tensors[state.plan->position(name)];
  const any_view<Space> values = view_for(ex, name, weight);
  tensor_state<Space>& own = states_on(ex, state)[tensor.owner];
  about_tensor(name, [&] {
    if (tensor.shard && values.shape() != tensor.shape) {
      fail("the pruner quantizes a sharded weight only whole, in shape ", tensor.shape,
           "; gather it first");
    }
    require_same_shape("it", values.shape(), "the pruner's", tensor.shape);
    any_qat_state<Space>* const quantizer = own.weights ? &*own.weights : nullptr;
    if (own.bits && !tensor.shard) {  // a gathered weight has its zeros instead
      use(quantizer, masked<Space>{values, *own.bits});
    } else {
      use(quantizer, values);
    }
  });
}

template <class Executor, class Space = space_of<Executor>>
void forward_weight(Executor& ex, pruner_state& state, std::string_view name,
                    const any_tensor& weight, const any_tensor& out, bool training) {
  with_weight(ex, state, name, weight, [&](any_qat_state<Space>* quantizer, const auto& in) {
    const any_view<Space> result = out.view(ex.space());
    if (quantizer == nullptr) {
      copy_kept(ex, as_input(in), result);
    } else if (training) {
      quantizer->forward(ex, in, result);
    } else {
      quantizer->evaluate(ex, in, result);
    }
  });
}

template <class Executor, class Space = space_of<Executor>>
void backward_weight(Executor& ex, pruner_state& state, std::string_view name,
                     const any_tensor& weight, const any_tensor& gradient, const any_tensor& out) {
  with_weight(ex, state, name, weight, [&](const any_qat_state<Space>* quantizer, const auto& in) {
    const any_view<Space> incoming = gradient.view(ex.space());
    if (quantizer != nullptr) {
      quantizer->backward(ex, in, incoming, out.view(ex.space()));
    } else {
      require_same_shape("it", in.shape(), "its gradient", incoming.shape());
      copy_kept(ex, masked_input<Space>{incoming, as_input(in).kept}, out.view(ex.space()));
    }
  });
}

template <class Executor, class Space = space_of<Executor>>
auto convert_weights(Executor& ex, pruner_state& state, const model& tensors) {
  const std::shared_ptr<const plan> planned = state.plan;
  std::map<std::string, quantized_tensor<Space>> result;
  for (std::size_t t = 0; t < planned->tensors.size(); ++t) {
    const tensor_plan& tensor = planned->tensors[t];
    if (tensor.owner == t && tensor.scaled_in) {
      with_weight(ex, state, tensor.name, tensors.at(tensor.name).values,
                  [&](const any_qat_state<Space>* quantizer, const auto& in) {
                    result.try_emplace(tensor.name, ex, in, quantizer->params_for(ex, in));
                    ex.wait();
                  });
    }
  }
  return result;
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
