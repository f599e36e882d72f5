#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <utility>

#if __has_include(<cuda/mdspan>)
#include <cuda/mdspan>
#include <cuda/version>
#endif

#include "secateur/adapters/element_types.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Strided, and over plain memory: an accessor that computes its elements has none to view.
template <class Span>
concept strided_mdspan = requires(const Span& span) {
  requires tensor_element<typename Span::element_type>;
  requires std::same_as<typename Span::reference, typename Span::element_type&>;
  requires Span::is_always_strided();
  { span.data_handle() } -> std::convertible_to<typename Span::element_type*>;
  span.mapping();
  Span::rank();
};

template <class Span>
inline constexpr bool has_device_accessor = false;
#if defined(CCCL_VERSION) && CCCL_VERSION >= 3001000
template <class Span>
  requires ::cuda::is_device_accessible_v<typename Span::accessor_type>
inline constexpr bool has_device_accessor<Span> = true;
#endif

template <class Space, class Span, std::size_t... Axis>
auto view_mdspan(Space space, const Span& span, std::index_sequence<Axis...> /*unused*/) {
  const shape extents{span.extent(Axis)...};
  typename Span::element_type* data = span.data_handle();
  if (extents.size() > 0) {
    // A layout need not put the first element at offset 0.
    data += span.mapping()(static_cast<typename Span::index_type>(0 * Axis)...);
  }
  return view_at(space, data, extents, strides{span.stride(Axis)...});
}

}  // namespace detail

/// `std::mdspan`, `cuda::std::mdspan` and anything with their interface, in any strided layout.
/// It is on the host, unless its accessor is CCCL's `device_accessor` or `managed_accessor`.
template <detail::strided_mdspan Span>
struct adapter<Span> {
  static constexpr bool borrowed = true;

  static auto view(const Span& span) {
    using space = std::conditional_t<detail::has_device_accessor<Span>, device, host>;
    return detail::view_mdspan(space{}, span, std::make_index_sequence<Span::rank()>{});
  }
};

/// For an mdspan whose type does not say that it points to a GPU.
template <detail::strided_mdspan Span>
[[nodiscard]] auto view_of(device which, const Span& span) {
  return detail::view_mdspan(which, span, std::make_index_sequence<Span::rank()>{});
}

}  // namespace SECATEUR_NAMESPACE
