#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "secateur/core/range.hpp"
#include "secateur/cpu/access/blocks.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// How often each bit pattern of a 16-bit type occurs. That needs no range and no widening.
class pattern_counts {
 public:
  /// Odd elements have a second table, so that a run of equal values does not wait on one counter.
  /// The gap keeps the two out of each other's cache sets.
  static constexpr std::int64_t second = 65536 + 528;
  static constexpr std::int64_t room = 2 * second;

  pattern_counts(instruction_set set, dtype type, std::uint32_t* counts)
      : set_(set),
        type_(type),
        infinity_(type == dtype::bfloat16 ? 0x7f80 : 0x7c00),
        counts_(counts) {
    std::fill_n(counts, room, 0);
  }

  /// Elements counted since the last `empty_into`.
  [[nodiscard]] std::int64_t pending() const { return pending_; }

  void count(const block_source& source, std::int64_t size) {
    false_zeros_ += dispatch(set_, [&](auto isa) {
      return count_patterns<decltype(isa)>(source, size, infinity_, counts_);
    });
    pending_ += size;
  }

  /// Calls `prepare(range, how many are not finite)`, and then `take(value, count)` for each finite
  /// value that occurs.
  template <class Prepare, class Take>
  void empty_into(const Prepare& prepare, const Take& take) {
    SECATEUR_INDEPENDENT
    for (std::int64_t bits = 0; bits < 65536; ++bits) {
      counts_[bits] += std::exchange(counts_[second + bits], 0);
    }
    std::int64_t non_finite = 0;
    counts_[0] = static_cast<std::uint32_t>(-std::exchange(false_zeros_, 0));
    for (int lane = 0; lane < 64; ++lane) {
      counts_[0] += std::exchange(counts_[spare + lane], 0);
      non_finite += std::exchange(counts_[sign + spare + lane], 0);
    }
    // On each side of zero, the patterns from the first that occurs to the last.
    int firsts[2];
    int lasts[2];
    value_range range;
    for (int side = 0; side < 2; ++side) {
      int& first = firsts[side] = side * sign;
      int& last = lasts[side] = first + infinity_ - 1;
      while (last >= first && counts_[last] == 0) {
        --last;
      }
      while (first < last && counts_[first] == 0) {
        ++first;
      }
      if (first <= last) {
        range = range.joined({value_of(first), value_of(first)})
                    .joined({value_of(last), value_of(last)});
      }
    }
    prepare(range, non_finite);
    for (int side = 0; side < 2; ++side) {
      for (int bits = firsts[side]; bits <= lasts[side]; ++bits) {
        if (counts_[bits] != 0) {
          take(value_of(bits), std::exchange(counts_[bits], 0));
        }
      }
    }
    pending_ = 0;
  }

 private:
  static constexpr int sign = 0x8000;
  /// Zeros come in crowds, and so may values that are not finite. Each lane counts them under two
  /// patterns of its own, which are NaNs in both types: zeros from here on, the others with a sign.
  static constexpr int spare = 0x7fc0;

  [[nodiscard]] float value_of(int bits) const {
    const auto narrow = static_cast<std::uint16_t>(bits);
    return type_ == dtype::bfloat16 ? float{bfloat16::from_bits(narrow)}
                                    : float{half::from_bits(narrow)};
  }

  /// What is pruned or lies past `size` is counted as zero. Returns how much that is.
  template <class Isa>
  SECATEUR_INLINE static std::int64_t count_patterns(block_source source, std::int64_t size,
                                                     std::int16_t infinity, std::uint32_t* counts) {
    std::int64_t ignored = 0;
    alignas(64) std::uint16_t own[64];
    for (int lane = 0; lane < 64; ++lane) {
      own[lane] = static_cast<std::uint16_t>(spare + lane);
    }
    // Each block is counted one turn after it was stored.
    alignas(64) std::uint16_t places[2][64];
    for (std::int64_t i = 0; i < size + 64; i += 64) {
      if (i < size) {
        const std::byte* data = source.data + 2 * i;
        prefetch<128>(data, source.ahead);
        alignas(64) std::byte blended[128];
        if (source.kept || size - i < 64) {
          const std::uint64_t kept = kept_at(source, i) & low_bits(size - i);
          ignored += std::popcount(~kept);
          block_of<Isa, std::int16_t>(data).store_kept(blended, kept, 0);
          data = blended;
        }
        std::uint16_t* const next = places[i / 64 % 2];
        SECATEUR_INDEPENDENT
        for (std::int64_t lane = 0; lane < 64; ++lane) {
          const auto bits = load<std::uint16_t>(data + 2 * lane);
          const auto magnitude_bits = static_cast<std::int16_t>(bits & (sign - 1));
          const std::uint16_t of_zero = own[lane];
          const auto of_others = static_cast<std::uint16_t>(of_zero | sign);
          const std::uint16_t finite = magnitude_bits == 0 ? of_zero : bits;
          next[lane] = magnitude_bits < infinity ? finite : of_others;
        }
      }
      if (i > 0) {
        const std::uint16_t* const previous = places[(i / 64 + 1) % 2];
        SECATEUR_UNROLL
        for (std::int64_t lane = 0; lane < 64; lane += 4) {
          const auto pair = load<std::uint32_t>(previous + lane);
          const auto other = load<std::uint32_t>(previous + lane + 2);
          ++counts[pair & 0xffffU];
          ++counts[second + (pair >> 16U)];
          ++counts[other & 0xffffU];
          ++counts[second + (other >> 16U)];
        }
      }
    }
    return ignored;
  }

  instruction_set set_;
  dtype type_;
  std::int16_t infinity_;
  std::uint32_t* counts_;
  std::int64_t pending_ = 0;
  std::int64_t false_zeros_ = 0;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
