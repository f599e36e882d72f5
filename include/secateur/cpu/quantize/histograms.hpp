#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <mutex>
#include <utility>

#include "secateur/core/callback.hpp"
#include "secateur/cpu/quantize/ranges.hpp"
#include "secateur/cpu/score/evaluate.hpp"

// What searching observers need: the counts of large units, and the values of small ones.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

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

/// The arguments of the primitive `count_bins` that say where results go.
struct bin_targets {
  callback<void(std::int64_t)> cover;
  const value_range* ranges;
  int bins;
  std::int64_t* totals;
  value_range* batch;
};

/// One unit needs only one read. A worker finds the range of each piece while it is in the cache,
/// and hands in its counts when a piece outgrows their bins. Bins only ever merge, so the totals
/// are those that the final bins would have given.
inline std::int64_t count_whole(cpu& ex, const masked_input<host>& in, const bin_targets& to) {
  const work_split work(ex, ceil_div(in.values.size(), 64), 64);
  const std::int64_t room = bin_tables::room(1, to.bins);
  scratch_scope scratch(ex);
  auto* const counts = scratch.take<std::uint32_t>(work.workers * room);
  *to.batch = {};
  std::int64_t non_finite = 0;
  std::mutex shared;
  parallel_for(ex, work, [&](int worker, std::int64_t first, std::int64_t last) {
    bin_tables tables(ex.instructions(), counts + worker * room, 1, to.bins);
    tile_reader reader(in.values, kept_of(in));
    value_range seen;
    std::int64_t skipped = 0;
    int exponent = std::numeric_limits<std::int16_t>::min();
    const auto hand_in = [&] {
      const std::lock_guard lock(shared);
      *to.batch = to.batch->joined(seen);
      non_finite += std::exchange(skipped, 0);
      to.cover(0);
      const int before = std::exchange(exponent, bin_exponent(*to.ranges, to.bins));
      tables.move_to(to.totals, std::min(exponent - before, 30));
      tables.aim(to.ranges, 1, 64);
    };
    const std::int64_t end = std::min(in.values.size(), last * 64);
    for (std::int64_t i = first * 64; i < end; i += tile_size) {
      const std::int64_t count = std::min(tile_size, end - i);
      const block_source piece = reader.read(i, count, tile_size * size_of(in.values.dtype()));
      std::int64_t bad = 0;
      seen = seen.joined(range_of_piece(ex.instructions(), piece, count, bad));
      skipped += bad;
      if (bin_exponent(seen, to.bins) > exponent ||
          tables.pending() >= tuning_of(ex).counted_in_32_bits) {
        hand_in();
      }
      bad == 0 ? tables.count<true>(piece, count) : tables.count(piece, count);
    }
    hand_in();
  });
  return non_finite;
}

/// Returns how many unpruned elements are not finite.
template <class Input>
std::int64_t count_unit_bins(cpu& ex, const Input& in, const tiling& units, const bin_targets& to) {
  if (units.grid().size() == 1) {
    return count_whole(ex, in, to);
  }
  const std::int64_t non_finite = find_unit_ranges(ex, in, units, to.batch);
  const std::int64_t run = strip_layout(units).run();
  const strip_plan plan(units, std::max<std::int64_t>(64 / run, 1));
  const work_split work = plan.work(ex);
  const std::int64_t room = bin_tables::room(plan.batch, to.bins);
  scratch_scope scratch(ex);
  auto* const counts = scratch.take<std::uint32_t>(work.workers * room);
  for_each_index(ex, plan.units, to.bins, to.cover);

  std::mutex shared_units;
  parallel_for(ex, work, [&](int worker, std::int64_t first, std::int64_t last) {
    bin_tables tables(ex.instructions(), counts + worker * room, plan.batch, to.bins);
    strip held;
    const auto hand_in = [&] {
      const auto lock =
          plan.parts > 1 ? std::unique_lock(shared_units) : std::unique_lock<std::mutex>();
      tables.move_to(to.totals + held.first_unit * 2 * to.bins);
    };
    plan.for_each_strip(first, last, [&](std::int64_t /*part*/, const strip& some) {
      if (some.first_unit != held.first_unit || some.units != held.units) {
        hand_in();
        held = some;
        tables.aim(to.ranges + some.first_unit, some.units, run);
      }
      for_each_piece(in, plan.layout, some,
                     [&](const block_source& source, std::int64_t, std::int64_t count) {
                       tables.count(source, count);
                       if (tables.pending() >= tuning_of(ex).counted_in_32_bits) {
                         hand_in();
                       }
                     });
    });
    hand_in();
  });
  return non_finite;
}

template <class User>
void visit_unit_values(cpu& ex, const masked_input<host>& in, const tiling& units,
                       const User& use) {
  const strip_layout layout(units);
  const std::int64_t room = units.block().size() + 1;
  const work_split work(ex, units.grid().size(), 32 * room);
  scratch_scope scratch(ex);
  auto* const samples = scratch.take<float>(work.workers * round_up(room, 16));
  parallel_for(ex, work, [&](int worker, std::int64_t first, std::int64_t last) {
    float* const sample = samples + worker * round_up(room, 16);
    for (std::int64_t unit = first; unit < last; ++unit) {
      std::int64_t found = 0;
      for_each_piece(in, layout, layout.strip_at(unit, 1),
                     [&](const block_source& source, std::int64_t, std::int64_t count) {
                       for (std::int64_t i = 0, ignored = 0; i < count; i += 64) {
                         float buffer[64];
                         const std::byte* const values =
                             load_observed<portable>(source, i, count, buffer, ignored);
                         for (std::int64_t lane = 0; lane < std::min<std::int64_t>(64, count - i);
                              ++lane) {
                           sample[found] = load<float>(values + lane * 4);
                           found += is_finite(sample[found]) ? 1 : 0;
                         }
                       }
                     });
      portable::enter([&](portable /*isa*/) { use(unit, sample, found); });
    }
  });
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
