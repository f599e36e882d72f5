#pragma once

#include <cstdint>
#include <utility>

#include "secateur/cpu/score/key_source.hpp"

// N:M among consecutive keys, for M of 4 or 8, with all matches in registers.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Sets the bits of the keys that beat the one `Gap` places on, counted round their group, and of
/// those that beat the one `Gap` places back.
template <class Isa, int M, int Gap, class Key>
SECATEUR_INLINE void play_gap(const block_of<Isa, Key>& block, key_span<Key> keys,
                              std::uint64_t* wins) {
  constexpr std::uint64_t first_of_each = ~std::uint64_t{0} / low_bits(M);
  constexpr std::uint64_t direct = first_of_each * low_bits(M - Gap);
  std::uint64_t won = 0;
  if constexpr (requires { block.template beats<M, Gap>(); }) {
    won = block.template beats<M, Gap>();
  } else {
    won = block.above(keys.template block<Isa>(Gap)) & direct;
    if constexpr (2 * Gap < M) {
      won |= ~block.above(keys.template block<Isa>(M - Gap)) << (M - Gap) & ~direct;
    }
  }
  if constexpr (2 * Gap < M) {
    wins[Gap - 1] = won;
    wins[M - Gap - 1] = ~((won & direct) << Gap | (won & ~direct) >> (M - Gap));
  } else {
    wins[Gap - 1] = (won & direct) | (~won & direct) << Gap;
  }
}

/// Tells which keys stay from their wins. A key needs M - N, so it stays if adding N carries out.
class referee {
 public:
  SECATEUR_INLINE explicit referee(int n)
      : ones_(plane(n, 1)), twos_(plane(n, 2)), fours_(plane(n, 4)), eights_(plane(n, 8)) {}

  SECATEUR_INLINE std::uint64_t operator()(const std::uint64_t (&wins)[3]) const {
    const sum all = add(wins[0], wins[1], wins[2]);
    return add(all.high, twos_, all.low & ones_).high | fours_;
  }

  SECATEUR_INLINE std::uint64_t operator()(const std::uint64_t (&wins)[7]) const {
    const sum first = add(wins[0], wins[1], wins[2]);
    const sum second = add(wins[3], wins[4], wins[5]);
    const sum lows = add(first.low, second.low, wins[6]);
    const sum highs = add(first.high, second.high, lows.high);
    return add(highs.high, fours_, add(highs.low, twos_, lows.low & ones_).high).high | eights_;
  }

 private:
  struct sum {
    std::uint64_t low, high;
  };

  SECATEUR_INLINE static sum add(std::uint64_t a, std::uint64_t b, std::uint64_t c) {
    return {a ^ b ^ c, (a & b) | (c & (a ^ b))};
  }
  SECATEUR_INLINE static std::uint64_t plane(int n, int bit) {
    return (n & bit) != 0 ? ~std::uint64_t{0} : 0;
  }

  std::uint64_t ones_;
  std::uint64_t twos_;
  std::uint64_t fours_;
  std::uint64_t eights_;
};

template <class Isa, int M, class Key, int... Gaps>
SECATEUR_INLINE bool keep_in_blocks(key_span<Key> keys, Key infinity, int n, std::uint64_t* words,
                                    std::integer_sequence<int, Gaps...> /*less one*/) {
  const referee staying(n);
  block_of<Isa, Key> peak;
  for (std::int64_t i = 0; i < keys.count; i += 64, keys.data += 64 * sizeof(Key)) {
    prefetch<64 * sizeof(Key)>(keys.data);
    prefetch<8>(words, 512);
    const auto block = keys.template block<Isa>(0);
    block.raise(peak);
    std::uint64_t wins[M - 1];
    (play_gap<Isa, M, Gaps + 1>(block, keys, wins), ...);
    *words++ = staying(wins);
  }
  if (keys.count % 64 != 0) {
    words[-1] &= low_bits(keys.count % 64);
  }
  return peak.above(infinity) != 0;
}

/// Keeps n of every m keys. Returns whether it met a NaN.
template <class Key>
bool keep_in_runs(instruction_set set, key_span<Key> keys, Key infinity, int n, int m,
                  std::uint64_t* words) {
  return dispatch(set, [=](auto isa) {
    using Isa = decltype(isa);
    return m == 4 ? keep_in_blocks<Isa, 4>(keys, infinity, n, words,
                                           std::make_integer_sequence<int, 2>{})
                  : keep_in_blocks<Isa, 8>(keys, infinity, n, words,
                                           std::make_integer_sequence<int, 4>{});
  });
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
