#pragma once

#include "secateur/core/any_view.hpp"
#include "secateur/mask/mask.hpp"

namespace SECATEUR_NAMESPACE {
inline namespace SECATEUR_BASELINE {

/// Writes +0 for each pruned element, whatever it held, and copies each kept one bit for bit.
/// `out` has the shape and dtype of `in`, with any strides, and is either `in` or apart from it.
template <executor Executor, readable_mask Mask, floating_view In, floating_view Out>
void apply(Executor& ex, const Mask& bits, const In& in, const Out& out) {
  if constexpr (detail::require_same_space<Executor, Mask, In, Out>()) {
    const any_view<typename In::space_type> input = in;
    const auto output = detail::as_output(out);
    detail::require_same_shape("the mask", bits.shape(), "the tensor", in.shape());
    detail::require_same_shape("the input", in.shape(), "the output", out.shape());
    if (input.dtype() != output.dtype()) {
      detail::fail("the input is ", input.dtype(), " but the output is ", output.dtype());
    }
    detail::require_same_or_apart(input, output);
    detail::backend<Executor>::template apply<typename detail::static_element<In>::type>(
        ex, detail::read_bits(bits), input, output);
  }
}

/// Sets each pruned element to +0, in place.
template <executor Executor, readable_mask Mask, floating_view Tensor>
void apply(Executor& ex, const Mask& bits, const Tensor& tensor) {
  secateur::apply(ex, bits, tensor, tensor);
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
