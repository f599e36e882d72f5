#pragma once

#include <cstdint>

#include "secateur/quant/codec.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

struct quantizer_access;

}  // namespace detail

/// The element functions of one unit, for the caller's own kernel on host or device. They give the
/// bits that the library's calls give. `quant_params_view` and `range_fit` make them. Trivially
/// copyable.
class quantizer {
 public:
  /// The nearest value on the grid. It saturates, also to the finite range of T; NaN stays NaN.
  template <floating T>
  SECATEUR_INLINE SECATEUR_HD T operator()(T value) const {
    return static_cast<T>(apply<detail::fake_quantize_op, T>(detail::real_of<T>{value}));
  }

  /// `gradient` if the value, once rounded, needs no clamping; otherwise +0.
  template <floating T>
  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD T backward(T value, T gradient) const {
    using real = detail::real_of<T>;
    return static_cast<T>(apply<detail::straight_through_op, T>(real{value}, real{gradient}));
  }

  /// The bits that `convert` stores for the value, or -1 for a NaN on a grid that has none.
  template <floating T>
  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD std::int32_t encode(T value) const {
    const std::int32_t code = apply<detail::encode_op, T>(detail::real_of<T>{value});
    return code < detail::no_code ? code : -1;
  }

  /// The value of a code, which must be below 2^bits.
  template <floating T = float>
  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD T decode(std::int32_t code) const {
    return static_cast<T>(apply<detail::decode_op, T>(code));
  }

  /// What a level is multiplied by. For NVFP4 it includes the tensor's scale.
  [[nodiscard]] SECATEUR_HD float scale() const { return scale_.step; }
  [[nodiscard]] SECATEUR_HD int zero_point() const { return static_cast<int>(scale_.zero_point); }

 private:
  friend struct detail::quantizer_access;

  SECATEUR_HD quantizer(const any_grid& grid, detail::unit_scale scale)
      : format_(detail::grid_access::codes(grid)), scale_(scale) {}

  template <class Op, class T, class... Inputs>
  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD
  std::conditional_t<std::is_same_v<Op, detail::encode_op>, std::int32_t, detail::real_of<T>>
  apply(Inputs... inputs) const {
    const detail::element_op<Op> op{format_, detail::largest_finite(dtype_of<T>)};
    return op.template apply<detail::real_of<T>>(scale_, inputs...);
  }

  detail::code_format format_;
  detail::unit_scale scale_;
};

namespace detail {

struct quantizer_access {
  SECATEUR_HD static quantizer make(const any_grid& grid, unit_scale scale) {
    return {grid, scale};
  }
  SECATEUR_HD static const code_format& format(const quantizer& of) { return of.format_; }
  SECATEUR_HD static unit_scale scale(const quantizer& of) { return of.scale_; }
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
