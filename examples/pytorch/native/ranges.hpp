#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "params.hpp"
#include "pruners.hpp"

// The ranges of quantization-aware training, between passes, pruners and ranks.

namespace native {

/// The scales of one pass, for when that is repeated.
struct any_params {
  std::variant<sec::quant_params<sec::host>, sec::quant_params<sec::device>> params;
};

template <class Executor>
auto& quantizer_of(Executor& ex, sec::pruner& p, const std::string& name, bool activations) {
  return activations ? p.activation_qat(ex, name) : p.weight_qat(ex, name);
}

/// The names that have a QAT state of their own.
inline std::vector<std::string> quantized_names(const sec::pruner& p, bool activations) {
  std::vector<std::string> names;
  for (std::size_t t = 0; t < p.plan().size(); ++t) {
    const sec::tensor_plan& one = p.plan()[t];
    if (activations ? one.rule && p.recipe().rules[*one.rule].quantize_activations
                    : one.scaled_in && one.owner == t) {
      names.push_back(one.name);
    }
  }
  return names;
}

inline std::optional<any_params> params_of(shared_pruner& self, const std::string& name,
                                           bool activations) {
  return self.on(self.location(), [&](auto& ex, sec::pruner& p) {
    const auto& state = quantizer_of(ex, p, name, activations);
    return state.has_params() ? std::optional(any_params{state.params()}) : std::nullopt;
  });
}

/// Fixes a weight's scales, which are on the host.
inline void set_params(shared_pruner& self, const std::string& name, nb::handle scales,
                       nb::handle zero_points, double tensor_scale) {
  const sec::tensor_plan own = self.locked([&](sec::pruner& p) { return p.plan_of(name); });
  const sec::any_grid grid = self.on(self.location(), [&](auto& ex, sec::pruner& p) {
    return p.weight_qat(ex, name).visit([](const auto& state) { return state.observer().grid(); });
  });
  const sec::quant_params<> params =
      params_from(grid, own.scaled_in.value(), own.shape, scales, zero_points, tensor_scale);
  self.on(self.location(), [&](auto& ex, sec::pruner& p) { p.set_params(ex, name, params); });
}

/// Takes the ranges of the model's weights as they are, unless they are frozen.
inline void observe_weights(shared_pruner& self, const held_model& model) {
  for (const sec::model_tensor& one : model.tensors.tensors()) {
    self.on(one.values.location(), [&](auto& ex, sec::pruner& p) {
      const bool is_corrected = p.plan_of(one.name).correct != sec::correct_by::none;
      p.weight_qat(ex, one.name).visit([&](auto& state) {
        if (state.is_observing() && (state.has_params() || !is_corrected)) {
          state.observer().update(ex, one.values.view(ex.space()));
          state.refresh(ex);
        }
      });
    });
  }
}

/// Copies the QAT states of a pruner with the same plan. The switches go with them.
inline void take_ranges(shared_pruner& self, shared_pruner& source) {
  for (const bool activations : {false, true}) {
    const auto names = self.locked([&](sec::pruner& p) { return quantized_names(p, activations); });
    for (const std::string& name : names) {
      const any_quantizer state = source.on(source.location(), [&](auto& ex, sec::pruner& p) {
        return any_quantizer(quantizer_of(ex, p, name, activations));
      });
      self.on(self.location(), [&](auto& ex, sec::pruner& p) {
        quantizer_of(ex, p, name, activations) = moved_to(ex, state);
      });
    }
  }
}

template <class State>
inline constexpr bool counts_values =
    !sec::range_policy<std::decay_t<decltype(std::declval<State>().observer().policy())>>;

/// Notes a batch that this rank has observed alone. Histograms add, so what they have gained is
/// counted apart from what all ranks know already.
inline void note_unshared(shared_pruner& self, const std::string& name, nb::handle input) {
  array_holder arrays;
  const sec::any_tensor batch = arrays.view(input);
  self.on(batch.location(), [&](auto& ex, sec::pruner& p) {
    const auto& own = p.activation_qat(ex, name);
    if (!own.is_observing()) {
      return;
    }
    const auto found = self.unshared.find(name);
    const bool is_new = found == self.unshared.end();
    auto gained = is_new ? own : moved_to(ex, found->second);
    gained.visit([&](auto& state) {
      if constexpr (counts_values<decltype(state)>) {
        if (is_new) {
          state.observer().reset(ex);
        }
        state.observer().update(ex, batch.view(ex.space()));
      }
    });
    self.unshared.insert_or_assign(name, std::move(gained));
  });
}

/// `gained` is null if this rank has observed nothing since the last time. Such a rank has no say,
/// so that a moving average can narrow.
template <class Executor, class State, class Gained>
void share_range(Executor& ex, const sec::communicator& ranks, State& state, const Gained* gained,
                 std::int64_t batches) {
  auto part = state.observer();
  if (counts_values<State> ? ranks.rank() > 0 : gained == nullptr) {
    part.reset(ex);
    if (gained != nullptr) {
      gained->visit([&](const auto& more) {
        if constexpr (std::is_same_v<decltype(more), const State&>) {
          part.merge(ex, more.observer());
        }
      });
    }
  }
  // The counts of batches and of skipped values would otherwise grow by a factor each time.
  const auto total = sec::reduce(ex, ranks, part);
  auto joined = total.state(ex);
  joined.batches = batches;
  joined.non_finite = state.observer().non_finite(ex);
  state.observer().restore(ex, joined);
  state.refresh(ex);
}

/// Gives every rank the ranges of the activations that any has seen. Collective.
inline void share_ranges(shared_pruner& self) {
  self.on(self.location(), [&](auto& ex, sec::pruner& p) {
    std::vector<std::string> names = quantized_names(p, true);
    std::erase_if(names,
                  [&](const auto& name) { return !p.activation_qat(ex, name).is_observing(); });
    // For each stream, the ranks that have news of it, and their batches.
    std::vector<std::int64_t> news(2 * names.size());
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (self.unshared.contains(names[i])) {
        news[2 * i] = 1;
        news[2 * i + 1] = p.activation_qat(ex, names[i]).visit([](const auto& state) {
          return state.observer().batches();
        });
      }
    }
    p.ranks().sum(std::span(news));
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (news[2 * i] == 0) {
        continue;
      }
      const auto found = self.unshared.find(names[i]);
      const auto gained =
          found != self.unshared.end() ? std::optional(moved_to(ex, found->second)) : std::nullopt;
      const std::int64_t batches = std::max<std::int64_t>(news[2 * i + 1] / news[2 * i], 1);
      p.activation_qat(ex, names[i]).visit([&](auto& state) {
        share_range(ex, p.ranks(), state, gained ? &*gained : nullptr, batches);
      });
    }
    self.unshared.clear();
  });
}

inline void bind_ranges(nb::module_& scope) {
  const nb::class_<any_params> params(scope, "Params");
  scope.def("params_of", params_of);
  scope.def("set_params", set_params);
  scope.def("observe_weights", observe_weights);
  scope.def("take_ranges", take_ranges);
  scope.def("note_unshared", note_unshared);
  scope.def("share_ranges", share_ranges);
}

}  // namespace native
