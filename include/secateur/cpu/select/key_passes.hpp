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

/// What a pass prefetches: from `next` on, `step` bytes further with each block.
struct lookahead {
  std::uintptr_t next;
  std::int64_t step;

  template <class Key>
  static lookahead along(key_span<Key> keys) {
    return {reinterpret_cast<std::uintptr_t>(keys.data) + stream_distance, 64 * width<Key>};
  }

  /// For steps of at most `Bytes`.
  template <std::size_t Bytes>
  SECATEUR_INLINE void advance() {
    prefetch<Bytes>(nullptr, static_cast<std::int64_t>(next));
    next += static_cast<std::uintptr_t>(step);
  }
};

template <class Isa, class Key>
SECATEUR_INLINE std::int64_t count_blocks(key_span<Key> keys, Key limit, lookahead ahead) {
  std::int64_t above = 0;
  std::int64_t i = 0;
  for (; i + 64 <= keys.count; i += 64) {
    ahead.advance<16 * sizeof(Key)>();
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
  /// Memory would sit idle during passes over cached keys. So each of the first counts fetches a
  /// quarter of the keys that the caller will need next, which are as many, and the last pass the
  /// rest.
  const std::byte* next = nullptr;
  mutable std::int64_t quarters = 0;

  [[nodiscard]] lookahead fetching(std::int64_t more) const {
    const auto start = reinterpret_cast<std::uintptr_t>(next != nullptr ? next : keys.data);
    const std::int64_t done = std::exchange(quarters, std::min<std::int64_t>(quarters + more, 4));
    return {start + static_cast<std::uintptr_t>(done * keys.count * width<Key> / 4),
            next != nullptr ? (quarters - done) * 16 * width<Key> : 0};
  }

  [[nodiscard]] std::int64_t count_up_to(Key limit) const {
    const lookahead ahead = fetching(quarters < 3 ? 1 : 0);
    return dispatch(set, [&](auto isa) { return count_blocks<decltype(isa)>(keys, limit, ahead); });
  }

  [[nodiscard]] key_range<Key> range_in(Key low, Key high) const {
    return dispatch(set, [&](auto /*isa*/) { return range_of_blocks(keys, low, high); });
  }

  /// Where a few evenly spaced keys put the k-th lowest. It spares a long search most of its
  /// passes.
  [[nodiscard]] search_hint<Key> hint_for(std::int64_t k) const {
    constexpr std::int64_t most = 1024;
    const std::int64_t count = std::min(keys.count / 32, most) & -64;
    search_hint<Key> hint;
    if (count >= 128) {
      alignas(64) Key few[key_room(most)];
      const std::int64_t step = (keys.count / count - 1) | 1;
      for (std::int64_t i = 0; i < count; ++i) {
        few[i] = keys[i * step];
      }
      const std::int64_t rank = std::max<std::int64_t>(k * count / keys.count, 1);
      const bracket<Key> near = narrow(bracket<Key>::everything(count), rank, count / 16,
                                       cached_keys{set, padded_keys(few, count)}, hint);
      hint.key = near.guess_for(rank);
      hint.spacing *= static_cast<double>(count) / static_cast<double>(keys.count);
    }
    return hint;
  }
};

/// The bits that a cut gives the first `count` keys of a block. It uses up the cut's ties.
template <class Block, class Key>
SECATEUR_INLINE std::uint64_t kept_by(const Block& block, std::int64_t count, cut<Key>& at) {
  const auto lower = static_cast<Key>(at.key - 1);
  std::uint64_t kept = block.above(at.ties == 0 ? lower : at.key);
  if (at.ties != 0 && at.ties != cut<Key>::all_ties) {
    std::uint64_t tied = block.above(lower) & ~kept & low_bits(count);
    if (std::popcount(tied) <= at.ties) {
      at.ties -= std::popcount(tied);
    } else {
      for (; at.ties > 0; --at.ties) {
        tied &= tied - 1;
      }
      kept |= tied;
    }
  }
  return kept;
}

template <class Isa, class Key>
SECATEUR_INLINE bool cut_blocks(key_span<Key> keys, lookahead ahead, Key infinity, cut<Key>& at,
                                std::uint64_t* words) {
  block_of<Isa, Key> peak;
  std::int64_t i = 0;
  cut<Key> left = at;
  for (; i < keys.count && left.ties != 0 && left.ties != cut<Key>::all_ties; i += 64) {
    ahead.advance<64 * sizeof(Key)>();
    const auto block = keys.template block<Isa>(i);
    block.raise(peak);
    *words++ = kept_by(block, keys.count - i, left);
  }
  at = left;
  for (const auto limit = static_cast<Key>(left.key - (left.ties == 0 ? 1 : 0)); i < keys.count;
       i += 64) {
    ahead.advance<64 * sizeof(Key)>();
    const auto block = keys.template block<Isa>(i);
    block.raise(peak);
    *words++ = block.above(limit);
  }
  if (keys.count % 64 != 0) {
    words[-1] &= low_bits(keys.count % 64);
  }
  return peak.above(infinity) != 0;
}

/// Writes the bits that a cut gives these keys, and uses up its ties. Returns whether it met a
/// NaN, in the keys or in their slack.
template <class Key>
bool write_cut(const cached_keys<Key>& row, Key infinity, cut<Key>& at, std::uint64_t* words) {
  const lookahead ahead = row.fetching(4);
  return dispatch(row.set, [&](auto isa) {
    return cut_blocks<decltype(isa)>(row.keys, ahead, infinity, at, words);
  });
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
