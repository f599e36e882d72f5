#pragma once

#include <cstdint>
#include <vector>

#include "secateur/core/unit.hpp"
#include "secateur/mask/mask.hpp"

namespace SECATEUR_NAMESPACE {
inline namespace SECATEUR_BASELINE {

/// A mask of rank 1 that keeps each channel in which `bits` keeps any element. Apply it to the
/// bias.
template <executor Executor, readable_mask Mask>
[[nodiscard]] auto channel_mask(Executor& ex, const Mask& bits, channels along = {}) {
  const int axis = detail::resolve_axis(along.axis, bits.shape());
  mask<typename Executor::space_type> result(ex, shape{bits.shape()[axis]},
                                             detail::uninitialized{});
  if constexpr (detail::require_same_space<Executor, Mask>()) {
    if (bits.size() == 0) {
      detail::backend<Executor>::map_words(ex, detail::constant_bits{0}, result.view());
    } else {
      detail::backend<Executor>::find_kept_units(
          ex, detail::read_bits(bits), tiling(bits.shape(), along), result.view().words());
    }
  }
  return result;
}

/// The indices of the channels in which the mask keeps any element, in ascending order.
template <executor Executor, readable_mask Mask>
[[nodiscard]] std::vector<std::int64_t> kept_channels(Executor& ex, const Mask& bits,
                                                      channels along = {}) {
  return detail::backend<Executor>::kept_indices(ex,
                                                 secateur::channel_mask(ex, bits, along).view());
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
