#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "secateur/cpu/select/group_runs.hpp"
#include "secateur/cpu/simd/transposes.hpp"

// N:M down the columns of up to M lines. One comparison of two lines' blocks plays 64 matches.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

template <class Key>
struct line_bundle {
  key_span<Key> first;
  int lines;
  std::int64_t pitch;  ///< In keys.
  std::int64_t left =
      0;  ///< Of each line in memory, after which come the next lines. 0 for copies.

  template <class Isa>
  [[nodiscard]] SECATEUR_INLINE block_of<Isa, Key> block(std::int64_t line, std::int64_t i) const {
    return first.template block<Isa>(line * pitch + i);
  }
};

/// How far ahead each line is prefetched.
template <class Key>
class bundle_lead {
 public:
  SECATEUR_INLINE explicit bundle_lead(const line_bundle<Key>& in) {
    const std::int64_t lead = std::max<std::int64_t>(tile_size / in.lines, 128);
    if (in.left > 0) {
      const std::int64_t slabs = lead / in.pitch;
      near_ = (slabs * in.lines * in.pitch + lead % in.pitch) * width<Key>;
      far_ = near_ + (in.lines - 1) * in.pitch * width<Key>;
      turn_ = in.left - lead % in.pitch;
    }
  }

  SECATEUR_INLINE void fetch(const line_bundle<Key>& in, std::int64_t line, std::int64_t i) const {
    prefetch<64 * sizeof(Key)>(in.first.data + (line * in.pitch + i) * width<Key>,
                               i < turn_ ? near_ : far_);
  }

 private:
  std::int64_t near_ = 0;
  std::int64_t far_ = 0;
  std::int64_t turn_ = 0;
};

/// For M lines, and an n of at most M.
template <class Isa, int M, class Key>
SECATEUR_INLINE bool keep_in_few_lines(line_bundle<Key> in, Key infinity, int n,
                                       std::uint64_t* words, std::int64_t pitch) {
  const referee staying(n);
  const bundle_lead<Key> lead(in);
  block_of<Isa, Key> peak;
  for (std::int64_t i = 0; i < in.first.count; i += 64, ++words) {
    std::uint64_t wins[M][M - 1];
    SECATEUR_UNROLL
    for (int a = 0; a < M; ++a) {
      lead.fetch(in, a, i);
      prefetch<8>(words + a * pitch, pitch * 8 * M);
      const auto block = in.template block<Isa>(a, i);
      block.raise(peak);
      SECATEUR_UNROLL
      for (int b = a + 1; b < M; ++b) {
        wins[a][b - 1] = block.above(in.template block<Isa>(b, i));
        wins[b][a] = ~wins[a][b - 1];
      }
    }
    SECATEUR_UNROLL
    for (int a = 0; a < M; ++a) {
      words[a * pitch] = staying(wins[a]);
    }
  }
  return peak.above(infinity) != 0;
}

/// Adds bits to counts whose planes are `step` words apart. The last plane keeps every carry.
template <class Lanes>
SECATEUR_INLINE void count_defeats(const Lanes& lost, std::uint64_t* counts, int planes,
                                   std::int64_t step) {
  Lanes carry = lost;
  for (int plane = 0; plane <= planes; ++plane, counts += step) {
    Lanes before;
    std::memcpy(&before, counts, sizeof before);
    const Lanes after = plane < planes ? before ^ carry : before | carry;
    std::memcpy(counts, &after, sizeof after);
    carry &= before;
  }
}

/// Defeats are counted from 2^planes - n, so the n-th carries out.
template <class Isa, class Key>
SECATEUR_INLINE bool keep_in_any_lines(line_bundle<Key> in, Key infinity, int n,
                                       std::uint64_t* words, std::int64_t pitch) {
  using lanes = typename word_lanes<Isa>::type;
  constexpr std::int64_t step = 8;
  const int planes = n > 1 ? static_cast<int>(std::bit_width(static_cast<unsigned>(n - 1))) : 0;
  const bundle_lead<Key> lead(in);
  block_of<Isa, Key> peak;
  alignas(64) std::uint64_t above[64][step] = {};
  alignas(64) std::uint64_t defeats[64][7 * step];
  for (std::int64_t first = 0; first < in.first.count; first += 64 * step) {
    const std::int64_t used = std::min(step, word_count(in.first.count - first));
    for (int a = 0; a < in.lines; ++a) {
      for (int plane = 0; plane <= planes; ++plane) {
        const bool is_set = plane < planes ? (-n >> plane & 1) != 0 : n == 0;
        std::fill_n(defeats[a] + plane * step, step, is_set ? ~std::uint64_t{0} : 0);
      }
    }
    for (int a = 0; a < in.lines; ++a) {
      for (std::int64_t w = 0; w < used; ++w) {
        lead.fetch(in, a, first + 64 * w);
        const auto block = in.template block<Isa>(a, first + 64 * w);
        block.raise(peak);
        for (int b = a + 1; b < in.lines; ++b) {
          above[b][w] = block.above(in.template block<Isa>(b, first + 64 * w));
        }
      }
      for (int b = a + 1; b < in.lines; ++b) {
        for (std::int64_t w = 0; w < used; w += sizeof(lanes) / 8) {
          lanes won;
          std::memcpy(&won, above[b] + w, sizeof won);
          count_defeats(~won, defeats[a] + w, planes, step);
          count_defeats(won, defeats[b] + w, planes, step);
        }
      }
      prefetch<64>(words + a * pitch + first / 64, pitch * 8 * in.lines);
      for (std::int64_t w = 0; w < used; ++w) {
        words[a * pitch + first / 64 + w] = ~defeats[a][planes * step + w];
      }
    }
  }
  return peak.above(infinity) != 0;
}

/// Keeps n keys of each column, and writes each line's bits `pitch` words after the last's. Returns
/// whether it met a NaN.
template <class Key>
bool keep_in_lines(instruction_set set, const line_bundle<Key>& in, Key infinity, int n,
                   std::uint64_t* words, std::int64_t pitch) {
  if (in.lines == 4 && n <= 4) {
    return dispatch(set, [&](auto isa) {
      return keep_in_few_lines<decltype(isa), 4>(in, infinity, n, words, pitch);
    });
  }
  // Its 28 matches take long to compile, so the rarer keys and the portable set go without.
  if constexpr (sizeof(Key) < 8) {
    if (in.lines == 8 && n <= 8 && set != instruction_set::portable) {
      bool nan = false;
      dispatch<false>(set, [&](auto isa) {
        nan = keep_in_few_lines<decltype(isa), 8>(in, infinity, n, words, pitch);
      });
      return nan;
    }
  }
  return dispatch(set, [&](auto isa) {
    return keep_in_any_lines<decltype(isa)>(in, infinity, n, words, pitch);
  });
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
