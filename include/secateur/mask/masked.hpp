#pragma once

#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "secateur/core/any_view.hpp"
#include "secateur/mask/mask.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Values, and the bits of their mask or null.
template <class Space>
struct masked_input {
  any_view<Space> values;
  const std::uint8_t* kept = nullptr;
};

}  // namespace detail

/// A tensor seen through a mask, with no copy. Quantization reads its pruned elements as +0,
/// whatever is stored, and observers ignore them. Both must outlive this view.
template <memory_space Space = host>
class masked {
 public:
  using space_type = Space;

  template <floating_view Values, readable_mask Mask>
  masked(const Values& values, const Mask& bits) : values_(values), bits_(checked(bits)) {
    detail::require_same_shape("the mask", bits.shape(), "the tensor", values.shape());
  }

  [[nodiscard]] const any_view<Space>& values() const { return values_; }
  [[nodiscard]] const mask_view<Space>& bits() const { return bits_; }
  [[nodiscard]] const secateur::shape& shape() const { return values_.shape(); }

 private:
  template <class Mask>
  static mask_view<Space> checked(const Mask& bits) {
    if constexpr (detail::require_same_space<masked, Mask>()) {
      return detail::read_bits(bits);
    } else {
      std::abort();
    }
  }

  any_view<Space> values_;
  mask_view<Space> bits_;
};

template <floating_view Values, readable_mask Mask>
masked(const Values&, const Mask&) -> masked<typename Values::space_type>;

/// A `floating_view`, or one that is `masked`.
template <class T>
concept maybe_masked = floating_view<T> || std::is_same_v<T, masked<typename T::space_type>>;

namespace detail {

template <maybe_masked Input>
masked_input<typename Input::space_type> as_input(const Input& input) {
  if constexpr (floating_view<Input>) {
    return {input};
  } else {
    return {input.values(), input.bits().data()};
  }
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
