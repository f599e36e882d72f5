#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "secateur/core/layout.hpp"
#include "secateur/core/number.hpp"
#include "secateur/core/space.hpp"

namespace SECATEUR_NAMESPACE {

/// A tensor in memory that the caller owns. Trivially copyable: pass it to a kernel by value.
/// Without strides it is contiguous and row-major.
template <class T, memory_space Space = host>
class tensor_view : public detail::layout {
 public:
  using element_type = T;
  using value_type = std::remove_const_t<T>;
  using space_type = Space;

  constexpr tensor_view(Space space, T* data, const secateur::shape& extents,
                        const secateur::strides& steps)
      : layout(extents, steps), data_(data), space_(space) {
    require_data(data);
  }
  constexpr tensor_view(Space space, T* data, const secateur::shape& extents)
      : tensor_view(space, data, extents, secateur::strides::row_major(extents)) {}
  constexpr tensor_view(T* data, const secateur::shape& extents, const secateur::strides& steps)
      : tensor_view(Space{}, data, extents, steps) {}
  constexpr tensor_view(T* data, const secateur::shape& extents)
      : tensor_view(Space{}, data, extents) {}

  /// A writable view converts to a read-only one.
  template <std::same_as<value_type> Writable>
    requires std::is_const_v<T>
  SECATEUR_HD constexpr tensor_view(const tensor_view<Writable, Space>& other)
      : layout(other), data_(other.data()), space_(other.space()) {}

  /// From a type with an `adapter`.
  template <detail::adapted_to<tensor_view> Tensor>
  tensor_view(Tensor&& tensor) : tensor_view(detail::adapter_of<Tensor>::view(tensor)) {}
  template <detail::adapted_to<tensor_view> Tensor>
    requires detail::dangling<Tensor>
  tensor_view(Tensor&&) = delete;  // the view would outlive this temporary; give it a name

  [[nodiscard]] SECATEUR_HD constexpr T* data() const { return data_; }
  [[nodiscard]] SECATEUR_HD constexpr Space space() const { return space_; }

  /// The element with this row-major index, whatever the strides. Unchecked.
  SECATEUR_HD constexpr T& operator[](std::int64_t index) const { return data_[offset(index)]; }

  /// The element at one index for each axis. Unchecked.
  template <detail::integer... Indices>
  SECATEUR_HD constexpr T& operator()(Indices... indices) const {
    std::int64_t position = 0;
    [[maybe_unused]] int axis = 0;
    ((position += static_cast<std::int64_t>(indices) * stride(axis++)), ...);
    return data_[position];
  }

 private:
  T* data_;
  Space space_;
};

template <class T>
tensor_view(T*, const shape&) -> tensor_view<T, host>;
template <class T>
tensor_view(T*, const shape&, const strides&) -> tensor_view<T, host>;

}  // namespace SECATEUR_NAMESPACE
