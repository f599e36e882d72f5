#pragma once

#include <bit>
#include <cstdint>

#include "secateur/cpu/select/key_passes.hpp"

// One sweep decides every key outside a bracket and sets aside the few inside it: the band. The cut
// is then found in the band alone, and the bits that the sweep guessed wrongly are flipped.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Where a sweep lists the band, if anywhere. Both need `key_slack` entries to spare.
template <class Key>
struct band_list {
  Key* keys = nullptr;
  std::uint16_t* places = nullptr;
};

template <class Key>
struct sweep_input {
  key_span<Key> keys;
  /// Keys whose bit is 0 here count as lower than the bracket. Null if there are none.
  const std::uint64_t* kept;
  Key infinity;
  lookahead ahead;
};

/// The band is (low, high]. Keys above `guess`, which lies from one to the other, get a 1.
template <class Key>
struct sweep_limits {
  Key low;
  Key guess;
  Key high;
};

struct sweep_counts {
  std::int64_t above = 0;
  std::int64_t inside = 0;
  bool nan = false;  ///< Kept or not.
};

/// Sweeps the whole blocks of keys from place `first` to `last`, and adds to the counts. Those that
/// it counts as above are above the guess.
template <class Isa, bool Collect, bool Masked, class Key>
SECATEUR_INLINE void sweep_blocks(sweep_input<Key> in, sweep_limits<Key> limits, std::int64_t first,
                                  std::int64_t last, std::uint64_t* words, band_list<Key> band,
                                  sweep_counts& counts) {
  // This takes `high` to the highest key. Those above it wrap round to the lowest.
  using bits = std::make_unsigned_t<Key>;
  const auto lift =
      static_cast<Key>(static_cast<bits>(highest_key<Key>) - static_cast<bits>(limits.high));
  const auto lifted_low = static_cast<Key>(static_cast<bits>(limits.low) + static_cast<bits>(lift));
  std::int64_t above = counts.above;
  std::int64_t listed = counts.inside;
  block_of<Isa, Key> peak;
  for (std::int64_t i = first; i < last; i += 64, in.keys.data += 64 * sizeof(Key)) {
    in.ahead.template advance<64 * sizeof(Key)>();
    prefetch<8>(words, 512);
    auto block = in.keys.template block<Isa>(0);
    block.raise(peak);
    std::uint64_t guessed = block.above(limits.guess);
    block.add(lift);
    std::uint64_t inside = block.above(lifted_low);
    if constexpr (Masked) {
      guessed &= *in.kept;
      inside &= *in.kept++;
    }
    *words++ = guessed;
    above += std::popcount(guessed);
    std::int64_t at = listed;
    listed += std::popcount(inside);
    if constexpr (Collect) {
      // Few blocks hold more than two, and listing two blindly avoids a branch that is a toss-up.
      do {
        SECATEUR_UNROLL
        for (int blind = 0; blind < 2; ++blind, ++at, inside &= inside - 1) {
          const std::int64_t lane = Isa::lowest_bit(inside);
          band.keys[at] = load<Key>(in.keys.data + lane * width<Key>);
          band.places[at] = static_cast<std::uint16_t>(i + lane);
        }
      } while (inside != 0);
    }
  }
  counts = {above, listed, counts.nan || peak.above(in.infinity) != 0};
}

/// Writes the guessed bits, and lists the band in order, with places that count from `base` and
/// must fit 16 bits. With no list, the guess must be `high`.
template <class Key>
sweep_counts sweep_keys(instruction_set set, sweep_input<Key> in, const sweep_limits<Key>& limits,
                        std::uint64_t* words, std::int64_t base, band_list<Key> band) {
  sweep_counts counts;
  const auto sweep = [&](std::int64_t count) {
    dispatch(set, [&](auto isa) {
      using Isa = decltype(isa);
      const std::int64_t last = base + count;
      if (band.keys != nullptr && in.kept == nullptr) {
        sweep_blocks<Isa, true, false>(in, limits, base, last, words, band, counts);
      } else if (band.keys != nullptr) {
        sweep_blocks<Isa, true, true>(in, limits, base, last, words, band, counts);
      } else if (in.kept == nullptr) {
        sweep_blocks<Isa, false, false>(in, limits, base, last, words, band, counts);
      } else {
        sweep_blocks<Isa, false, true>(in, limits, base, last, words, band, counts);
      }
    });
  };
  const std::int64_t whole = in.keys.count & -64;
  sweep(whole);
  if (whole < in.keys.count) {
    const std::uint64_t kept = low_bits(in.keys.count - whole) &
                               (in.kept != nullptr ? in.kept[whole / 64] : ~std::uint64_t{0});
    in.keys.data += whole * width<Key>;
    in.kept = &kept;
    words += whole / 64;
    base += whole;
    sweep(64);
  }
  if (band.keys != nullptr) {
    counts.above -= dispatch(set, [=](auto isa) {
      std::int64_t guessed = 0;
      for (std::int64_t i = 0; i < counts.inside; i += 64) {
        // The keys were listed with their signs.
        const block_of<decltype(isa), Key> block(bytes_of(band.keys + i), in.keys.significant);
        block.store_kept(bytes_of(band.keys + i), ~std::uint64_t{0}, 0);
        guessed += std::popcount(block.above(limits.guess) & low_bits(counts.inside - i));
      }
      return guessed;
    });
  }
  return counts;
}

/// Quickselect on the bits of one block, for 0 < k <= count.
template <class Isa, class Key>
SECATEUR_INLINE cut<Key> cut_in_block(key_span<Key> keys, std::int64_t k) {
  const auto block = keys.template block<Isa>(0);
  const std::uint64_t present = low_bits(keys.count);
  for (std::uint64_t open = present;;) {
    const Key pivot = keys[Isa::lowest_bit(open)];
    const std::uint64_t lower = ~block.above(static_cast<Key>(pivot - 1)) & present;
    const std::uint64_t higher = block.above(pivot) & present;
    const std::int64_t ties = k - std::popcount(lower);
    if (static_cast<std::uint64_t>(ties - 1) <
        static_cast<std::uint64_t>(std::popcount(present ^ lower ^ higher))) {
      return {pivot, ties};
    }
    // Which side holds the cut is a toss-up, so no branch chooses it.
    open &= higher ^ ((higher ^ lower) & static_cast<std::uint64_t>((ties - 1) >> 63));
  }
}

/// The cut for the k lowest of all the keys, from those in a bracket.
template <class Key>
cut<Key> cut_in_band(const cached_keys<Key>& band, const bracket<Key>& range, std::int64_t k) {
  const std::int64_t rest = k - range.up_to_low;
  if (band.keys.count <= 64 && rest > 0) {
    return dispatch(band.set,
                    [&](auto isa) { return cut_in_block<decltype(isa)>(band.keys, rest); });
  }
  search_hint<Key> no_hint;
  return narrow<Key>({range.low, range.high, 0, band.keys.count}, rest, 0, band, no_hint)
      .cut_for(rest);
}

/// Flips the bits of the listed keys on which the cut and the guess differ. The keys need slack.
template <class Key>
void patch_band(instruction_set set, band_list<Key> band, std::int64_t count, Key guess,
                cut<Key> at, std::uint64_t* words) {
  dispatch(set, [=](auto isa) {
    const key_span<Key> keys{bytes_of(band.keys), count};
    cut<Key> left = at;
    for (std::int64_t i = 0; i < count; i += 64) {
      const auto block = keys.template block<decltype(isa)>(i);
      std::uint64_t wrong =
          (kept_by(block, count - i, left) ^ block.above(guess)) & low_bits(count - i);
      for (; wrong != 0; wrong &= wrong - 1) {
        const unsigned place = band.places[i + std::countr_zero(wrong)];
        words[place >> 6U] ^= std::uint64_t{1} << (place & 63U);
      }
    }
  });
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
