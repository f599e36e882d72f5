#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "secateur/cpu/select/cached_row.hpp"
#include "secateur/cpu/simd/transposes.hpp"

// Prunes the k lowest keys of each column of some matrices. A batch of columns is transposed into
// the cache and searched there as rows. The bits of a strip of batches are then transposed back.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

template <class Key>
class column_selector {
 public:
  column_selector(cpu& ex, const key_source<Key>& source, std::int64_t height, std::int64_t columns,
                  std::int64_t layers, std::int64_t k)
      : ex_(ex),
        source_(source),
        height_(height),
        columns_(columns),
        layers_(layers),
        k_(k),
        room_((ceil_div(key_room(height), side) | 1) * side),
        words_((ceil_div(word_count(height), lanes) | 1) * lanes),
        // The workers together never copy more than a quarter of the keys, if a square is less.
        share_(std::min(columns, layers * columns / (4 * std::int64_t{ex.threads()}))),
        strip_(fitting(std::min(share_, 2 * tuning_of(ex).cached_keys / words_), 64)),
        // A batch should fit the second-level cache, but single lines of memory are slow to read.
        batch_(fitting(
            std::min({share_, strip_,
                      std::max(17 * tuning_of(ex).cached_keys / (room_ * width<Key>), 2 * side)}),
            side)) {}

  /// Returns false if a key is NaN.
  bool run(std::uint64_t* result) {
    const std::int64_t strips = ceil_div(columns_, strip_);
    const work_split work(ex_, layers_ * strips, std::min(strip_, columns_) * height_);
    scratch_scope scratch(ex_);
    Key* const all_keys = scratch.take<Key>(work.workers * batch_ * room_);
    auto* const all_bits = scratch.take<std::uint64_t>(work.workers * strip_ * words_);
    const typename row_selector<Key>::shared selectors(scratch, work.workers, height_);
    // Threads cannot share a word, so each line starts a new one at first. A worker that has whole
    // layers needs room for only one.
    const std::int64_t pitch = word_count(columns_);
    const bool is_staged = columns_ % 64 != 0;
    const bool by_worker = is_staged && strips == 1;
    auto* const lines =
        is_staged
            ? scratch.take<std::uint64_t>((by_worker ? work.workers : layers_) * height_ * pitch)
            : result;
    parallel_for(ex_, work, [&](int worker, std::int64_t item, std::int64_t last) {
      std::uint64_t* const bits = all_bits + worker * strip_ * words_;
      row_selector<Key> selector = selectors.for_worker(worker, k_, source_.infinity);
      for (; item < last; ++item) {
        const std::int64_t line = item / strips * height_;
        const std::int64_t column = item % strips * strip_;
        const std::int64_t count = std::min(strip_, columns_ - column);
        for (std::int64_t done = 0; done < count; done += batch_) {
          select(line * columns_ + column + done, std::min(batch_, count - done),
                 all_keys + worker * batch_ * room_, selector, bits + done * words_);
        }
        std::uint64_t* const own = lines + (by_worker ? worker * height_ : line) * pitch;
        write_lines(bits, word_count(count), own + column / 64, pitch);
        if (by_worker) {
          close_gaps(own, line, height_, result);
        }
      }
    });
    if (is_staged && !by_worker) {
      parallel_for(ex_, {ex_, layers_ * height_, 8 * pitch},
                   [&](int, std::int64_t line, std::int64_t last) {
                     close_gaps(lines + line * pitch, line, last - line, result);
                   });
    }
    return !nan_;
  }

 private:
  static constexpr std::int64_t side = square_side<Key>;
  static constexpr std::int64_t widest = 512;
  static constexpr int lanes = 8;

  /// A power of two from `least` on, up to `wanted` if it can be.
  static std::int64_t fitting(std::int64_t wanted, std::int64_t least) {
    std::int64_t size = least;
    while (2 * size <= wanted && size < widest) {
      size *= 2;
    }
    return size;
  }

  void select(std::int64_t first, std::int64_t count, Key* keys, row_selector<Key>& selector,
              std::uint64_t* bits) {
    for (std::int64_t line = 0; line < height_; line += side) {
      transpose_lines(first + line * columns_, std::min(side, height_ - line), count, keys + line);
    }
    for (std::int64_t column = 0; column < count; ++column) {
      key_span<Key> own = padded_keys(keys + column * room_, height_);
      own.significant = source_.kept_words == nullptr ? source_.significant : own.significant;
      const cached_keys<Key> row{ex_.instructions(), own, bytes_of(keys + (column + 1) * room_)};
      if (selector.select(row, bits + column * words_)) {
        nan_ = true;
      }
    }
  }

  /// Writes whole squares, with anything in the place of keys that were not asked for.
  void transpose_lines(std::int64_t first, std::int64_t lines, std::int64_t count, Key* out) const {
    const std::int64_t step = columns_ * width<Key>;
    const std::int64_t padded = round_up(count, side);
    alignas(64) Key buffer[side * widest];
    const bool in_place =
        source_.kept_words == nullptr && source_.stores(first, (side - 1) * columns_ + count);
    for (std::int64_t line = 0; line < lines && !in_place; ++line) {
      source_.copy(ex_.instructions(), first + line * columns_, count, buffer + line * padded);
    }
    const std::byte* const in = in_place ? source_.stored + first * width<Key> : bytes_of(buffer);
    const std::int64_t pitch = in_place ? step : padded * width<Key>;
    const std::byte* const next = source_.stored != nullptr ? source_.stored : in;
    const std::int64_t ahead = source_.stored != nullptr ? first * width<Key> + side * step : 0;
    dispatch(ex_.instructions(), [=, room = room_, lead = ahead != 0 ? step : 0](auto isa) {
      for (std::int64_t column = 0, line = 0; column < padded; column += side) {
        // Each square asks for its share of the lines that follow.
        for (; line * padded < side * (column + side); ++line) {
          for (std::int64_t byte = 0; byte < count * width<Key>; byte += 64) {
            prefetch<64, 2>(next, ahead + line * lead + byte);
          }
          prefetch<64, 2>(next, ahead + line * lead + count * width<Key> - 1);
        }
        transpose_square<Key>(isa, in + column * width<Key>, pitch, bytes_of(out + column * room),
                              room * width<Key>);
      }
    });
  }

  /// From the bits of `count` times 64 columns, writes `count` words of each line.
  void write_lines(std::uint64_t* bits, std::int64_t count, std::uint64_t* out,
                   std::int64_t pitch) const {
    dispatch(ex_.instructions(), [=, height = height_, words = words_](auto isa) {
      for (std::int64_t first = 0; first < height; first += 64 * lanes) {
        std::uint64_t* const squares = bits + first / 64;
        for (std::int64_t i = 0; i < count; ++i) {
          transpose_bits(isa, squares + i * 64 * words, words);
        }
        // Row r of the squares holds the lines r, r + 64 and so on.
        for (std::int64_t row = 0; row < std::min<std::int64_t>(64, height - first); ++row) {
          std::uint64_t* const to = out + (first + row) * pitch;
          const std::int64_t lines =
              std::min<std::int64_t>(lanes, (height - first - row + 63) / 64);
          for (std::int64_t line = 0; line < lines; ++line) {
            prefetch<64>(to + line * 64 * pitch, pitch * 16);
            prefetch<64>(to + line * 64 * pitch + count - 1, pitch * 16);
          }
          if (count == lanes && lines == lanes) {
            transpose_square<std::uint64_t>(isa, bytes_of(squares + row * words), 64 * words * 8,
                                            bytes_of(to), 64 * pitch * 8);
            continue;
          }
          for (std::int64_t i = 0; i < count; ++i) {
            for (std::int64_t line = 0; line < lines; ++line) {
              to[line * 64 * pitch + i] = squares[(i * 64 + row) * words + line];
            }
          }
        }
      }
    });
  }

  /// Moves `count` staged lines to the result, from line `first` on.
  void close_gaps(const std::uint64_t* lines, std::int64_t first, std::int64_t count,
                  std::uint64_t* result) const {
    const std::int64_t pitch = round_up(columns_, 64);
    bit_writer out(result, first * columns_);
    for (std::int64_t line = 0; line < count; ++line) {
      out.append({lines, count * pitch}, line * pitch, columns_);
    }
  }

  cpu& ex_;
  const key_source<Key>& source_;
  std::int64_t height_;
  std::int64_t columns_;
  std::int64_t layers_;
  std::int64_t k_;
  std::int64_t room_;   ///< For a column's keys: an odd number of cache lines, to fill every set.
  std::int64_t words_;  ///< For its bits.
  std::int64_t share_;  ///< This and the next two are numbers of columns.
  std::int64_t strip_;
  std::int64_t batch_;
  std::atomic<bool> nan_ = false;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
