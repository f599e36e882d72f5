#pragma once

#include <algorithm>
#include <cstdint>

#include "secateur/core/digit_query.hpp"
#include "secateur/cpu/score/key_source.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// A bit for each of up to a tile of keys that the query's range of keys holds.
template <class Key>
void mark_candidates(instruction_set set, key_span<Key> keys, const digit_query& query,
                     std::uint64_t* words) {
  const auto lowest = static_cast<Key>(query.lowest_key);
  const auto highest =
      static_cast<Key>(static_cast<std::uint64_t>(query.lowest_key) + query.key_span);
  dispatch(set, [&](auto isa) {
    for (std::int64_t i = 0; i < keys.count; i += 64) {
      prefetch<64 * sizeof(Key)>(keys.data + i * width<Key>);
      const auto block = keys.template block<decltype(isa)>(i);
      const std::uint64_t reaching = lowest == below_all_keys<Key>
                                         ? ~std::uint64_t{0}
                                         : block.above(static_cast<Key>(lowest - 1));
      words[i / 64] = reaching & ~block.above(highest) & low_bits(keys.count - i);
    }
  });
}

template <class Key>
void count_key_digits(cpu& ex, const key_source<Key>* sources, std::int64_t tensors,
                      const unit_places* places, const digit_query& query, std::int64_t* counts) {
  constexpr std::int64_t digits = digit_query::most_digits;
  scratch_scope scratch(ex);
  auto* const by_worker = scratch.take<std::int64_t>(ex.threads() * digits);
  std::fill_n(by_worker, ex.threads() * digits, 0);
  for (std::int64_t t = 0; t < tensors; ++t) {
    const work_split work(ex, ceil_div(sources[t].size, tile_size), tile_size);
    parallel_for(ex, work, [&](int worker, std::int64_t tile, std::int64_t last) {
      alignas(64) Key buffer[key_room(tile_size)];
      std::uint64_t words[tile_size / 64];
      const digit_query asked = query;  // a copy, which the counts cannot alias
      std::int64_t* const own = by_worker + worker * digits;
      for (; tile < last; ++tile) {
        const std::int64_t first = tile * tile_size;
        const key_span<Key> keys = sources[t].read(
            ex.instructions(), first, std::min(tile_size, sources[t].size - first), buffer);
        mark_candidates(ex.instructions(), keys, asked, words);
        for (std::int64_t word = 0; word < word_count(keys.count); ++word) {
          for (std::uint64_t left = words[word]; left != 0; left &= left - 1) {
            const std::int64_t i = word * 64 + std::countr_zero(left);
            if (const std::int64_t digit = asked.digit(keys[i], places[t], first + i); digit >= 0) {
              ++own[digit];
            }
          }
        }
      }
    });
  }
  for (std::int64_t i = 0; i < ex.threads() * digits; ++i) {
    counts[i % digits] += by_worker[i];
  }
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
