#pragma once

#include <cmath>
#include <cstdint>

#include "secateur/mask/masked.hpp"
#include "secateur/quant/params.hpp"
#include "secateur/quant/vector_codec.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class Space>
struct store_gradient {
  const double* sums;
  const float* tensor_scale;  ///< Null if it is no factor.
  double factor;
  any_view<Space> out;
  std::byte* data;

  SECATEUR_HD void operator()(std::int64_t unit) const {
    const double value =
        sums == nullptr ? 0 : sums[unit] * factor * (tensor_scale != nullptr ? *tensor_scale : 1);
    store_as(out.dtype(), data + out.offset(unit) * size_of(out.dtype()), value);
  }
};

inline namespace SECATEUR_BASELINE {

template <class Executor, class Space>
void pass_straight_through(Executor& ex, const masked_input<Space>& input,
                           const any_view<Space>& gradient, const any_grid& grid,
                           const scaled_units& scales, const any_view<Space>& out) {
  require_like(input.values, "the gradient", gradient);
  require_same_or_apart(gradient, out);
  backend<Executor>::map_op(ex, op_for<straight_through_op>(grid, out.dtype()), scales, out, input,
                            gradient);
}

template <class Op, class Executor, class Space>
void sum_gradient(Executor& ex, const masked_input<Space>& input, const any_view<Space>& gradient,
                  const quant_params<Space>& params, const any_view<Space>& out, double factor) {
  using ops = backend<Executor>;
  constexpr bool of_scale = std::is_same_v<Op, scale_term_op>;
  require_like(input.values, "the gradient", gradient);
  require_one_per_unit(out.shape(), params.units(), "gradients");
  const scaled_units scales = scales_over(params, input.values.shape());
  ops::require_reachable(ex, out, params.tensor_scale());
  typename ops::scratch scratch(ex);
  double* sums = nullptr;
  if (input.values.size() > 0 && (of_scale || !params.grid().is_symmetric())) {
    sums = scratch.template take<double>(out.size());
    ops::sum_op(ex, op_for<Op>(params.grid(), gradient.dtype()), scales, input, gradient, sums);
  }
  ops::for_each(ex, out.size(), 4,
                store_gradient<Space>{sums, of_scale ? params.tensor_scale().data() : nullptr,
                                      factor, out, out.writable_data()});
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

/// LSQ's factor for the gradients of scales and zero points: 1 / sqrt(elements * highest level).
template <detail::integer Count>
[[nodiscard]] double lsq_factor(const any_grid& grid, Count elements) {
  return elements > 0 ? 1 / std::sqrt(static_cast<double>(elements) * grid.highest()) : 1;
}

inline namespace SECATEUR_BASELINE {

// Every tensor in one call has the input's shape and dtype, with any strides. An output is either
// one of the inputs or apart from them.

/// Moves each element to the nearest value on its unit's grid. Results saturate, also to the finite
/// range of the dtype; NaN stays NaN; a pruned element becomes +0.
template <executor Executor, maybe_masked In, class Space, floating_tensor Out>
void fake_quantize(Executor& ex, const In& in, const quant_params<Space>& params, Out&& out) {
  if constexpr (detail::require_same_space<Executor, In, quant_params<Space>, Out>()) {
    const auto input = detail::as_input(ex.space(), in);
    const auto output = detail::output_for(input.values, detail::bound(ex.space(), out));
    detail::backend<Executor>::map_op(
        ex, detail::op_for<detail::fake_quantize_op>(params.grid(), output.dtype()),
        detail::scales_over(params, output.shape()), output, input);
  }
}

/// As above, in place.
template <executor Executor, maybe_masked Tensor, class Space>
void fake_quantize(Executor& ex, Tensor&& tensor, const quant_params<Space>& params) {
  if constexpr (floating_tensor<Tensor>) {
    secateur::fake_quantize(ex, tensor, params, tensor);
  } else {
    secateur::fake_quantize(ex, tensor, params, tensor.values());
  }
}

/// The straight-through gradient of the input. It is `gradient` where the rounded input needed no
/// clamping, and +0 where it did, or is NaN, or is pruned, even if `gradient` is infinite there.
template <executor Executor, maybe_masked In, floating_tensor Gradient, class Space,
          floating_tensor Out>
void fake_quantize_backward(Executor& ex, const In& in, const Gradient& gradient,
                            const quant_params<Space>& params, Out&& out) {
  if constexpr (detail::require_same_space<Executor, In, Gradient, quant_params<Space>, Out>()) {
    const auto input = detail::as_input(ex.space(), in);
    const auto output = detail::output_for(input.values, detail::bound(ex.space(), out));
    detail::pass_straight_through(ex, input, any_view<Space>(detail::bound(ex.space(), gradient)),
                                  params.grid(), detail::scales_over(params, output.shape()),
                                  output);
  }
}

/// The gradient of each of `params.scales()` under LSQ (Esser et al., 2020), times `factor`. `out`
/// has their shape, with or without its axes of extent 1, and any dtype. Sums are in double.
template <executor Executor, maybe_masked In, floating_tensor Gradient, class Space,
          floating_tensor Out>
void scale_gradient(Executor& ex, const In& in, const Gradient& gradient,
                    const quant_params<Space>& params, Out&& out, double factor = 1) {
  if constexpr (detail::require_same_space<Executor, In, Gradient, quant_params<Space>, Out>()) {
    detail::sum_gradient<detail::scale_term_op>(
        ex, detail::as_input(ex.space(), in), any_view<Space>(detail::bound(ex.space(), gradient)),
        params, detail::as_output(detail::bound(ex.space(), out)), factor);
  }
}

/// Likewise for each zero point. It is 0 on a symmetric grid, whose zero point is fixed.
template <executor Executor, maybe_masked In, floating_tensor Gradient, class Space,
          floating_tensor Out>
void zero_point_gradient(Executor& ex, const In& in, const Gradient& gradient,
                         const quant_params<Space>& params, Out&& out, double factor = 1) {
  if constexpr (detail::require_same_space<Executor, In, Gradient, quant_params<Space>, Out>()) {
    detail::sum_gradient<detail::zero_point_term_op>(
        ex, detail::as_input(ex.space(), in), any_view<Space>(detail::bound(ex.space(), gradient)),
        params, detail::as_output(detail::bound(ex.space(), out)), factor);
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
