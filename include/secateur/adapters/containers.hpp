#pragma once

#include <array>
#include <cstddef>
#include <iterator>
#include <span>
#include <type_traits>
#include <vector>

#include "secateur/adapters/element_types.hpp"

// Vectors, arrays and spans are host tensors of rank 1. `view_of(container, shape)` gives them
// another shape.

namespace SECATEUR_NAMESPACE {
namespace detail {

struct container_adapter {
  template <class Container>
  static auto view(Container& values) {
    return view_at(host{}, std::data(values), shape{std::size(values)}, strides{1});
  }
};

}  // namespace detail

/// Not `std::vector<bool>`, whose elements have no address.
template <detail::tensor_element T, class Allocator>
  requires(!std::is_same_v<T, bool>)
struct adapter<std::vector<T, Allocator>> : detail::container_adapter {};

template <detail::tensor_element T, std::size_t Size>
struct adapter<std::array<T, Size>> : detail::container_adapter {};

/// Not a string literal.
template <detail::tensor_element T, std::size_t Size>
  requires(!std::is_same_v<T, char>)
struct adapter<T[Size]> : detail::container_adapter {};

template <detail::tensor_element T, std::size_t Size>
struct adapter<std::span<T, Size>> : detail::container_adapter {
  static constexpr bool borrowed = true;
};

}  // namespace SECATEUR_NAMESPACE
