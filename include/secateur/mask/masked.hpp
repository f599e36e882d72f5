#pragma once

#include <cstdint>
#include <cstdlib>
#include <type_traits>

#include "secateur/core/tensor_like.hpp"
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

  template <floating_tensor Values, readable_mask Mask>
  masked(Values&& values, const Mask& bits)
      : values_(beside(secateur::view_of(values), bits)), bits_(checked(bits)) {
    detail::require_same_shape("the mask", bits.shape(), "the tensor", values_.shape());
  }
  template <floating_tensor Values, readable_mask Mask>
    requires detail::dangling<Values>
  masked(Values&&, const Mask&) = delete;  // the view would outlive this temporary; give it a name

  [[nodiscard]] const any_view<Space>& values() const { return values_; }
  [[nodiscard]] const mask_view<Space>& bits() const { return bits_; }
  [[nodiscard]] const secateur::shape& shape() const { return values_.shape(); }

 private:
  template <class Values, class Mask>
  static any_view<Space> beside(const Values& view, [[maybe_unused]] const Mask& bits) {
    if constexpr (detail::placed_at_run_time<Values>) {
      detail::require_same_place("the tensor", view.location(), "the mask", bits.space());
    }
    return detail::bound(Space{}, view);
  }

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

template <floating_tensor Values, readable_mask Mask>
masked(Values&&, const Mask&) -> masked<typename detail::leading_space<Values, Mask>::type>;

/// A `floating_tensor`, or one that is `masked`.
template <class T>
concept maybe_masked =
    floating_tensor<T> || std::is_same_v<std::remove_cvref_t<T>, masked<detail::space_of<T>>>;

namespace detail {

template <maybe_masked Input>
masked_input<typename Input::space_type> as_input(const Input& input) {
  if constexpr (floating_view<Input>) {
    return {input};
  } else {
    return {input.values(), input.bits().data()};
  }
}

/// As above, for any argument of a call in `space`.
template <class Space, maybe_masked Input>
auto as_input(Space space, const Input& input) {
  return detail::as_input(detail::bound(space, input));
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
