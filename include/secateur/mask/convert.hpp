#pragma once

#include <cstdint>
#include <type_traits>

#include "secateur/core/any_view.hpp"
#include "secateur/core/order_key.hpp"
#include "secateur/mask/mask.hpp"

namespace SECATEUR_NAMESPACE {

/// A `floating_view`, or a `tensor_view` of bool or of any integer type.
template <class View>
concept flag_view =
    floating_view<View> || std::is_integral_v<typename detail::static_element<View>::type>;

namespace detail {

/// Calls `visit(T{})` for the element type of a view.
template <class View, class Visitor>
void visit_element(const View& view, Visitor&& visit) {
  using element = typename static_element<View>::type;
  if constexpr (std::is_void_v<element>) {
    visit_dtype(view.dtype(), visit);
  } else {
    visit(element{});
  }
}

}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// Keeps each element at which `flags` is not zero. -0 is zero; NaN is not.
template <executor Executor, flag_view Flags, writable_mask Out>
void to_mask(Executor& ex, const Flags& flags, Out&& out) {
  if constexpr (detail::require_same_space<Executor, Flags, std::remove_cvref_t<Out>>()) {
    detail::require_same_shape("the mask", out.shape(), "the tensor", flags.shape());
    detail::visit_element(flags, [&]<class T>(T /*unused*/) {
      detail::backend<Executor>::require_reachable(ex, flags);
      using bits = detail::bits_of<T>;
      constexpr bits significant = floating<T> ? detail::highest_key<bits> : bits{-1};
      detail::backend<Executor>::pack_flags(ex, flags.data(), flags, significant,
                                            detail::write_bits(out));
    });
  }
}
template <executor Executor, flag_view Flags>
[[nodiscard]] auto to_mask(Executor& ex, const Flags& flags) {
  mask<typename Executor::space_type> result(ex, flags.shape(), detail::uninitialized{});
  secateur::to_mask(ex, flags, result);
  return result;
}

/// Writes 1 for each kept element and 0 for each pruned one.
template <executor Executor, readable_mask Mask, flag_view Out>
void to_tensor(Executor& ex, const Mask& bits, const Out& out) {
  if constexpr (detail::require_same_space<Executor, Mask, Out>()) {
    detail::require_same_shape("the mask", bits.shape(), "the tensor", out.shape());
    detail::backend<Executor>::require_reachable(ex, out);
    void* data = nullptr;
    if constexpr (floating_view<Out>) {
      data = detail::as_output(out).writable_data();
    } else {
      detail::require_distinct_elements(out);
      data = out.data();
    }
    detail::visit_element(out, [&]<class T>(T /*unused*/) {
      const auto one = detail::bit_cast<detail::bits_of<T>>(static_cast<T>(1));
      detail::backend<Executor>::unpack_flags(ex, detail::read_bits(bits), one, data, out);
    });
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
