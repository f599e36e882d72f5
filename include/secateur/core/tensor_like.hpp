#pragma once

#include <concepts>
#include <type_traits>

#include "secateur/core/any_tensor.hpp"

// The edge at which a tensor of any kind becomes a view. Only views go further in, so a foreign
// type adds no kernel to a program.

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class T>
concept placed_at_run_time = std::derived_from<view_t<T>, any_tensor>;

/// What a criterion can hold.
template <class View>
concept operand = !adapted<View> && (floating_view<View> || placed_at_run_time<View>);

}  // namespace detail

/// A view, an `any_tensor` or a type with an `adapter`, or a reference to one.
template <class T>
concept tensor_like = std::derived_from<detail::view_t<T>, detail::layout>;

/// A `tensor_like` whose elements are `floating`, or of a type that each call checks.
template <class T>
concept floating_tensor = detail::operand<detail::view_t<T>>;

/// The view that the tensor's adapter makes. A view or an `any_tensor` is returned as it is.
template <tensor_like Tensor>
[[nodiscard]] detail::view_t<Tensor> view_of(Tensor&& tensor) {
  if constexpr (detail::adapted<Tensor>) {
    return detail::adapter_of<Tensor>::view(tensor);
  } else {
    return tensor;
  }
}

/// The same elements in another shape. An error unless they are contiguous and as many.
template <tensor_like Tensor>
[[nodiscard]] detail::view_t<Tensor> view_of(Tensor&& tensor, const shape& extents) {
  auto view = secateur::view_of(tensor);
  if (view.size() != extents.size()) {
    detail::fail("a tensor of ", view.size(), " elements cannot take the shape ", extents);
  }
  if (!view.is_contiguous()) {
    detail::fail("shape ", view.shape(), " with strides ", view.strides(),
                 " is not contiguous, so it cannot take the shape ", extents);
  }
  static_cast<detail::layout&>(view) = detail::layout(extents, strides::row_major(extents));
  return view;
}

template <tensor_like Tensor>
  requires detail::dangling<Tensor>
void view_of(Tensor&&) = delete;  // the view would outlive this temporary; give it a name
template <tensor_like Tensor>
  requires detail::dangling<Tensor>
void view_of(Tensor&&, const shape&) = delete;  // the view would outlive this temporary

namespace detail {

template <class T>
location location_of(const T& value) {
  if constexpr (adapted<T>) {
    return detail::location_of(secateur::view_of(value));
  } else if constexpr (placed_at_run_time<T>) {
    return value.location();
  } else {
    return value.space();
  }
}

inline void require_same_place(const char* first_name, location first, const char* second_name,
                               location second) {
  if (!first.may_be(second)) {
    fail(first_name, " is on ", first, " but ", second_name, " is on ", second);
  }
}

/// An argument as a call in `space` takes it. What has its space in its type is not checked here.
template <class Space, class T>
auto bound(Space space, T& argument) {
  if constexpr (placed_at_run_time<T> && memory_space<Space>) {
    return secateur::view_of(argument).view(space);
  } else if constexpr (adapted<T>) {
    return secateur::view_of(argument);
  } else {
    return argument;
  }
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
