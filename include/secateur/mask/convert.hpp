#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "secateur/core/order_key.hpp"
#include "secateur/core/tensor_like.hpp"
#include "secateur/mask/mask.hpp"

namespace SECATEUR_NAMESPACE {

/// A `tensor_like` of floating, bool or integer elements, or of a type that each call checks.
template <class T>
concept flag_tensor = floating_tensor<T> ||
                      std::is_integral_v<typename detail::static_element<detail::view_t<T>>::type>;

namespace detail {

/// An `any_tensor` of floating, bool or integer elements, in a known space.
template <class Space>
class any_flags : public layout {
 public:
  using space_type = Space;

  any_flags(Space space, const any_tensor& tensor)
      : layout(tensor), data_(tensor.data()), type_(tensor.type()), space_(space) {
    require_same_place("the data", tensor.location(), "the executor", space);
    if (type_ > storage_type::boolean) {
      fail("the data is ", type_, ", not bool, an integer, float16, bfloat16, float32 or float64");
    }
    if (std::is_same_v<Space, device> &&
        reinterpret_cast<std::uintptr_t>(data_) % size_of(type_) != 0) {
      fail("a device view of ", type_, " must be aligned to ", size_of(type_), " bytes");
    }
  }

  [[nodiscard]] const std::byte* data() const { return data_; }
  [[nodiscard]] storage_type type() const { return type_; }
  [[nodiscard]] Space space() const { return space_; }

  SECATEUR_HD double operator[](std::int64_t index) const {
    switch (type_) {
      case storage_type::float16:
        return at<half>(index);
      case storage_type::bfloat16:
        return at<bfloat16>(index);
      case storage_type::float32:
        return at<float>(index);
      case storage_type::float64:
        return at<double>(index);
      case storage_type::int8:
        return at<std::int8_t>(index);
      case storage_type::int16:
        return at<std::int16_t>(index);
      case storage_type::int32:
        return at<std::int32_t>(index);
      case storage_type::int64:
        return at<std::int64_t>(index);
      case storage_type::uint16:
        return at<std::uint16_t>(index);
      case storage_type::uint32:
        return at<std::uint32_t>(index);
      case storage_type::uint64:
        return at<std::uint64_t>(index);
      default:
        return at<std::uint8_t>(index);
    }
  }

 private:
  template <class T>
  [[nodiscard]] SECATEUR_HD double at(std::int64_t index) const {
    return static_cast<double>(load<T>(data_ + offset(index) * std::int64_t{sizeof(T)}));
  }

  const std::byte* data_;
  storage_type type_;
  Space space_;
};

/// As `bound`, but a tensor of a run-time type may hold bool or integers.
template <class Space, class T>
auto bound_flags(Space space, T& argument) {
  if constexpr (placed_at_run_time<T>) {
    return any_flags<Space>(space, secateur::view_of(argument));
  } else {
    return detail::bound(space, argument);
  }
}

/// Calls `visit(T{})` for the element type of a view, or for an integer type that is as wide.
template <class View, class Visitor>
void visit_element(const View& view, Visitor&& visit) {
  using element = typename static_element<View>::type;
  if constexpr (std::is_void_v<element>) {
    visit_dtype(view.dtype(), visit);
  } else {
    visit(element{});
  }
}
template <class Space, class Visitor>
void visit_element(const any_flags<Space>& view, Visitor&& visit) {
  if (view.type() <= storage_type::float64) {
    return visit_dtype(static_cast<dtype>(view.type()), visit);
  }
  switch (size_of(view.type())) {
    case 1:
      return visit(std::int8_t{});
    case 2:
      return visit(std::int16_t{});
    case 4:
      return visit(std::int32_t{});
    default:
      return visit(std::int64_t{});
  }
}

}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// Keeps each element at which `flags` is not zero. -0 is zero; NaN is not.
template <executor Executor, flag_tensor Flags, writable_mask Out>
void to_mask(Executor& ex, const Flags& tensor, Out&& out) {
  if constexpr (detail::require_same_space<Executor, Flags, std::remove_cvref_t<Out>>()) {
    const auto flags = detail::bound_flags(ex.space(), tensor);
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
template <executor Executor, flag_tensor Flags>
[[nodiscard]] auto to_mask(Executor& ex, const Flags& flags) {
  mask<typename Executor::space_type> result(ex, secateur::view_of(flags).shape(),
                                             detail::uninitialized{});
  secateur::to_mask(ex, flags, result);
  return result;
}

/// Writes 1 for each kept element and 0 for each pruned one.
template <executor Executor, readable_mask Mask, flag_tensor Out>
void to_tensor(Executor& ex, const Mask& bits, Out&& tensor) {
  if constexpr (detail::require_same_space<Executor, Mask, Out>()) {
    const auto out = detail::bound_flags(ex.space(), tensor);
    detail::require_same_shape("the mask", bits.shape(), "the tensor", out.shape());
    detail::backend<Executor>::require_reachable(ex, out);
    void* data = nullptr;
    if constexpr (detail::placed_at_run_time<Out>) {
      detail::require_distinct_elements(out);
      data = secateur::view_of(tensor).writable_data();
    } else if constexpr (floating_tensor<Out>) {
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
