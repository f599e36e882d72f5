#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

#include "secateur/cpu/select/group_lines.hpp"
#include "secateur/cpu/select/group_runs.hpp"

// N:M selection without sorting: a key stays if fewer than N of its group beat it, and of two equal
// keys the later wins. One comparison of a block with a shifted block plays 64 such matches.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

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
    if ((m_ == 4 || m_ == 8) && along_.inner == 1 && along_.extent % m_ == 0) {
      select_in_runs();
    } else if (along_.inner < 256 && m_ * along_.inner <= group_tile::capacity) {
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

  void select_in_runs() {
    const work_split work(ex_, word_count(source_.size), 64);
    parallel_for(ex_, work, [&](int, std::int64_t begin, std::int64_t end) {
      alignas(64) Key buffer[key_room(tile_size)];
      const std::int64_t last = std::min(source_.size, end * 64);
      for (std::int64_t first = begin * 64; first < last;) {
        const key_span<Key> keys =
            source_.read_some(ex_.instructions(), first, last - first, buffer);
        if (keep_in_runs(ex_.instructions(), keys, source_.infinity, n_, m_,
                         result_ + first / 64)) {
          nan_ = true;
        }
        first += keys.count;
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
        const key_span<Key> keys =
            source_.read(ex_.instructions(), slab_start(slab), count, buffer);
        if (dispatch(ex_.instructions(), [&](auto isa) {
              return tile.play<decltype(isa)>(keys, source_.infinity, along_.inner, n_, m_, kept);
            })) {
          nan_ = true;
        }
        out.append({kept, group_tile::capacity}, 0, count);
      }
    });
  }

  /// Each step takes some columns of one slab, where they lie if it can.
  void select_in_cut_slabs() {
    const std::int64_t inner = along_.inner;
    const bool is_stored = source_.stored != nullptr && source_.kept_words == nullptr;
    const std::int64_t copied = 2 * tile_size / m_ & -64;
    const std::int64_t most = is_stored ? most_words / m_ * 64 : copied;
    const std::int64_t cuts = ceil_div(inner, most);
    const work_split work(ex_, along_.outer * groups_ * cuts, m_ * std::min(most, inner));
    parallel_for(ex_, work, [&](int, std::int64_t item, std::int64_t last) {
      alignas(64) Key buffer[key_room(2 * tile_size)];
      std::uint64_t kept[most_words];
      for (; item < last; ++item) {
        const std::int64_t slab = item / cuts;
        const std::int64_t start = slab_start(slab);
        const auto lines = static_cast<int>(lines_in(slab % groups_));
        const std::int64_t end = std::min(inner, (item % cuts + 1) * most);
        for (std::int64_t column = item % cuts * most; column < end;) {
          line_bundle<Key> in{{}, lines, inner};
          if (is_stored && source_.stores(start, (lines - 1) * inner + end)) {
            in.first = source_.in_place(start + column, end - column);
            in.left = inner - column;
          } else {
            in.pitch = std::min(copied, end - column);
            for (std::int64_t line = 0; line < lines; ++line) {
              source_.copy(ex_.instructions(), start + line * inner + column, in.pitch,
                           buffer + line * in.pitch);
            }
            padded_keys(buffer, lines * in.pitch);
            in.first = {bytes_of(buffer), in.pitch};
          }
          const std::int64_t count = in.first.count;
          const bool is_aligned = inner % 64 == 0;
          std::uint64_t* const words = is_aligned ? result_ + (start + column) / 64 : kept;
          if (keep_in_lines(ex_.instructions(), in, source_.infinity, n_, words,
                            is_aligned ? inner / 64 : word_count(count))) {
            nan_ = true;
          }
          for (std::int64_t line = 0; line < lines && !is_aligned; ++line) {
            bit_writer(result_, start + line * inner + column)
                .append({kept, most_words * 64}, line * word_count(count) * 64, count);
          }
          column += count;
        }
      }
    });
  }

  static constexpr std::int64_t most_words = 1024;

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
