#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "secateur/packed/values.hpp"

// What the exports share. They move codes and scales, and never look at a weight.

namespace SECATEUR_NAMESPACE::detail {

/// Reads integer codes of up to 8 bits as distances from the lowest code of their type, which is
/// how other formats store them.
struct offset_codes {
  template <class Space>
  explicit offset_codes(const quantized_tensor<Space>& from)
      : data(reinterpret_cast<const std::byte*>(from.codes().data())),
        bits(from.params().grid().bits()),
        sign(from.params().grid().as_int().is_signed ? 1U << (bits - 1) : 0) {}

  SECATEUR_HD std::uint32_t operator[](std::int64_t index) const {
    return static_cast<std::uint32_t>(read_field(data, index, bits)) ^ sign;
  }

  const std::byte* data;
  int bits;
  std::uint32_t sign;
};

/// As "symmetric int4 with float16 scales, one for each [1, 32] of shape [8, 64]".
inline std::string scheme_text(const any_grid& grid, const tiling& units) {
  const char* const kind = !grid.is_integer()    ? ""
                           : grid.is_symmetric() ? "symmetric "
                                                 : "asymmetric ";
  const bool own_scales = has_tensor_scale(grid) || has_power_of_two_scales(grid);
  return concat(kind, grid, " with ", own_scales ? "its own" : to_string(scale_dtype_of(grid)),
                " scales, one for each ", units.block(), " of shape ", units.shape());
}

}  // namespace SECATEUR_NAMESPACE::detail
