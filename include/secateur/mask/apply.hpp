#pragma once

#include "secateur/mask/masked.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

template <class Element = void, class Executor, class Space, class Out>
void copy_kept(Executor& ex, const masked_input<Space>& in, const Out& out) {
  if constexpr (require_same_space<Executor, any_view<Space>, Out>()) {
    backend<Executor>::template apply<Element>(ex, in, output_for(in.values, out));
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// Writes +0 for each pruned element, whatever it held, and copies each kept one bit for bit.
/// `out` has the shape and dtype of `in`, with any strides, and is either `in` or apart from it.
template <executor Executor, readable_mask Mask, floating_tensor In, floating_tensor Out>
void apply(Executor& ex, const Mask& bits, const In& in, Out&& out) {
  if constexpr (detail::require_same_space<Executor, Mask, In, Out>()) {
    detail::copy_kept<typename detail::static_element<detail::view_t<In>>::type>(
        ex, detail::as_input(masked{detail::bound(ex.space(), in), bits}),
        detail::bound(ex.space(), out));
  }
}

/// Sets each pruned element to +0, in place.
template <executor Executor, readable_mask Mask, floating_tensor Tensor>
void apply(Executor& ex, const Mask& bits, Tensor&& tensor) {
  secateur::apply(ex, bits, tensor, tensor);
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
