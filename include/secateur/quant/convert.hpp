#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "secateur/mask/masked.hpp"
#include "secateur/quant/params.hpp"
#include "secateur/quant/vector_codec.hpp"

// Codes are packed in row-major order with no gaps: code i takes the bits from i * bits on, lowest
// bit first, and padding bits are 0. Signed integers are two's complement; floats are sign,
// exponent and mantissa. At 4, 8 and 16 bits this is the layout of ONNX.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The bytes that `count` fields of `bits` bits take, with no gaps.
constexpr std::size_t field_bytes(std::int64_t count, int bits) {
  return static_cast<std::size_t>(count / 8 * bits + (count % 8 * bits + 7) / 8);
}

}  // namespace detail

/// The bytes that the codes of `size` elements take.
template <detail::integer Size>
[[nodiscard]] std::size_t code_bytes(const any_grid& grid, Size size) {
  return detail::field_bytes(shape{size}.size(), grid.bits());
}

namespace detail {

struct missing_code {
  any_grid grid;
  std::int64_t index = 0;

  [[nodiscard]] SECATEUR_HD missing_code report(std::int64_t at) const { return {grid, at}; }
  [[noreturn]] void raise() const {
    fail("the value at index ", index, " is NaN, for which ", grid, " has no code");
  }
};

template <class Byte, class Space>
void require_codes(const tensor_view<Byte, Space>& codes, const any_grid& grid,
                   const shape& extents) {
  static_assert(sizeof(Byte) == 1, "secateur: codes are a view of bytes");
  if (std::cmp_not_equal(codes.size(), code_bytes(grid, extents.size()))) {
    fail("the ", grid, " codes of shape ", extents, " take ", code_bytes(grid, extents.size()),
         " bytes, not ", codes.size());
  }
  if (!codes.is_contiguous()) {
    fail("codes must be contiguous, but have strides ", codes.strides());
  }
}

/// As `bound`, for codes. A tensor of a run-time type is seen as `Byte`s.
template <class Byte, class Space, class Codes>
auto bound_codes(Space space, Codes& codes) {
  const auto view = secateur::view_of(codes);
  if constexpr (placed_at_run_time<Codes>) {
    require_same_place("the data", view.location(), "the executor", space);
    if (size_of(view.type()) != 1 || view.type() == storage_type::boolean) {
      fail("codes are bytes, such as uint8, but the tensor is ", view.type());
    }
    if constexpr (std::is_const_v<Byte>) {
      return tensor_view<Byte, Space>(space, view.data(), view.shape(), view.strides());
    } else {
      return tensor_view<Byte, Space>(space, view.writable_data(), view.shape(), view.strides());
    }
  } else {
    return view;
  }
}

}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// Writes the packed codes into a contiguous view of `code_bytes` bytes. A NaN is an error that
/// gives its index, except in FP8, which has a code for it; `codes` is then unspecified.
template <executor Executor, maybe_masked In, class Space, tensor_like Codes>
void convert(Executor& ex, const In& in, const quant_params<Space>& params, Codes&& out) {
  if constexpr (detail::require_same_space<Executor, In, quant_params<Space>, Codes>()) {
    const auto input = detail::as_input(ex.space(), in);
    const auto codes = detail::bound_codes<std::byte>(ex.space(), out);
    detail::require_codes(codes, params.grid(), input.values.shape());
    detail::backend<Executor>::require_reachable(ex, codes);
    detail::backend<Executor>::encode(
        ex, detail::op_for<detail::encode_op>(params.grid(), dtype::float32),
        detail::scales_over(params, input.values.shape()), input,
        reinterpret_cast<std::byte*>(codes.data()), detail::missing_code{params.grid()});
  }
}

/// Writes the value of each packed code. With the dtype that was converted, the result is that of
/// `fake_quantize`, bit for bit.
template <executor Executor, tensor_like Codes, class Space, floating_tensor Out>
void dequantize(Executor& ex, const Codes& in, const quant_params<Space>& params, Out&& out) {
  if constexpr (detail::require_same_space<Executor, Codes, quant_params<Space>, Out>()) {
    const auto codes = detail::bound_codes<const std::byte>(ex.space(), in);
    const auto output = detail::as_output(detail::bound(ex.space(), out));
    detail::require_codes(codes, params.grid(), output.shape());
    detail::backend<Executor>::require_reachable(ex, codes);
    detail::backend<Executor>::decode(
        ex, detail::op_for<detail::decode_op>(params.grid(), output.dtype()),
        detail::scales_over(params, output.shape()),
        reinterpret_cast<const std::byte*>(codes.data()), output);
  }
}

}  // namespace SECATEUR_BASELINE

/// Packed codes with the parameters that made them. A value: copies are deep.
template <memory_space Space = host>
class quantized_tensor {
 public:
  using space_type = Space;

  /// Converts a tensor, as `convert` does.
  template <executor Executor, maybe_masked In>
  SECATEUR_INLINE quantized_tensor(Executor& ex, const In& in, quant_params<Space> params)
      : quantized_tensor(ex, detail::bound(ex.space(), in).shape(), std::move(params)) {
    secateur::convert(ex, in, params_, tensor_view{space(), data(), {codes_.size()}});
  }

  /// Copies codes that were stored.
  template <executor Executor, tensor_like Codes>
  SECATEUR_INLINE quantized_tensor(Executor& ex, const Codes& stored,
                                   const secateur::shape& extents, quant_params<Space> params)
      : quantized_tensor(ex, extents, std::move(params)) {
    if constexpr (detail::require_same_space<quantized_tensor, Codes>()) {
      const auto codes = detail::bound_codes<const std::byte>(ex.space(), stored);
      detail::require_codes(codes, params_.grid(), extents);
      detail::backend<Executor>::require_reachable(ex, codes, params_.tensor_scale());
      detail::backend<Executor>::copy_bytes(ex, codes.data(), codes_.size(), data());
    }
  }

  quantized_tensor(const quantized_tensor&) = default;
  quantized_tensor(quantized_tensor&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  quantized_tensor& operator=(quantized_tensor other) noexcept {
    std::swap(shape_, other.shape_);
    std::swap(params_, other.params_);
    std::swap(codes_, other.codes_);
    return *this;
  }
  ~quantized_tensor() = default;

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE quantized_tensor<typename Executor::space_type> to(
      Executor& ex) const {
    return {shape_, params_.to(ex), detail::copy_to(ex, codes_)};
  }

  [[nodiscard]] const secateur::shape& shape() const { return shape_; }
  [[nodiscard]] const quant_params<Space>& params() const { return params_; }
  [[nodiscard]] Space space() const { return codes_.space(); }
  /// Valid until the tensor is assigned to or destroyed.
  [[nodiscard]] tensor_view<const std::uint8_t, Space> codes() const {
    return {space(), static_cast<const std::uint8_t*>(codes_.data()), {codes_.size()}};
  }

 private:
  template <memory_space>
  friend class quantized_tensor;

  quantized_tensor(const secateur::shape& extents, quant_params<Space> params,
                   detail::buffer<Space> codes)
      : shape_(extents), params_(std::move(params)), codes_(std::move(codes)) {}

  template <executor Executor>
  SECATEUR_INLINE quantized_tensor(Executor& ex, const secateur::shape& extents,
                                   quant_params<Space>&& params)
      : shape_(params.view(extents).units().shape()),
        params_(std::move(params)),
        codes_(detail::make_buffer<Space>(ex, code_bytes(params_.grid(), extents.size()))) {}

  std::uint8_t* data() { return static_cast<std::uint8_t*>(codes_.data()); }

  secateur::shape shape_;
  quant_params<Space> params_;
  detail::buffer<Space> codes_;
};

inline namespace SECATEUR_BASELINE {

/// The packed codes and a copy of the parameters. Nothing else changes, so training can go on.
template <executor Executor, maybe_masked In, class Space>
[[nodiscard]] quantized_tensor<Space> convert(Executor& ex, const In& in,
                                              const quant_params<Space>& params) {
  return {ex, in, params};
}

/// `out` has the shape of the packed tensor, and any dtype.
template <executor Executor, class Space, floating_tensor Out>
void dequantize(Executor& ex, const quantized_tensor<Space>& packed, Out&& out) {
  detail::require_same_shape("the packed tensor", packed.shape(), "the output",
                             secateur::view_of(out).shape());
  secateur::dequantize(ex, packed.codes(), packed.params(), out);
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
