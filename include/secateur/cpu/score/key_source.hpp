#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "secateur/core/order_key.hpp"
#include "secateur/cpu/access/elements.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Keys in memory: the `significant` bits of each Key at `data`. Kernels read whole blocks of 64,
/// and a few keys more, so `key_slack` keys past the end must be readable.
template <class Key>
struct key_span {
  const std::byte* data;
  std::int64_t count;
  Key significant = -1;

  SECATEUR_INLINE Key operator[](std::int64_t index) const {
    return static_cast<Key>(load<Key>(data + index * width<Key>) & significant);
  }
  template <class Isa>
  [[nodiscard]] SECATEUR_INLINE block_of<Isa, Key> block(std::int64_t first) const {
    return block_of<Isa, Key>(data + first * width<Key>, significant);
  }
};

inline constexpr std::int64_t key_slack = 72;

/// The size of a buffer for `count` keys, in keys. A whole number of cache lines.
constexpr std::int64_t key_room(std::int64_t count) { return round_up(count + key_slack, 32); }

/// Zeroes the slack after `count` keys in a buffer of `key_room(count)`.
template <class Key>
key_span<Key> padded_keys(Key* keys, std::int64_t count) {
  std::fill_n(keys + count, key_slack, Key{0});
  return {bytes_of(keys), count};
}

/// The keys of one tensor's units, computed on demand, with the field's type erased. Selection is
/// therefore built once for each width of key, however many criteria there are.
template <class Key>
struct key_source {
  std::int64_t size = 0;
  /// Set when the keys lie in memory already, but for bits that `significant` clears.
  const std::byte* stored = nullptr;
  /// Otherwise this computes up to a tile of keys from `field`.
  void (*compute)(instruction_set set, const key_source& self, std::int64_t first,
                  std::int64_t count, Key* out) = nullptr;
  const void* field = nullptr;
  bit_reader kept_elements = {};
  const std::uint64_t* kept_words = nullptr;  ///< Of the units, if any is pruned.
  Key significant = -1;
  Key infinity = 0;  ///< Any key above this is a NaN.

  [[nodiscard]] bit_reader kept_units() const { return {kept_words, size}; }

  /// Whether these keys and their slack lie in memory, pruned or not.
  [[nodiscard]] bool stores(std::int64_t first, std::int64_t count) const {
    return stored != nullptr && first + count + key_slack <= size;
  }
  /// How many of them do, in whole blocks unless it is all.
  [[nodiscard]] std::int64_t stored_of(std::int64_t first, std::int64_t count) const {
    return stored == nullptr ? 0
                             : std::clamp<std::int64_t>((size - first - key_slack) & -64, 0, count);
  }
  [[nodiscard]] key_span<Key> in_place(std::int64_t first, std::int64_t count) const {
    return {stored + first * width<Key>, count, significant};
  }

  /// Writes exactly the keys [first, first + count).
  void copy(instruction_set set, std::int64_t first, std::int64_t count, Key* out) const {
    if (stored != nullptr) {
      blend(set, stored + first * width<Key>, significant, kept_units(), first, count,
            pruned_key<Key>, bytes_of(out));
      return;
    }
    for (std::int64_t i = 0; i < count; i += tile_size) {
      const std::int64_t tile = std::min(tile_size, count - i);
      compute(set, *this, first + i, tile, out + i);
      if (kept_words != nullptr) {
        blend<Key>(set, bytes_of(out + i), -1, kept_units(), first + i, tile, pruned_key<Key>,
                   bytes_of(out + i));
      }
    }
  }

  /// The same keys, in place if possible, else in a buffer of `key_room(count)`.
  key_span<Key> read(instruction_set set, std::int64_t first, std::int64_t count,
                     Key* buffer) const {
    if (kept_words == nullptr && stores(first, count)) {
      return in_place(first, count);
    }
    copy(set, first, count, buffer);
    return padded_keys(buffer, count);
  }

  /// The first of them: as many whole blocks as can be read in place, or else up to a tile.
  key_span<Key> read_some(instruction_set set, std::int64_t first, std::int64_t count,
                          Key* buffer) const {
    const std::int64_t there = kept_words == nullptr ? stored_of(first, count) : 0;
    return read(set, first, there > 0 ? there : std::min(count, tile_size), buffer);
  }
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
