#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "secateur/core/order_key.hpp"
#include "secateur/core/shape.hpp"
#include "secateur/gpu/octet.cuh"

// Finds the unit of a given rank in the order of (key, position), one digit in each counting pass.
// No two units have the same position, so ties need no step of their own.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu {

inline constexpr int digit_bits = 11;
inline constexpr int digit_count = 1 << digit_bits;
static_assert(digit_count == 8 * block_size, "each thread scans an octet of counts");

inline int position_bits_for(std::int64_t positions) {
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(positions - 1)));
}

/// A place in the order. What lies at or below it is pruned.
template <class Key>
struct cut {
  Key key;
  std::int64_t position;

  [[nodiscard]] SECATEUR_DEVICE bool covers(Key other, std::int64_t at) const {
    return other < key || (other == key && at <= position);
  }

  /// Treats all lanes as if they had the position of the first, which only moves the cut a little.
  [[nodiscard]] SECATEUR_DEVICE std::uint32_t roughly_covered(const octet<Key>& keys,
                                                              std::int64_t first) const {
    const Key most = first <= position ? key : key - 1;
    return lanes_where([&](int j) { return keys.lane[j] <= most; });
  }

  [[nodiscard]] SECATEUR_DEVICE std::uint32_t covered(const octet<Key>& keys,
                                                      std::int64_t first) const {
    if (first <= position && first + 7 > position) {
      return lanes_where([&](int j) { return covers(keys.lane[j], first + j); });
    }
    return roughly_covered(keys, first);
  }
};

/// The candidates are the units that have the digits settled so far.
template <class Key>
class cut_search {
 public:
  static constexpr int key_bits = 8 * sizeof(Key);

  /// The most passes that a search can need.
  static int passes(int position_bits) {
    return static_cast<int>(ceil_div(key_bits, digit_bits) + ceil_div(position_bits, digit_bits));
  }

  cut_search() = default;
  /// For the cut that covers the lowest `rank` units, or none or all if there is no such rank.
  SECATEUR_DEVICE cut_search(std::int64_t rank, std::int64_t candidates, int position_bits)
      : highest_{rank > 0 ? highest_key<Key> : below_all_keys<Key>,
                 rank > 0 ? (std::int64_t{1} << position_bits) - 1 : highest_key<std::int64_t>},
        settled_{0, 0},
        rank_(rank),
        candidates_(candidates),
        open_key_bits_(key_bits),
        open_position_bits_(position_bits) {}

  [[nodiscard]] SECATEUR_DEVICE bool is_done() const {
    return rank_ <= 0 || rank_ >= candidates_ || open_key_bits_ + open_position_bits_ == 0;
  }
  /// The highest place that a candidate can have. Once done, the answer.
  [[nodiscard]] SECATEUR_DEVICE const cut<Key>& highest() const { return highest_; }
  [[nodiscard]] SECATEUR_DEVICE std::int64_t candidates() const { return candidates_; }

  [[nodiscard]] SECATEUR_DEVICE bool is_candidate(Key key, std::int64_t position) const {
    return ((key ^ highest_.key) & settled_.key) == 0 &&
           ((position ^ highest_.position) & settled_.position) == 0;
  }

  [[nodiscard]] SECATEUR_DEVICE std::uint32_t candidate_lanes(const octet<Key>& keys,
                                                              std::int64_t first) const {
    if (settled_.position != 0) {
      return lanes_where([&](int j) { return is_candidate(keys.lane[j], first + j); });
    }
    return lanes_where([&](int j) { return is_candidate(keys.lane[j], highest_.position); });
  }

  SECATEUR_DEVICE void count(std::uint32_t* counts, Key key, std::int64_t position) const {
    const auto digit = open_key_bits_ > 0
                           ? static_cast<std::uint32_t>((key ^ below_all_keys<Key>) >> shift())
                           : static_cast<std::uint32_t>(position >> shift());
    atomic_add(counts + (digit & ((1U << width()) - 1)), 1);
  }

  SECATEUR_DEVICE void count(std::uint32_t* counts, const octet<Key>& keys, std::int64_t first,
                             std::uint32_t lanes) const {
    lanes &= candidate_lanes(keys, first);
    unrolled<8>([&](int j) {
      if (has_lane(lanes, j)) {
        count(counts, keys.lane[j], first + j);
      }
    });
  }

  /// Takes each thread's octet of the counts. One thread writes the search with its next digit.
  template <class Count>
  SECATEUR_DEVICE void settle_digit(const octet<Count>& counts, cut_search& next) const {
    std::int64_t own = 0;
    unrolled<8>([&](int j) { own += static_cast<std::int64_t>(counts.lane[j]); });
    std::int64_t rank = rank_ - block::exclusive_sum(own);
    // The counts fall short only if a functor changes its mind. The search must still end.
    if (rank > 0 && (rank <= own || block::rank() == block_size - 1)) {
      int digit = 8 * block::rank();
      std::int64_t candidates = 0;
      unrolled<8>([&](int j) {
        const auto here = static_cast<std::int64_t>(counts.lane[j]);
        if (candidates == 0 && rank > here) {
          rank -= here;
          ++digit;
        } else if (candidates == 0) {
          candidates = here;
        }
      });
      next = with_digit(digit, rank, candidates);
    }
  }

 private:
  [[nodiscard]] SECATEUR_DEVICE int open_bits() const {
    return open_key_bits_ > 0 ? open_key_bits_ : open_position_bits_;
  }
  [[nodiscard]] SECATEUR_DEVICE int width() const { return at_most(open_bits(), int{digit_bits}); }
  [[nodiscard]] SECATEUR_DEVICE int shift() const { return open_bits() - width(); }

  [[nodiscard]] SECATEUR_DEVICE cut_search with_digit(int digit, std::int64_t rank,
                                                      std::int64_t candidates) const {
    // An open digit is at its highest, so flipping the bits that `digit` lacks settles it.
    const std::uint64_t field = ((std::uint64_t{1} << width()) - 1) << shift();
    const std::uint64_t flips = ~(static_cast<std::uint64_t>(digit) << shift()) & field;
    cut_search next = *this;
    if (open_key_bits_ > 0) {
      next.highest_.key ^= static_cast<Key>(flips);
      next.settled_.key |= static_cast<Key>(field);
      next.open_key_bits_ = shift();
    } else {
      next.highest_.position ^= static_cast<std::int64_t>(flips);
      next.settled_.position |= static_cast<std::int64_t>(field);
      next.open_position_bits_ = shift();
    }
    next.rank_ = rank;
    next.candidates_ = candidates;
    return next;
  }

  cut<Key> highest_;
  cut<Key> settled_;  ///< The bits that all candidates share with `highest_`.
  std::int64_t rank_;
  std::int64_t candidates_;
  int open_key_bits_;
  int open_position_bits_;
};

/// A block's counts of one digit.
struct digit_counts {
  std::uint32_t of[digit_count];

  /// This thread's octet, which it leaves 0.
  SECATEUR_DEVICE octet<std::uint32_t> take() {
    const auto own = make_octet([&](int j) { return of[8 * block::rank() + j]; });
    clear();
    return own;
  }
  SECATEUR_DEVICE void clear() {
    unrolled<8>([&](int j) { of[8 * block::rank() + j] = 0; });
  }
};

/// Units that a block sets aside in shared memory.
template <class Key>
struct key_cache {
  static constexpr int capacity = 2048;

  Key keys[capacity];
  std::int64_t positions[capacity];
  std::uint32_t offered;  ///< May exceed what is held.

  /// Takes some lanes with one atomic. Returns those that were not among the first `room`.
  SECATEUR_DEVICE std::uint32_t offer(const octet<Key>& given, std::int64_t first,
                                      std::uint32_t lanes, std::uint32_t room) {
    if (lanes != 0) {
      std::uint32_t slot = atomic_add(&offered, count_ones(lanes));
      unrolled<8>([&](int j) {
        if (has_lane(lanes, j) && slot < room) {
          keys[slot] = given.lane[j];
          positions[slot++] = first + j;
          lanes ^= 1U << j;
        }
      });
    }
    return lanes;
  }
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu
