#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "secateur/model/run/pruner_state.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Makes the criteria's inputs, and names the tensor in their errors.
template <class Executor, class Space = space_of<Executor>>
struct criterion_inputs {
  criterion_inputs(Executor& executor, const plan& rules, const model& tensors, lockstep& among)
      : ex(executor),
        ranks(among),
        planned(rules),
        views(tensors),
        gradients(rules.tensors.size()) {
    // Any name of a shared weight may bring its gradient.
    for (std::size_t t = planned.tensors.size(); t-- > 0;) {
      if (planned.tensors[t].pruned_in && counterpart(planned, views, t).gradient) {
        gradients[planned.tensors[t].owner] = counterpart(planned, views, t).gradient;
      }
    }
  }

  criterion_input<Space> operator[](std::size_t t) const {
    const tensor_plan& tensor = planned.tensors[t];
    criterion_input<Space> input{tensor.name,
                                 view_for(ex, tensor.name, counterpart(planned, views, t).values),
                                 planned.unit_at(t)};
    if (const std::optional<any_tensor>& gradient = gradients[t]) {
      about([&] { return "the gradient of " + named(tensor.name); },
            [&] {
              require_same_shape("it", gradient->shape(), "the weight", tensor.local_shape);
              input.given_gradient = gradient->view(ex.space());
            });
    }
    return input;
  }

  /// Runs and waits for work whose `nan_error` gives a position in `among`.
  template <class Work>
  void naming_nan([[maybe_unused]] const std::vector<std::size_t>& among, const Work& work) const {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
    try {
      work();
      ex.wait();
    } catch (const nan_error& failure) {
      if (ranks.is_closed()) {
        throw;  // it is another rank's, and has its name
      }
      const std::size_t t = among[failure.tensor()];
      raise_nan(t, planned.places(t)[failure.index()]);
    }
#else
    work();
    ex.wait();
#endif
  }

  [[noreturn]] void raise_nan(std::size_t t, std::int64_t index) const {
    raise(nan_error(static_cast<std::int64_t>(t), index, planned.tensors[t].name));
  }

  Executor& ex;
  lockstep& ranks;
  const plan& planned;
  const model& views;
  std::vector<std::optional<any_tensor>> gradients;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
