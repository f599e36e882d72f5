#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "secateur/packed/repack.hpp"

namespace SECATEUR_NAMESPACE {

/// ggml's blocks of 32 weights: a float16 scale, then 16 or 32 bytes of codes.
enum class ggml_format : std::uint8_t { q4_0, q8_0 };

inline std::string to_string(ggml_format format) {
  return format == ggml_format::q4_0 ? "Q4_0" : "Q8_0";
}

namespace detail {

inline constexpr int ggml_block_size = 32;

SECATEUR_HD constexpr int ggml_code_bits(ggml_format format) {
  return format == ggml_format::q4_0 ? 4 : 8;
}

struct write_ggml_block {
  offset_codes codes;
  const float* scales;
  std::uint8_t* out;

  SECATEUR_HD void operator()(std::int64_t index) const {
    constexpr int half_block = ggml_block_size / 2;
    std::uint8_t* const block = out + index * (2 + ggml_block_size / 8 * codes.bits);
    const std::int64_t first = index * ggml_block_size;
    store(block, half(scales[index]));
    for (int i = 0; i < half_block; ++i) {
      const std::uint32_t early = codes[first + i];
      const std::uint32_t late = codes[first + half_block + i];
      if (codes.bits == 4) {
        block[2 + i] = static_cast<std::uint8_t>(early | late << 4U);
      } else {
        block[2 + i] = static_cast<std::uint8_t>(early ^ 0x80U);
        block[2 + half_block + i] = static_cast<std::uint8_t>(late ^ 0x80U);
      }
    }
  }
};

inline void require_ggml_scheme(ggml_format format, const any_grid& grid, const tiling& units) {
  const int last = units.shape().rank() - 1;
  const bool whole_groups = last >= 0 && units.shape()[last] % ggml_block_size == 0 &&
                            units.block()[last] == ggml_block_size &&
                            units.block().size() == ggml_block_size;
  if (!grid.is_integer() || grid.bits() != ggml_code_bits(format) || !grid.is_symmetric() ||
      scale_dtype_of(grid) != dtype::float16 || !whole_groups) {
    fail("ggml's ", format, " needs symmetric int", ggml_code_bits(format),
         " with float16 scales, in whole groups of 32 along the last axis, not ",
         scheme_text(grid, units));
  }
}

}  // namespace detail

/// The bytes that the blocks of `size` weights take. It is an error unless that is whole blocks.
template <detail::integer Size>
[[nodiscard]] std::size_t ggml_block_bytes(ggml_format format, Size size) {
  const std::int64_t count = shape{size}.size();
  if (count % detail::ggml_block_size != 0) {
    detail::fail("ggml's ", format, " holds weights in blocks of 32, so it cannot hold ", count);
  }
  return static_cast<std::size_t>(count / detail::ggml_block_size * 2 +
                                  count / 8 * detail::ggml_code_bits(format));
}

inline namespace SECATEUR_BASELINE {

/// Repacks codes into a contiguous view of `ggml_block_bytes` bytes, which ggml dequantizes to the
/// floats that `dequantize` gives. The grid must be symmetric, with the format's bits and float16
/// scales, in whole groups of 32 along the last axis; any other scheme is an error that names it.
template <executor Executor, class Space, tensor_like Blocks>
void to_ggml(Executor& ex, const quantized_tensor<Space>& in, ggml_format format, Blocks&& out) {
  if constexpr (detail::require_same_space<Executor, quantized_tensor<Space>, Blocks>()) {
    const quant_params<Space>& params = in.params();
    detail::require_ggml_scheme(format, params.grid(), params.view(in.shape()).units());
    const auto blocks = detail::bound_codes<std::byte>(ex.space(), out);
    static_assert(sizeof(*blocks.data()) == 1, "secateur: blocks are a view of bytes");
    const std::size_t bytes = ggml_block_bytes(format, in.shape().size());
    if (std::cmp_not_equal(blocks.size(), bytes) || !blocks.is_contiguous()) {
      detail::fail("the ", format, " blocks of shape ", in.shape(), " take ", bytes,
                   " contiguous bytes, not a view of shape ", blocks.shape(), " and strides ",
                   blocks.strides());
    }
    detail::backend<Executor>::require_reachable(ex, in.codes(), blocks);
    detail::backend<Executor>::for_each(
        ex, in.shape().size() / detail::ggml_block_size, detail::ggml_block_size,
        detail::write_ggml_block{detail::offset_codes(in), params.scales().data(),
                                 reinterpret_cast<std::uint8_t*>(blocks.data())});
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
