// Masks by magnitude, as one would write them for speed without secateur. They rank the bits of
// the weights as integers. Those that select prune every tie at the cut, which saves them work.

#include <hwy/cache_control.h>
#include <hwy/contrib/sort/vqsort.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <mutex>
#include <vector>

#include "peer_threads.hpp"

namespace bench {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// Puts the key of rank `rank` in its place in each of `lines` runs of `length` keys.
using select_function = void (*)(void* keys, int width, std::int64_t lines, std::int64_t length,
                                 std::int64_t rank);

/// Rows are a multiple of 64 long, and columns of 4.
struct mask_job {
  const void* weights;
  std::int64_t width;  ///< Bytes in a weight.
  std::int64_t rows;
  std::int64_t columns;
  std::uint8_t* mask;
};

template <class Key>
struct magnitudes {
  static constexpr hn::CappedTag<Key, 64 / sizeof(Key)> tag{};
  static constexpr Key significant = std::numeric_limits<Key>::max();
  const std::int64_t lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  const Key* data;
  std::uint8_t* mask;

  explicit magnitudes(const mask_job& job)
      : data(static_cast<const Key*>(job.weights)), mask(job.mask) {}

  [[nodiscard]] auto load(std::int64_t at, std::int64_t bytes_ahead = 4096) const {
    hwy::Prefetch(reinterpret_cast<const char*>(data + at) + bytes_ahead);
    return hn::And(hn::LoadU(tag, data + at), hn::Set(tag, significant));
  }

  /// Writes a word of the mask for each 64 weights, from `keeps(index)` for each vector of them.
  template <class Keeps>
  void write(std::int64_t first, std::int64_t last, const Keeps& keeps) const {
    const magnitudes local = *this;
    for (std::int64_t at = first; at < last; at += 64) {
      std::uint64_t word = 0;
      HWY_UNROLL(16)
      for (std::int64_t i = 0; i < 64; i += static_cast<std::int64_t>(hn::MaxLanes(tag))) {
        word |= hn::BitsFromMask(tag, keeps(local, at + i)) << i;
      }
      reinterpret_cast<std::uint64_t*>(local.mask)[at / 64] = word;
    }
  }

  void keep_above(std::int64_t first, std::int64_t last, Key cut) const {
    write(first, last, [cuts = hn::Set(tag, cut)](const magnitudes& w, std::int64_t at) {
      return hn::Gt(w.load(at), cuts);
    });
  }

  void copy(std::int64_t first, std::int64_t last, Key* to) const {
    for (std::int64_t at = first; at < last; at += lanes) {
      hn::StoreU(load(at), tag, to + (at - first));
    }
  }
};

template <class Body>
void with_key(std::int64_t width, const Body& body) {
  width == 2 ? body(std::int16_t{}) : body(std::int32_t{});
}

/// Each thread's own, and warm from the second call on.
template <class Key>
Key* scratch(std::int64_t count) {
  thread_local std::vector<Key> keys;
  keys.resize(std::max(keys.size(), static_cast<std::size_t>(count)));
  return keys.data();
}

template <class Select>
void select_lines(void* keys, int width, std::int64_t lines, std::int64_t length, Select select) {
  with_key(width, [&]<class Key>(Key) {
    for (std::int64_t line = 0; line < lines; ++line) {
      select(static_cast<Key*>(keys) + line * length);
    }
  });
}

/// Counts 16 bits of the keys at a time, among those that start with the bits found so far.
template <class Key>
Key count_to_rank(const magnitudes<Key>& w, std::int64_t size, std::int64_t rank) {
  constexpr std::int64_t pieces = 16;
  std::uint32_t found = 0;
  for (int shift = 8 * sizeof(Key) - 16; shift >= 0; shift -= 16) {
    std::vector<std::int64_t> totals(1 << 16);
    std::mutex adding;
    on_threads(pieces, [&](std::int64_t first, std::int64_t last) {
      std::vector<std::uint32_t> counts(totals.size());
      const Key* const data = w.data;
      const std::int64_t end = size / pieces * last;
      if (shift == 8 * sizeof(Key) - 16) {
        for (std::int64_t at = size / pieces * first; at < end; at += 16) {
          hwy::Prefetch(data + at + 1024);
          HWY_UNROLL(16)
          for (int i = 0; i < 16; ++i) {
            ++counts[data[at + i] >> (8 * sizeof(Key) - 16) & 0x7fff];
          }
        }
      } else if constexpr (sizeof(Key) == 4) {
        const auto prefix = hn::Set(w.tag, static_cast<Key>(found));
        Key* const matches = scratch<Key>(size + w.lanes);
        std::size_t count = 0;
        for (std::int64_t at = size / pieces * first; at < end; at += w.lanes) {
          const auto keys = w.load(at);
          count += hn::CompressStore(keys, hn::Eq(hn::ShiftRight<16>(keys), prefix), w.tag,
                                     matches + count);
        }
        std::for_each(matches, matches + count, [&](Key key) { ++counts[key & 0xffff]; });
      }
      const std::lock_guard lock(adding);
      std::transform(totals.begin(), totals.end(), counts.begin(), totals.begin(), std::plus{});
    });
    std::uint32_t digit = 0;
    while (rank >= totals[digit]) {
      rank -= totals[digit++];
    }
    found = found << 16U | digit;
  }
  return static_cast<Key>(found);
}

template <class Mask>
Mask two_of_three(Mask a, Mask b, Mask c) {
  return hn::Or(hn::And(a, b), hn::And(c, hn::Or(a, b)));
}

}  // namespace

extern "C" {

void (*lent_threads)(std::int64_t, const void*, part_function) = nullptr;

void select_by_nth_element(void* keys, int width, std::int64_t lines, std::int64_t length,
                           std::int64_t rank) {
  select_lines(keys, width, lines, length,
               [=](auto* line) { std::nth_element(line, line + rank, line + length); });
}

void select_by_highway(void* keys, int width, std::int64_t lines, std::int64_t length,
                       std::int64_t rank) {
  select_lines(keys, width, lines, length,
               [=](auto* line) { hwy::VQSelect(line, length, rank, hwy::SortAscending{}); });
}

/// Without `select` it is a radix selection on all threads. With it, they share the copying of the
/// keys and the writing of the mask, and one selects.
void mask_tensor(const mask_job* job, std::int64_t rank, select_function select) {
  with_key(job->width, [&]<class Key>(Key) {
    const magnitudes<Key> w(*job);
    const std::int64_t length = job->columns;
    const std::int64_t size = job->rows * length;
    Key cut = 0;
    if (select == nullptr) {
      cut = count_to_rank(w, size, rank);
    } else {
      Key* const keys = scratch<Key>(size);
      on_threads(job->rows, [&](std::int64_t first, std::int64_t last) {
        w.copy(first * length, last * length, keys + first * length);
      });
      select(keys, sizeof(Key), 1, size, rank);
      cut = keys[rank];
    }
    on_threads(job->rows, [&](std::int64_t first, std::int64_t last) {
      w.keep_above(first * length, last * length, cut);
    });
  });
}

/// A few rows at a time, so that they stay in the cache from the copy to the mask.
void mask_rows(const mask_job* job, std::int64_t rank, select_function select) {
  with_key(job->width, [&]<class Key>(Key) {
    constexpr std::int64_t together = 32 / sizeof(Key);
    const magnitudes<Key> w(*job);
    const std::int64_t length = job->columns;
    on_threads(job->rows / together, [&](std::int64_t first, std::int64_t last) {
      Key* const keys = scratch<Key>(together * length);
      for (std::int64_t row = first * together; row < last * together; row += together) {
        w.copy(row * length, (row + together) * length, keys);
        select(keys, sizeof(Key), together, length, rank);
        for (std::int64_t i = 0; i < together; ++i) {
          w.keep_above((row + i) * length, (row + i + 1) * length, keys[i * length + rank]);
        }
      }
    });
  });
}

/// Turns strips of columns into rows to find their cuts, and then writes the mask row by row.
void mask_columns(const mask_job* job, std::int64_t rank, select_function select) {
  with_key(job->width, [&]<class Key>(Key) {
    constexpr std::int64_t strip = 64 / sizeof(Key);
    const magnitudes<Key> w(*job);
    const std::int64_t rows = job->rows;
    const std::int64_t columns = job->columns;
    std::vector<Key> cuts(columns);
    on_threads(columns / strip, [&](std::int64_t first, std::int64_t last) {
      Key* const keys = scratch<Key>(2 * strip * rows);
      Key* const packed = keys + strip * rows;
      for (std::int64_t column = first * strip; column < last * strip; column += strip) {
        for (std::int64_t row = 0; row < rows; ++row) {
          for (std::int64_t i = 0; i < strip; i += w.lanes) {
            const auto line = w.load(row * columns + column + i, 32 * columns * sizeof(Key));
            hn::StoreU(line, w.tag, packed + row * strip + i);
          }
        }
        // Each pass takes even and odd keys apart; log2(strip) of them transpose the strip.
        Key* from = packed;
        Key* to = keys;
        for (std::int64_t apart = 1; apart < strip; apart *= 2, std::swap(from, to)) {
          for (std::int64_t at = 0; at < strip * rows / 2; at += w.lanes) {
            const auto low = hn::LoadU(w.tag, from + 2 * at);
            const auto high = hn::LoadU(w.tag, from + 2 * at + w.lanes);
            hn::StoreU(hn::ConcatEven(w.tag, high, low), w.tag, to + at);
            hn::StoreU(hn::ConcatOdd(w.tag, high, low), w.tag, to + strip * rows / 2 + at);
          }
        }
        select(from, sizeof(Key), strip, rows, rank);
        for (std::int64_t i = 0; i < strip; ++i) {
          cuts[column + i] = from[i * rows + rank];
        }
      }
    });
    on_threads(rows, [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t start = first * columns; start < last * columns; start += columns) {
        w.write(start, start + columns,
                [start, cut = cuts.data()](const auto& in, std::int64_t at) {
                  return hn::Gt(in.load(at), hn::LoadU(in.tag, cut + (at - start)));
                });
      }
    });
  });
}

/// Each weight meets the other three of its four, and wins a tie against those before it.
void two_of_four_along_rows(const mask_job* job) {
  with_key(job->width, [&]<class Key>(Key) {
    const magnitudes<Key> w(*job);
    const auto place = hn::And(hn::Iota(w.tag, 0), hn::Set(w.tag, 3));
    const auto from_place = [&](Key first) {
      return hn::VecFromMask(w.tag, hn::Ge(place, hn::Set(w.tag, first)));
    };
    const auto keeps = [next = from_place(3), across = from_place(2), previous = from_place(1)](
                           const magnitudes<Key>& in, std::int64_t at) {
      const auto own = in.load(at);
      return two_of_three(
          hn::Gt(own, hn::Add(hn::Per4LaneBlockShuffle<0, 3, 2, 1>(own), next)),
          hn::Gt(own, hn::Add(hn::Per4LaneBlockShuffle<1, 0, 3, 2>(own), across)),
          hn::Gt(own, hn::Add(hn::Per4LaneBlockShuffle<2, 1, 0, 3>(own), previous)));
    };
    on_threads(job->rows, [&](std::int64_t first, std::int64_t last) {
      w.write(first * job->columns, last * job->columns, keeps);
    });
  });
}

/// Six comparisons of four rows, and the votes on whole words.
void two_of_four_down_columns(const mask_job* job) {
  with_key(job->width, [&]<class Key>(Key) {
    const std::int64_t length = job->columns;
    on_threads(job->rows / 4, [=, w = magnitudes<Key>(*job)](std::int64_t first,
                                                             std::int64_t last) {
      const auto most = [](auto a, auto b, auto c) { return (a & b) | (c & (a | b)); };
      for (std::int64_t start = 4 * first * length; start < 4 * last * length;
           start += 4 * length) {
        for (std::int64_t at = start; at < start + length; at += 64) {
          const std::int64_t ahead =
              2048 + (at + 2048 / job->width < start + length ? 0 : 3 * length * job->width);
          std::uint64_t ab = 0, ac = 0, ad = 0, bc = 0, bd = 0, cd = 0;
          HWY_UNROLL(16)
          for (std::int64_t i = 0; i < 64; i += static_cast<std::int64_t>(hn::MaxLanes(w.tag))) {
            const auto beats = [&](auto x, auto y) {
              return hn::BitsFromMask(w.tag, hn::Gt(x, y)) << i;
            };
            const auto a = w.load(at + i, ahead);
            const auto b = w.load(at + i + length, ahead);
            const auto c = w.load(at + i + 2 * length, ahead);
            const auto d = w.load(at + i + 3 * length, ahead);
            ab |= beats(a, b);
            ac |= beats(a, c);
            ad |= beats(a, d);
            bc |= beats(b, c);
            bd |= beats(b, d);
            cd |= beats(c, d);
          }
          auto* const words = reinterpret_cast<std::uint64_t*>(w.mask) + at / 64;
          words[0] = most(ab, ac, ad);
          words[length / 64] = most(~ab, bc, bd);
          words[2 * length / 64] = most(~ac, ~bc, cd);
          words[3 * length / 64] = most(~ad, ~bd, ~cd);
        }
      }
    });
  });
}
}

}  // namespace bench
