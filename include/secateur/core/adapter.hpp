#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE {

/// Specialise this for a tensor type, and every call that takes a view takes that type too.
///
/// A specialisation has a static function `view`, which takes a const tensor, and may take one that
/// is not const too. It copies no element, and returns a `tensor_view`, or an `any_view` if the
/// dtype is a run-time value, or an `any_tensor` if the device is one as well.
///
/// Whatever keeps a view refuses a temporary tensor, whose data may go with it. For a type that
/// owns no data, add `static constexpr bool borrowed = true` to allow them.
template <class Tensor>
struct adapter {};

namespace detail {

template <class T>
using adapter_of = adapter<std::remove_cvref_t<T>>;

template <class T>
concept adapted = requires(T& tensor) { adapter_of<T>::view(tensor); };

/// Whether a view of a forwarded T would outlive the data.
template <class T>
concept dangling =
    adapted<T> && !std::is_lvalue_reference_v<T> && !requires { requires adapter_of<T>::borrowed; };

template <class T>
struct view_type {
  using type = std::remove_cvref_t<T>;
};
template <adapted T>
struct view_type<T> {
  using type = std::remove_cvref_t<decltype(adapter_of<T>::view(std::declval<T&>()))>;
};

/// What the adapter of T returns, or T itself if it has none.
template <class T>
using view_t = typename view_type<T>::type;

template <class T, class View>
concept adapted_to = adapted<T> && std::is_convertible_v<view_t<T>, View>;

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
