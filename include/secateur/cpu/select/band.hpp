#pragma once

#include <bit>
#include <cstdint>

#include "secateur/cpu/select/key_passes.hpp"

// One sweep decides every key outside a bracket and sets aside the few inside it: the band. The cut
// is then found in the band alone, and the band's bits are patched.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Where a sweep lists the band, if anywhere. `places` needs room for two entries more.
template <class Key>
struct band_list {
  Key* keys = nullptr;
  std::uint16_t* places = nullptr;
};

struct sweep_counts {
  std::int64_t above = 0;
  std::int64_t inside = 0;
  bool nan = false;
};

template <class Isa, bool Collect, class Key>
SECATEUR_INLINE sweep_counts sweep_blocks(key_span<Key> keys, Key low, Key high, Key infinity,
                                          std::uint64_t* words, std::int64_t base,
                                          band_list<Key> band, std::int64_t ahead) {
  std::int64_t above_count = 0;
  std::int64_t inside_count = 0;
  block_of<Isa, Key> peak;
  for (std::int64_t i = 0; i < keys.count; i += 64) {
    prefetch<64 * sizeof(Key)>(keys.data + i * width<Key>, ahead);
    const auto block = keys.template block<Isa>(i);
    block.raise(peak);
    std::uint64_t above = block.above(high);
    std::uint64_t inside = block.above(low) ^ above;
    if (keys.count - i < 64) [[unlikely]] {
      above &= low_bits(keys.count - i);
      inside &= low_bits(keys.count - i);
    }
    *words++ = above;
    above_count += std::popcount(above);
    const int found = std::popcount(inside);
    if constexpr (Collect) {
      // Few blocks hold more than two, and listing two blindly avoids a branch that is a toss-up.
      // The top bit keeps the compiler from testing for zero after all.
      std::uint16_t* out = band.places + inside_count;
      do {
        SECATEUR_UNROLL
        for (int blind = 0; blind < 2; ++blind, inside &= inside - 1) {
          *out++ = static_cast<std::uint16_t>(base + i +
                                              std::countr_zero(inside | std::uint64_t{1} << 63U));
        }
      } while (inside != 0);
    }
    inside_count += found;
  }
  for (std::int64_t i = 0; Collect && i < inside_count; ++i) {
    band.keys[i] = keys[band.places[i] - base];
  }
  return {above_count, inside_count, peak.above(infinity) != 0};
}

/// Writes whether each key is above `high`, and lists those in (low, high] in order, with places
/// that count from `base` and must fit 16 bits. Prefetches `ahead` bytes on.
template <class Key>
sweep_counts sweep_keys(instruction_set set, key_span<Key> keys, Key low, Key high, Key infinity,
                        std::uint64_t* words, std::int64_t base, band_list<Key> band,
                        std::int64_t ahead = stream_distance) {
  return dispatch(set, [&](auto isa) {
    return band.keys != nullptr ? sweep_blocks<decltype(isa), true>(keys, low, high, infinity,
                                                                    words, base, band, ahead)
                                : sweep_blocks<decltype(isa), false>(keys, low, high, infinity,
                                                                     words, base, band, ahead);
  });
}

/// Sets the bits of the listed keys that the cut keeps.
template <class Key>
void patch_band(band_list<Key> band, std::int64_t count, cut<Key> at, std::uint64_t* words) {
  const auto keep = [&](std::int64_t i, bool kept) {
    const unsigned place = band.places[i];
    reinterpret_cast<std::uint8_t*>(words)[place >> 3U] |=
        static_cast<std::uint8_t>(static_cast<unsigned>(kept) << (place & 7U));
  };
  std::int64_t i = 0;
  for (; i < count && at.ties > 0 && at.ties < count - i; ++i) {
    at.ties -= band.keys[i] == at.key ? 1 : 0;
    keep(i, band.keys[i] > at.key);
  }
  for (const auto limit = static_cast<Key>(at.ties > 0 ? at.key : at.key - 1); i < count; ++i) {
    keep(i, band.keys[i] > limit);
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
