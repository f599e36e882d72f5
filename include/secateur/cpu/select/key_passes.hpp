#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "secateur/cpu/score/key_source.hpp"
#include "secateur/cpu/select/cut_search.hpp"

// The passes over keys in memory that every budget is made of.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

template <class Isa, class Key>
SECATEUR_INLINE std::int64_t count_blocks(key_span<Key> keys, Key limit, std::int64_t ahead) {
  std::int64_t above = 0;
  std::int64_t i = 0;
  for (; i + 64 <= keys.count; i += 64) {
    prefetch<64, 2>(keys.data + i * width<Key>, ahead);
    above += std::popcount(keys.template block<Isa>(i).above(limit));
  }
  if (i < keys.count) {
    above += std::popcount(keys.template block<Isa>(i).above(limit) & low_bits(keys.count - i));
  }
  return keys.count - above;
}

template <class Key>
SECATEUR_INLINE key_range<Key> range_of_blocks(key_span<Key> keys, Key low, Key high) {
  // Keys up to `low` wrap round to the top, and those above `high` likewise from the other side.
  using gap = std::make_unsigned_t<Key>;
  const auto first = static_cast<gap>(static_cast<gap>(low) + 1);
  auto up = static_cast<gap>(-1);
  auto down = static_cast<gap>(-1);
  const auto include = [&](std::int64_t index) {
    const auto key = static_cast<gap>(keys[index]);
    const auto from_low = static_cast<gap>(key - first);
    const auto from_high = static_cast<gap>(static_cast<gap>(high) - key);
    up = from_low < up ? from_low : up;
    down = from_high < down ? from_high : down;
  };
  const std::int64_t whole = keys.count & -64;
  for (std::int64_t i = 0; i < whole; ++i) {
    include(i);
  }
  for (std::int64_t i = whole; i < keys.count; ++i) {
    include(i);
  }
  if (up > static_cast<gap>(static_cast<gap>(high) - first)) {
    return {};
  }
  return {static_cast<Key>(first + up), static_cast<Key>(static_cast<gap>(high) - down)};
}

/// Keys in memory, as `narrow` wants them.
template <class Key>
struct cached_keys {
  instruction_set set;
  key_span<Key> keys;
  /// Memory would sit idle during passes over cached keys. So each count fetches another line in
  /// every block's worth of the bytes that lie this far on, which the caller will need next.
  mutable std::int64_t ahead = 0;

  [[nodiscard]] std::int64_t count_up_to(Key limit) const {
    const std::int64_t now = std::exchange(ahead, ahead == 0 ? 0 : ahead + 64);
    return dispatch(set, [&](auto isa) { return count_blocks<decltype(isa)>(keys, limit, now); });
  }

  [[nodiscard]] key_range<Key> range_in(Key low, Key high) const {
    return dispatch(set, [&](auto /*isa*/) { return range_of_blocks(keys, low, high); });
  }

  [[nodiscard]] cut<Key> find_cut(std::int64_t k, search_hint<Key>& hint) const {
    return narrow(bracket<Key>::everything(keys.count), k, 0, *this, hint).cut_for(k);
  }
};

template <class Isa, class Key>
SECATEUR_INLINE bool cut_blocks(key_span<Key> keys, Key infinity, cut<Key>& at, bit_writer& out) {
  const Key key = at.key;
  std::int64_t ties = at.ties;
  block_of<Isa, Key> peak;
  for (std::int64_t i = 0; i < keys.count; i += 64) {
    const std::int64_t count = std::min<std::int64_t>(64, keys.count - i);
    prefetch<64 * sizeof(Key)>(keys.data + i * width<Key>);
    const auto block = keys.template block<Isa>(i);
    block.raise(peak);
    std::uint64_t kept = block.above(ties == 0 ? static_cast<Key>(key - 1) : key);
    if (ties != 0 && ties != cut<Key>::all_ties) {
      std::uint64_t tied = block.above(static_cast<Key>(key - 1)) & ~kept & low_bits(count);
      if (std::popcount(tied) <= ties) {
        ties -= std::popcount(tied);
      } else {
        for (; ties > 0; --ties) {
          tied &= tied - 1;
        }
        kept |= tied;
      }
    }
    out.append(kept, count);
  }
  at.ties = ties;
  return peak.above(infinity) != 0;
}

/// Appends the bits that a cut gives these keys, and uses up its ties. Returns whether it met a
/// NaN, in the keys or in their slack.
template <class Key>
bool write_cut(instruction_set set, key_span<Key> keys, Key infinity, cut<Key>& at,
               bit_writer& out) {
  return dispatch(set,
                  [&](auto isa) { return cut_blocks<decltype(isa)>(keys, infinity, at, out); });
}

/// Fails with the first NaN among the sources, if there is one. Kernels only note that they met
/// one.
template <class Key>
void report_nan(cpu& ex, const key_source<Key>* sources, std::int64_t tensors) {
  for (std::int64_t tensor = 0; tensor < tensors; ++tensor) {
    const key_source<Key>& source = sources[tensor];
    lowest_index lowest;
    parallel_tiles(ex, source.size, [&](std::int64_t first, std::int64_t count) {
      alignas(64) Key buffer[key_room(tile_size)];
      const key_span<Key> keys = source.read(ex.instructions(), first, count, buffer);
      const std::int64_t index = dispatch(ex.instructions(), [&](auto isa) {
        std::int64_t i = 0;
        while (i < count && keys.template block<decltype(isa)>(i).above(source.infinity) == 0) {
          i += 64;
        }
        while (i < count && keys[i] <= source.infinity) {
          ++i;
        }
        return i;
      });
      if (index < count) {
        lowest.offer(first + index);
      }
    });
    if (const auto index = lowest.value()) {
      detail::raise(nan_error(tensor, *index));
    }
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
