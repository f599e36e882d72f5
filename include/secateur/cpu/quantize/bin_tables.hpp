#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "secateur/cpu/quantize/ranges.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// For each of 64 lanes, 1 / width, the place of its bin 0, and how far on its spare counters are.
struct lane_bins {
  alignas(64) float per_width[64];
  alignas(64) std::int32_t middle[64];
  alignas(64) std::int32_t spare[64];
};

/// Zeros and skipped elements often come in crowds, which would all wait on one counter. So a table
/// ends with this many counters, shared out among lanes: odd ones for zeros, even ones for the
/// rest.
inline constexpr std::int32_t spare_counters = 32;

/// The counter of each of 64 floats. Those that are not finite get one that is never read.
SECATEUR_INLINE void find_places(const std::byte* values, const lane_bins& lanes, std::int32_t bins,
                                 std::uint32_t* places) {
  SECATEUR_INDEPENDENT
  for (std::int64_t lane = 0; lane < 64; ++lane) {
    const auto bits = load<std::int32_t>(values + lane * 4);
    const std::int32_t zero = ((bits & 0x7fffffff) - 1) >> 31;
    const std::int32_t spare = zero | (0x7f7fffff - (bits & 0x7fffffff)) >> 31;
    // A spare value is counted as +0 would be, and then moved.
    places[lane] = static_cast<std::uint32_t>(
        lanes.middle[lane] + (spare & (lanes.spare[lane] - zero)) +
        bin_of(bit_cast<float>(bits & ~spare), lanes.per_width[lane], bins));
  }
}

/// The same in half the instructions, for finite values of a lone unit. No place is above `last`.
SECATEUR_INLINE void find_finite_places(const std::byte* values, const lane_bins& lanes,
                                        std::uint32_t last, std::uint32_t* places) {
  const float per_width = lanes.per_width[0];
  SECATEUR_INDEPENDENT
  for (std::int64_t i = 0; i < 64; i += 16) {
    SECATEUR_INDEPENDENT
    for (std::int64_t lane = 0; lane < 16; ++lane) {
      const auto bits = load<std::int32_t>(values + (i + lane) * 4);
      const std::int32_t bin =
          static_cast<std::int32_t>(bit_cast<float>(bits) * per_width) + (bits >> 31);
      const std::int32_t of_zero = lanes.spare[lane] + 1;
      const std::int32_t is_zero = (bits & 0x7fffffff) == 0 ? -1 : 0;
      places[i + lane] = at_most(
          static_cast<std::uint32_t>(lanes.middle[lane] + ((is_zero & of_zero) | (~is_zero & bin))),
          last);
    }
  }
}

/// If `Finite`, what is pruned or lies past `count` is counted as zero. Returns how much that is.
template <class Isa, bool Finite>
SECATEUR_INLINE std::int64_t count_blocks(block_source source, std::int64_t count,
                                          const lane_bins& lanes, std::int32_t bins,
                                          std::uint32_t* counts) {
  const auto last = static_cast<std::uint32_t>(2 * (2 * bins + spare_counters) - 1);
  std::int64_t ignored = 0;
  // Each block is counted while the next one's bins are found, long after its own were stored.
  alignas(64) std::uint32_t places[2][64];
  for (std::int64_t i = 0; i < count + 64; i += 64) {
    if (i < count) {
      alignas(64) float buffer[64];
      const std::byte* const values =
          load_observed<Isa>(source, i, count, buffer, ignored, Finite ? 0.0F : not_a_number);
      if constexpr (Finite) {
        find_finite_places(values, lanes, last, places[i / 64 % 2]);
      } else {
        find_places(values, lanes, bins, places[i / 64 % 2]);
      }
    }
    if (i > 0) {
      const std::uint32_t* const previous = places[(i / 64 + 1) % 2];
      SECATEUR_UNROLL
      for (std::int64_t lane = 0; lane < 64; lane += 4) {
        const auto pair = load<std::uint64_t>(previous + lane);
        const auto other = load<std::uint64_t>(previous + lane + 2);
        ++counts[pair & 0xffffffffU];
        ++counts[pair >> 32U];
        ++counts[other & 0xffffffffU];
        ++counts[other >> 32U];
      }
    }
  }
  return Finite ? ignored : 0;
}

/// One worker's counts, in 32 bits, with a table for each unit of its strip. A lone unit has two,
/// so that a run of equal values does not wait on one counter.
class bin_tables {
 public:
  static std::int64_t room(std::int64_t batch, int bins) {
    return std::max<std::int64_t>(batch, 2) * (2 * bins + spare_counters);
  }

  bin_tables(instruction_set set, std::uint32_t* counts, std::int64_t batch, int bins)
      : set_(set),
        counts_(counts),
        copies_(batch == 1 ? 2 : 1),
        bins_(bins),
        table_(2 * bins + spare_counters) {
    std::fill_n(counts, room(batch, bins), 0);
  }

  /// Elements counted since the last `move_to`.
  [[nodiscard]] std::int64_t pending() const { return pending_; }

  /// Takes on the bins that suit these ranges, of units that have `run` lanes each.
  void aim(const value_range* ranges, std::int64_t units, std::int64_t run) {
    units_ = units;
    for (std::int64_t lane = 0, unit = 0; lane < 64; ++lane) {
      unit += lane == (unit + 1) * run && unit + 1 < units ? 1 : 0;
      lanes_.per_width[lane] = 1 / power_of_two(bin_exponent(ranges[unit], bins_));
      lanes_.middle[lane] =
          static_cast<std::int32_t>((unit + (lane & (copies_ - 1))) * table_ + bins_);
      lanes_.spare[lane] = static_cast<std::int32_t>(bins_ + 2 * lane % spare_counters);
    }
  }

  /// `Finite` promises a lone unit, and that no unpruned element is infinite or NaN.
  template <bool Finite = false>
  void count(const block_source& source, std::int64_t size) {
    false_zeros_ += dispatch(set_, [&](auto isa) {
      return count_blocks<decltype(isa), Finite>(source, size, lanes_, bins_, counts_);
    });
    pending_ += size;
  }

  /// Counts a finite value of a lone unit many times.
  void add(float value, std::uint32_t times) {
    counts_[bins_ + bin_of(value, lanes_.per_width[0], bins_)] += times;
    pending_ += times;
  }

  /// Empties the tables into the units' totals, whose bins are 2^shift times as wide.
  void move_to(std::int64_t* totals, int shift = 0) {
    const std::int64_t tables = std::exchange(pending_, 0) > 0 ? units_ * copies_ : 0;
    const std::int64_t bins = bins_;
    if (false_zeros_ > 0) {
      totals[bins] -= std::exchange(false_zeros_, 0);
    }
    dispatch(set_, [&](auto /*isa*/) {
      for (std::int64_t i = 0; i < tables; ++i) {
        std::int64_t* const total = totals + i / copies_ * 2 * bins;
        std::uint32_t* const own = counts_ + i * table_;
        for (std::int64_t spare = 2 * bins + 1; spare < table_; spare += 2) {
          total[bins] += std::exchange(own[spare], 0);
        }
        for (std::int64_t bin = -bins; shift > 0 && bin < bins; ++bin) {
          total[bins + (bin >> shift)] += std::exchange(own[bins + bin], 0);
        }
        for (std::int64_t bin = 0; shift == 0 && bin < 2 * bins; bin += 32) {
          SECATEUR_INDEPENDENT
          for (std::int64_t lane = 0; lane < 32; ++lane) {
            total[bin + lane] += own[bin + lane];
            own[bin + lane] = 0;
          }
        }
      }
    });
  }

 private:
  lane_bins lanes_;
  instruction_set set_;
  std::uint32_t* counts_;
  std::int64_t copies_;
  std::int32_t bins_;
  std::int32_t table_;
  std::int64_t units_ = 0;
  std::int64_t pending_ = 0;
  std::int64_t false_zeros_ = 0;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
