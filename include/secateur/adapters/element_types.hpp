#pragma once

#include <cstddef>
#include <optional>
#include <type_traits>

#include "secateur/core/tensor_like.hpp"

// How the adapters translate other libraries' element types.

// Declared here, so that a container of them is the same thing whether or not CUDA is there.
// NOLINTBEGIN(bugprone-reserved-identifier)
struct __half;
struct __nv_bfloat16;
// NOLINTEND(bugprone-reserved-identifier)

namespace SECATEUR_NAMESPACE::detail {

/// The library's type with the same bits as T.
template <class T>
struct own_element : std::type_identity<T> {};
template <class T>
struct own_element<const T> : std::add_const<typename own_element<T>::type> {};
template <>
struct own_element<__half> : std::type_identity<half> {};
template <>
struct own_element<__nv_bfloat16> : std::type_identity<bfloat16> {};

/// Leaves out containers of other things, such as of tensors or of masks.
template <class T>
concept tensor_element = floating<typename own_element<T>::type> || std::is_integral_v<T> ||
                         std::is_same_v<const T, const std::byte>;

template <class Space, class T>
auto view_at(Space space, T* data, const shape& extents, const strides& steps) {
  using element = typename own_element<T>::type;
  return tensor_view<element, Space>(space, reinterpret_cast<element*>(data), extents, steps);
}

/// Searches a table that has a framework's name for each `storage_type`, in order.
template <class Name, std::size_t Count>
std::optional<storage_type> find_storage_type(const Name (&table)[Count], const Name& name) {
  static_assert(Count == static_cast<std::size_t>(storage_type::complex64) + 1);
  for (std::size_t index = 0; index < Count; ++index) {
    if (table[index] == name) {
      return static_cast<storage_type>(index);
    }
  }
  return std::nullopt;
}

}  // namespace SECATEUR_NAMESPACE::detail
