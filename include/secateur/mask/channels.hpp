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
      const detail::unit_bits<mask_view<typename Executor::space_type>> pair{
          tiling(bits.shape(), along), detail::read_bits(bits), result.view().words()};
      detail::backend<Executor>::find_kept_units(ex, 1, [&](std::int64_t) { return pair; });
    }
  }
  return result;
}

/// The indices of the channels in which the mask keeps any element, in ascending order.
template <executor Executor, readable_mask Mask>
[[nodiscard]] std::vector<std::int64_t> kept_channels(Executor& ex, const Mask& bits,
                                                      channels along = {}) {
  const auto found = secateur::channel_mask(ex, bits, along);
  std::vector<std::uint8_t> bytes(mask_bytes(found.size()));
  detail::backend<Executor>::read_bytes(ex, found.view().data(), bytes.size(), bytes.data());
  const mask_view on_host{bytes.data(), bytes.size(), found.shape()};
  std::vector<std::int64_t> indices;
  for (std::int64_t index = 0; index < on_host.size(); ++index) {
    if (on_host[index]) {
      indices.push_back(index);
    }
  }
  return indices;
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
