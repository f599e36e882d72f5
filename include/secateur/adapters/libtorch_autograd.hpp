#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "secateur/adapters/any_state.hpp"
#include "secateur/adapters/executor_set.hpp"
#include "secateur/adapters/libtorch.hpp"
#include "secateur/cpu/backend.hpp"
#include "secateur/quant/qat_state.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// What the backward pass of masking or of fake quantization needs. Each element of the gradient
/// either passes or becomes +0.
struct torch_gate : torch::CustomClassHolder {
  /// Undefined where they are not needed. They are libtorch's, so that it frees them after the
  /// backward pass, and refuses an input that has been changed in place.
  struct saved_tensors {
    at::Tensor input;
    at::Tensor kept;
    at::Tensor scales;
  };

  std::function<at::Tensor(const saved_tensors&, const at::Tensor& gradient)> pass;
};

/// Records that `compute` made its result from `input`.
struct gated_function : torch::autograd::Function<gated_function> {
  struct step {
    std::function<at::Tensor()> compute;
    c10::intrusive_ptr<torch_gate> gate;
    torch_gate::saved_tensors saved;
  };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& /*input*/,
                            const step& taken) {
    context->save_for_backward({taken.saved.input, taken.saved.kept, taken.saved.scales});
    context->saved_data["gate"] = c10::IValue::make_capsule(taken.gate);
    return taken.compute();
  }

  // A gate is its own derivative, so gradients of any order work.
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    step back{
        {},
        c10::static_intrusive_pointer_cast<torch_gate>(context->saved_data["gate"].toCapsule()),
        {saved[0], saved[1], saved[2]}};
    back.compute = [&] { return back.gate->pass(back.saved, gradients[0]); };
    return {apply(gradients[0], back), at::Tensor()};
  }
};

inline namespace SECATEUR_BASELINE {

/// A copy in libtorch's memory, whose allocator waits for no GPU, as that of a state object would.
template <class Executor>
at::Tensor copy_for_backward(Executor& ex, const at::Tensor& beside, const void* data,
                             std::size_t bytes) {
  at::Tensor copy =
      at::empty({static_cast<std::int64_t>(bytes)}, beside.options().dtype(at::kByte));
  backend<Executor>::copy_bytes(ex, data, bytes, copy.mutable_data_ptr());
  return copy;
}

template <class Space>
masked_input<Space> saved_input(Space space, const at::Tensor& values, const at::Tensor& kept) {
  return {detail::bound(space, values),
          kept.defined() ? static_cast<const std::uint8_t*>(kept.const_data_ptr()) : nullptr};
}

/// Returns `out`, which was just made from `in` with these bits and parameters, as a node of the
/// graph. Either may be null.
template <class Executors, class Executor, class Space>
at::Tensor record_gate(const Executors& executors, Executor& ex, const at::Tensor& in,
                       const at::Tensor& out, const mask<Space>* bits,
                       const quant_params<Space>* params) {
  gated_function::step taken{[&] { return out; }, c10::make_intrusive<torch_gate>(), {}};
  if (at::GradMode::is_enabled() && in.requires_grad()) {
    if (bits != nullptr) {
      taken.saved.kept = copy_for_backward(ex, in, bits->view().data(), mask_bytes(bits->size()));
    }
    if (params == nullptr) {
      taken.gate->pass = [executors](const torch_gate::saved_tensors& saved,
                                     const at::Tensor& gradient) {
        at::Tensor passed = at::empty_like(gradient);
        executors.run(gradient, [&](auto& on) {
          copy_kept(on, saved_input(on.space(), gradient, saved.kept),
                    detail::bound(on.space(), passed));
        });
        return passed;
      };
    } else {
      const scale_table table = params_access::table(*params);
      const tiling units = scales_over(*params, in.sizes()).units;
      taken.saved.input = in.detach();
      taken.saved.scales =
          copy_for_backward(ex, in, table.data, scale_table::bytes(table.grid, table.units));
      taken.gate->pass = [executors, table, units](const torch_gate::saved_tensors& saved,
                                                   const at::Tensor& gradient) {
        const scale_table copy{table.grid, static_cast<float*>(saved.scales.mutable_data_ptr()),
                               table.units};
        at::Tensor passed = at::empty_like(saved.input);
        executors.run(gradient, [&](auto& on) {
          pass_straight_through(on, saved_input(on.space(), saved.input, saved.kept),
                                detail::bound(on.space(), gradient), copy.grid,
                                scaled_units{units, copy.columns()},
                                detail::bound(on.space(), passed));
        });
        return passed;
      };
    }
  }
  return gated_function::apply(in, taken);
}

/// `quantize(ex, masked or plain input, out)` writes the result, and returns the parameters that it
/// used, or null for none.
template <class Executors, class Quantize>
at::Tensor run_gated(const Executors& executors, const at::Tensor& in, any_state<mask<>>* bits,
                     const Quantize& quantize) {
  return executors.run(in, [&](auto& ex) {
    const auto values = detail::bound(ex.space(), in);
    const at::Tensor out = at::empty_like(in);
    const auto output = detail::bound(ex.space(), out);
    const auto* const kept = bits != nullptr ? &bits->on(ex) : nullptr;
    const auto* const params = kept != nullptr ? quantize(ex, masked{values, *kept}, output)
                                               : quantize(ex, values, output);
    return record_gate(executors, ex, in, out, kept, params);
  });
}

struct mask_only {
  template <class Executor, class In, class Space>
  const quant_params<Space>* operator()(Executor& ex, const In& in,
                                        const any_view<Space>& out) const {
    copy_kept(ex, as_input(in), out);
    return nullptr;
  }
};

/// Parameters stay as they are.
template <class Executor, class In, class Space>
const quant_params<Space>* quantize_with(Executor& ex, const quant_params<Space>& params,
                                         const In& in, const any_view<Space>& out) {
  secateur::fake_quantize(ex, in, params, out);
  return &params;
}

/// A QAT state takes a training step.
template <class Executor, class Policy, class In, class Space>
const quant_params<Space>* quantize_with(Executor& ex, qat_state<Policy, Space>& state,
                                         const In& in, const any_view<Space>& out) {
  state.forward(ex, in, out);
  return state.is_quantizing() ? &state.params() : nullptr;
}

template <class State>
struct quantize_by {
  any_state<State>& state;

  template <class Executor, class In, class Space>
  const quant_params<Space>* operator()(Executor& ex, const In& in,
                                        const any_view<Space>& out) const {
    return quantize_with(ex, state.on(ex), in, out);
  }
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail

namespace libtorch {
inline namespace SECATEUR_BASELINE {

// Each returns a new tensor that autograd can differentiate with respect to `in`. State moves to
// where `in` is. The backward pass uses the state as it was in this call, so the state may change,
// move or be destroyed in between.

/// `in` with +0 for each pruned element. Their gradient is +0 too.
template <class... Executors>
[[nodiscard]] at::Tensor apply(const executor_set<Executors...>& executors, any_state<mask<>>& bits,
                               const at::Tensor& in) {
  return detail::run_gated(executors, in, &bits, detail::mask_only{});
}

/// `fake_quantize`, with the gradient of `fake_quantize_backward`. The state is `quant_params`, or
/// a `qat_state`, which does its `forward` and so obeys its switches.
template <class... Executors, class State>
[[nodiscard]] at::Tensor fake_quantize(const executor_set<Executors...>& executors,
                                       const at::Tensor& in, any_state<State>& state) {
  return detail::run_gated(executors, in, nullptr, detail::quantize_by<State>{state});
}

/// Masks and quantizes in one pass.
template <class... Executors, class State>
[[nodiscard]] at::Tensor fake_quantize(const executor_set<Executors...>& executors,
                                       const at::Tensor& in, any_state<mask<>>& bits,
                                       any_state<State>& state) {
  return detail::run_gated(executors, in, &bits, detail::quantize_by<State>{state});
}

}  // namespace SECATEUR_BASELINE
}  // namespace libtorch
}  // namespace SECATEUR_NAMESPACE
