#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <vector>

#include "secateur/model/run/pruner_state.hpp"

// Sets a model's pruned elements to +0.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// The views in one place that the masks are to be applied to. The model must outlive it.
template <class Executor, class Space = space_of<Executor>>
class masking {
 public:
  masking(Executor& ex, const plan& planned, const model& tensors, const place_walk& walk,
          bool only_gradients)
      : ex_(ex) {
    jobs_.reserve(planned.tensors.size());
    for (std::size_t t = 0; t < planned.tensors.size(); ++t) {
      if (planned.tensors[t].pruned_in && walk.holds(t)) {
        add_parts(counterpart(planned, tensors, t), planned.tensors[t].owner, only_gradients);
      }
    }
    // Shared weights bring their views more than once.
    std::sort(jobs_.begin(), jobs_.end(),
              [](const job& a, const job& b) { return std::less{}(a.data, b.data); });
    const auto same = [](const job& a, const job& b) {
      return a.data == b.data && is_same_view(*a.part, *b.part);
    };
    jobs_.erase(std::unique(jobs_.begin(), jobs_.end(), same), jobs_.end());
    if constexpr (std::is_same_v<Space, host>) {
      // `run` follows changes that cannot be undone, so the scratch for its table must be there.
      typename backend<Executor>::scratch(ex).template take<std::int64_t>(std::ssize(jobs_) + 1);
    }
  }

  void run(const tensor_states<Space>& states) const {
    backend<Executor>::apply_all(ex_, std::ssize(jobs_), [&](std::int64_t i) {
      return masked_input<Space>{jobs_[i].part->view(ex_.space()),
                                 states[jobs_[i].owner].bits.value().view().data()};
    });
  }

 private:
  struct job {
    const std::byte* data;
    const any_tensor* part;
    std::size_t owner;
  };

  void add_parts(const model_tensor& tensor, std::size_t owner, bool only_gradients) {
    const auto add = [&](const any_tensor& part, const char* what) {
      about([&] { return what + named(tensor.name); },
            [&] {
              require_same_shape("it", part.shape(), "the mask", tensor.values.shape());
              backend<Executor>::require_reachable(ex_, part.view(ex_.space()));
              jobs_.push_back({part.writable_data(), &part, owner});
              require_distinct_elements(part);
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
void apply_state(Executor& ex, pruner_state& state, const model& tensors, bool only_gradients,
                 place_walk& walk) {
  const masking<Executor> targets(ex, *state.plan, tensors, walk, only_gradients);
  const auto& states = states_on(ex, state, walk);
  walk.go_on();
  targets.run(states);
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
