#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

#include "secateur/cpu/score/key_source.hpp"

// N:M selection without sorting: a key stays if fewer than N of its group beat it, and of two equal
// keys the later wins. One comparison of a block with a shifted block plays 64 such matches.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Keeps half of every M consecutive keys, with all matches in registers. M divides 64.
template <class Isa, int M, class Key>
SECATEUR_INLINE bool keep_upper_halves(key_span<Key> keys, Key infinity, std::uint64_t* words) {
  constexpr std::uint64_t first_of_each = ~std::uint64_t{0} / low_bits(M);
  block_of<Isa, Key> peak;
  for (std::int64_t i = 0; i < keys.count; i += 64) {
    prefetch<64 * sizeof(Key)>(keys.data + i * width<Key>);
    const auto block = keys.template block<Isa>(i);
    block.raise(peak);
    std::uint64_t above[M];
    SECATEUR_UNROLL
    for (int gap = 1; gap < M; ++gap) {
      above[gap] = block.above(keys.template block<Isa>(i + gap));
    }
    std::uint64_t more_wins_than[M / 2] = {};
    SECATEUR_UNROLL
    for (int gap = 1; gap < M; ++gap) {
      // Each key meets the one `gap` places on, counted round its group.
      const std::uint64_t direct = first_of_each * low_bits(M - gap);
      const std::uint64_t wins = (above[gap] & direct) | (~above[M - gap] << (M - gap) & ~direct);
      SECATEUR_UNROLL
      for (int count = M / 2 - 1; count > 0; --count) {
        more_wins_than[count] |= more_wins_than[count - 1] & wins;
      }
      more_wins_than[0] |= wins;
    }
    words[i >> 6] = more_wins_than[M / 2 - 1];
  }
  if (keys.count % 64 != 0) {
    words[keys.count / 64] &= low_bits(keys.count % 64);
  }
  return peak.above(infinity) != 0;
}

/// Slabs of up to M lines of `stride` keys, end to end. A group is one column of a slab.
class group_tile {
 public:
  static constexpr std::int64_t capacity = 4096;

  /// Declares that there are no slabs.
  void clear() { std::fill_n(linked_, 2 * words + 1, 0); }

  void add_slab(std::int64_t first, std::int64_t lines, std::int64_t stride) {
    for (std::int64_t i = first, end = first + (lines - 1) * stride; i < end; i = (i | 63) + 1) {
      linked_[i >> 6] |= low_bits(end - i) << (i & 63);
    }
  }

  /// Writes the bits of the keys that stay. Returns whether it met a NaN.
  template <class Isa, class Key>
  SECATEUR_INLINE bool play(key_span<Key> keys, Key infinity, std::int64_t stride, int n, int m,
                            std::uint64_t* kept) const {
    // Defeats are counted in bit planes that start at 2^planes - n, so the n-th carries out.
    const int planes = n > 1 ? static_cast<int>(std::bit_width(static_cast<unsigned>(n - 1))) : 0;
    std::uint64_t defeats[words][6];
    std::uint64_t paired[words];
    std::uint64_t wins[2 * words + 1] = {};
    block_of<Isa, Key> peak;
    const std::int64_t used = word_count(keys.count);
    for (std::int64_t w = 0; w < used; ++w) {
      prefetch<64 * sizeof(Key)>(keys.data + w * 64 * width<Key>, keys.count * width<Key>);
      keys.template block<Isa>(w * 64).raise(peak);
      kept[w] = n > 0 ? ~std::uint64_t{0} : 0;
      paired[w] = ~std::uint64_t{0};
      for (int plane = 0; plane < planes; ++plane) {
        defeats[w][plane] = (-n >> plane & 1) != 0 ? ~std::uint64_t{0} : 0;
      }
    }
    for (std::int64_t gap = stride; gap < m * stride && gap < keys.count; gap += stride) {
      for (std::int64_t w = 0; w < used; ++w) {
        paired[w] &= bits_at(linked_, w * 64 + gap - stride);
        std::uint64_t above = 0;
        if (w * 64 + gap < keys.count) {
          above = keys.template block<Isa>(w * 64).above(keys.template block<Isa>(w * 64 + gap));
        }
        wins[words + w] = above & paired[w];
        std::uint64_t to_later = ~above & paired[w];
        std::uint64_t to_earlier = bits_at(wins, capacity + w * 64 - gap);
        for (int plane = 0; plane < planes; ++plane) {
          const std::uint64_t before = defeats[w][plane];
          defeats[w][plane] = before ^ to_later ^ to_earlier;
          to_earlier &= before ^ to_later;
          to_later &= before;
        }
        kept[w] &= ~(to_later | to_earlier);
      }
    }
    return peak.above(infinity) != 0;
  }

 private:
  static constexpr std::int64_t words = capacity / 64;

  SECATEUR_INLINE static std::uint64_t bits_at(const std::uint64_t* bits, std::int64_t index) {
    return bits[index >> 6] >> (index & 63) | bits[(index >> 6) + 1] << 1U << (63 - (index & 63));
  }

  /// Set for each key that has a later one in its group.
  std::uint64_t linked_[2 * words + 1] = {};
};

template <class Key>
class group_selector {
 public:
  group_selector(cpu& ex, const key_source<Key>& source, const axis_split& along, int n, int m,
                 std::uint64_t* result)
      : ex_(ex),
        source_(source),
        along_(along),
        n_(n),
        m_(m),
        groups_(ceil_div(along.extent, m)),
        result_(result) {}

  /// Returns false if a key is NaN.
  bool run() {
    clear_padding(result_, source_.size);
    if ((m_ == 4 || m_ == 8) && 2 * n_ == m_ && along_.inner == 1 && along_.extent % m_ == 0) {
      select_upper_halves();
    } else if (m_ * along_.inner <= group_tile::capacity) {
      select_in_whole_slabs();
    } else {
      select_in_cut_slabs();
    }
    return !nan_;
  }

 private:
  [[nodiscard]] std::int64_t slab_start(std::int64_t slab) const {
    return (slab / groups_ * along_.extent + slab % groups_ * m_) * along_.inner;
  }
  [[nodiscard]] std::int64_t lines_in(std::int64_t group) const {
    return std::min<std::int64_t>(m_, along_.extent - group * m_);
  }

  void play(const group_tile& tile, key_span<Key> keys, std::int64_t stride, std::uint64_t* kept) {
    if (dispatch(ex_.instructions(), [&](auto isa) {
          return tile.play<decltype(isa)>(keys, source_.infinity, stride, n_, m_, kept);
        })) {
      nan_ = true;
    }
  }

  void select_upper_halves() {
    parallel_tiles(ex_, source_.size, [&](std::int64_t first, std::int64_t count) {
      alignas(64) Key buffer[key_room(tile_size)];
      const key_span<Key> keys = source_.read(ex_.instructions(), first, count, buffer);
      std::uint64_t* const words = result_ + first / 64;
      prefetch<tile_size / 8>(words, tile_size / 2);
      if (dispatch(ex_.instructions(), [&](auto isa) {
            return m_ == 4 ? keep_upper_halves<decltype(isa), 4>(keys, source_.infinity, words)
                           : keep_upper_halves<decltype(isa), 8>(keys, source_.infinity, words);
          })) {
        nan_ = true;
      }
    });
  }

  /// Several slabs fit a tile, and are one run of keys.
  void select_in_whole_slabs() {
    const std::int64_t batch = group_tile::capacity / (m_ * along_.inner);
    const work_split work(ex_, along_.outer * groups_, m_ * along_.inner);
    parallel_for(ex_, work, [&](int, std::int64_t begin, std::int64_t end) {
      alignas(64) Key buffer[key_room(group_tile::capacity)];
      std::uint64_t kept[group_tile::capacity / 64];
      group_tile tile;
      bit_writer out(result_, slab_start(begin));
      for (std::int64_t slab = begin; slab < end; slab += batch) {
        const std::int64_t slabs = std::min(batch, end - slab);
        if (slab == begin || along_.extent % m_ != 0) {  // else the pattern repeats
          tile.clear();
          for (std::int64_t i = 0, group = slab % groups_, first = 0; i < slabs; ++i) {
            tile.add_slab(first, lines_in(group), along_.inner);
            first += lines_in(group) * along_.inner;
            group = group + 1 == groups_ ? 0 : group + 1;
          }
        }
        const std::int64_t count = slab_start(slab + slabs) - slab_start(slab);
        play(tile, source_.read(ex_.instructions(), slab_start(slab), count, buffer), along_.inner,
             kept);
        out.append({kept, group_tile::capacity}, 0, count);
      }
    });
  }

  /// One slab is too wide for a tile, so each tile takes some of its columns.
  void select_in_cut_slabs() {
    const std::int64_t most_columns = group_tile::capacity / m_ / 64 * 64;
    const std::int64_t cuts = ceil_div(along_.inner, most_columns);
    const work_split work(ex_, along_.outer * groups_ * cuts, m_ * most_columns);
    parallel_for(ex_, work, [&](int, std::int64_t item, std::int64_t last) {
      alignas(64) Key buffer[key_room(group_tile::capacity)];
      std::uint64_t kept[group_tile::capacity / 64];
      group_tile tile;
      for (; item < last; ++item) {
        const std::int64_t column = item % cuts * most_columns;
        const std::int64_t columns = std::min(most_columns, along_.inner - column);
        const std::int64_t lines = lines_in(item / cuts % groups_);
        const std::int64_t first = slab_start(item / cuts) + column;
        for (std::int64_t line = 0; line < lines; ++line) {
          source_.copy(ex_.instructions(), first + line * along_.inner, columns,
                       buffer + line * columns);
        }
        tile.clear();
        tile.add_slab(0, lines, columns);
        play(tile, padded_keys(buffer, lines * columns), columns, kept);
        for (std::int64_t line = 0; line < lines; ++line) {
          bit_writer(result_, first + line * along_.inner)
              .append({kept, group_tile::capacity}, line * columns, columns);
        }
      }
    });
  }

  cpu& ex_;
  const key_source<Key>& source_;
  axis_split along_;
  int n_;
  int m_;
  std::int64_t groups_;
  std::uint64_t* result_;
  std::atomic<bool> nan_ = false;
};

/// Returns false if a key is NaN.
template <class Key>
[[nodiscard]] bool select_group_keys(cpu& ex, const key_source<Key>* source,
                                     const axis_split& along, int n, int m, std::uint64_t* result) {
  return source->size == 0 || group_selector(ex, *source, along, n, m, result).run();
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
