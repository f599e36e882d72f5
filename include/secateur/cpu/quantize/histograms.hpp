#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <utility>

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

template <class Isa>
SECATEUR_INLINE void count_blocks(block_source source, std::int64_t count, const lane_bins& lanes,
                                  std::int32_t bins, std::uint32_t* counts) {
  std::int64_t ignored = 0;
  // Each block is counted while the next one's bins are found, long after its own were stored.
  alignas(64) std::int32_t places[2][64];
  for (std::int64_t i = 0; i < count + 64; i += 64) {
    if (i < count) {
      alignas(64) float buffer[64];
      const std::byte* const values = load_observed<Isa>(source, i, count, buffer, ignored);
      std::int32_t* const next = places[i / 64 % 2];
      SECATEUR_INDEPENDENT
      for (std::int64_t lane = 0; lane < 64; ++lane) {
        const auto bits = load<std::int32_t>(values + lane * 4);
        const std::int32_t zero = ((bits & 0x7fffffff) - 1) >> 31;
        const std::int32_t spare = zero | (0x7f7fffff - (bits & 0x7fffffff)) >> 31;
        // A spare value is counted as +0 would be, and then moved.
        next[lane] = lanes.middle[lane] + (spare & (lanes.spare[lane] - zero)) +
                     bin_of(bit_cast<float>(bits & ~spare), lanes.per_width[lane], bins);
      }
    }
    if (i > 0) {
      const std::int32_t* const previous = places[(i / 64 + 1) % 2];
      SECATEUR_UNROLL
      for (std::int64_t lane = 0; lane < 64; lane += 2) {
        const auto pair = load<std::uint64_t>(previous + lane);
        ++counts[pair & 0xffffffffU];
        ++counts[pair >> 32U];
      }
    }
  }
}

template <class Cover>
void count_unit_bins(cpu& ex, const masked_input<host>& in, const tiling& units, const Cover& cover,
                     const value_range* ranges, int bins, std::int64_t* totals) {
  const std::int64_t run = strip_layout(units).run();
  // A worker counts in 32 bits, in a table for each unit of its strip. A lone unit has two, so that
  // a run of equal values does not wait on one counter.
  const strip_plan plan(units, std::max<std::int64_t>(64 / run, 1));
  const std::int32_t table = 2 * bins + spare_counters;
  const std::int64_t copies = plan.batch == 1 ? 2 : 1;
  const work_split work = plan.work(ex);
  scratch_scope scratch(ex);
  auto* const tables = scratch.take<std::uint32_t>(work.workers * plan.batch * copies * table);
  for_each_index(ex, plan.units, bins, cover);

  std::mutex shared_units;
  parallel_for(ex, work, [&](int worker, std::int64_t first, std::int64_t last) {
    std::uint32_t* const counts = tables + worker * plan.batch * copies * table;
    std::fill_n(counts, plan.batch * copies * table, 0);
    strip held;
    std::int64_t pending = 0;
    const auto flush = [&] {
      const auto lock =
          plan.parts > 1 ? std::unique_lock(shared_units) : std::unique_lock<std::mutex>();
      dispatch(ex.instructions(), [=](auto /*isa*/) {
        for (std::int64_t i = 0; i < held.units * copies; ++i) {
          std::int64_t* const total = totals + (held.first_unit + i / copies) * 2 * bins;
          std::uint32_t* const own = counts + i * table;
          for (std::int64_t spare = table - spare_counters + 1; spare < table; spare += 2) {
            total[bins] += std::exchange(own[spare], 0);
          }
          for (std::int64_t bin = 0; bin < 2 * std::int64_t{bins}; bin += 32) {
            SECATEUR_INDEPENDENT
            for (std::int64_t lane = 0; lane < 32; ++lane) {
              total[bin + lane] += own[bin + lane];
              own[bin + lane] = 0;
            }
          }
        }
      });
      pending = 0;
    };
    lane_bins lanes;
    plan.for_each_strip(first, last, [&](std::int64_t /*part*/, const strip& some) {
      if (some.first_unit != held.first_unit || some.units != held.units) {
        flush();
        held = some;
        for (std::int64_t lane = 0, unit = 0; lane < 64; ++lane) {
          unit += lane == (unit + 1) * run && unit + 1 < some.units ? 1 : 0;
          lanes.per_width[lane] =
              1 / power_of_two(bin_exponent(ranges[some.first_unit + unit], bins));
          lanes.middle[lane] =
              static_cast<std::int32_t>((unit + (lane & (copies - 1))) * table + bins);
          lanes.spare[lane] = static_cast<std::int32_t>(bins + 2 * lane % spare_counters);
        }
      }
      for_each_piece(in, plan.layout, some,
                     [&](const block_source& source, std::int64_t, std::int64_t count) {
                       dispatch(ex.instructions(), [&](auto isa) {
                         count_blocks<decltype(isa)>(source, count, lanes, bins, counts);
                       });
                       pending += count;
                       if (pending >= tuning_of(ex).counted_in_32_bits) {
                         flush();
                       }
                     });
    });
    flush();
  });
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
