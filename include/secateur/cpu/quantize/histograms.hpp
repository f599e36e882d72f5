#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <limits>
#include <mutex>
#include <utility>

#include "secateur/core/callback.hpp"
#include "secateur/cpu/quantize/bin_tables.hpp"
#include "secateur/cpu/quantize/pattern_counts.hpp"
#include "secateur/cpu/quantize/ranges.hpp"
#include "secateur/cpu/score/evaluate.hpp"

// What searching observers need: the counts of large units, and the values of small ones.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The arguments of the primitive `count_bins` that say where results go.
struct bin_targets {
  callback<void(std::int64_t)> cover;
  const value_range* ranges;
  int bins;
  std::int64_t* totals;
  value_range* batch;
};

/// What the workers on a lone unit share.
struct shared_bins {
  const bin_targets& to;
  std::int64_t non_finite = 0;
  std::mutex guard = {};
};

/// One worker's part of a lone unit, which needs only one read. It hands in its counts when values
/// outgrow their bins. Bins only ever merge, so the totals are those that the last would have
/// given.
class growing_bins {
 public:
  growing_bins(instruction_set set, std::uint32_t* counts, shared_bins& all)
      : tables(set, counts, 1, all.to.bins), all_(all) {}

  /// Makes the tables fit values that are about to be counted.
  void expect(value_range range, std::int64_t non_finite, std::int64_t most_pending) {
    seen_ = seen_.joined(range);
    non_finite_ += non_finite;
    if (bin_exponent(seen_, all_.to.bins) > exponent_ || tables.pending() >= most_pending) {
      hand_in();
    }
  }

  void hand_in() {
    const std::lock_guard lock(all_.guard);
    const bin_targets& to = all_.to;
    *to.batch = to.batch->joined(seen_);
    all_.non_finite += std::exchange(non_finite_, 0);
    to.cover(0);
    const int before = std::exchange(exponent_, bin_exponent(*to.ranges, to.bins));
    tables.move_to(to.totals, std::min(exponent_ - before, 30));
    tables.aim(to.ranges, 1, 64);
  }

  bin_tables tables;

 private:
  shared_bins& all_;
  value_range seen_;
  std::int64_t non_finite_ = 0;
  int exponent_ = std::numeric_limits<std::int16_t>::min();
};

/// Calls `visit(piece, count)` on the elements [first, last), where `first` starts a block.
template <class Visitor>
void for_each_stretch(const masked_input<host>& in, std::int64_t first, std::int64_t last,
                      const Visitor& visit) {
  tile_reader reader(in.values, kept_of(in));
  const std::int64_t longest = in.values.is_contiguous() ? 8 * tile_size : tile_size;
  while (first < last) {
    const std::int64_t left = last - first;
    const std::int64_t count = left > tile_size ? std::min(longest, left / 64 * 64) : left;
    visit(reader.read(first, count), count);
    first += count;
  }
}

/// Counting a piece fetches the next, so its range is found in the cache.
inline void count_by_value(cpu& ex, const masked_input<host>& in, work_split work,
                           shared_bins& all) {
  const std::int64_t room = bin_tables::room(1, all.to.bins);
  scratch_scope scratch(ex);
  auto* const counts = scratch.take<std::uint32_t>(work.workers * room);
  parallel_for(ex, work, [&](int worker, std::int64_t first, std::int64_t last) {
    growing_bins own(ex.instructions(), counts + worker * room, all);
    const auto count_piece = [&](block_source piece, std::int64_t count) {
      std::int64_t bad = 0;
      const value_range range = range_of_piece(ex.instructions(), piece, count, bad);
      own.expect(range, bad, tuning_of(ex).counted_in_32_bits);
      piece.ahead = count * size_of(piece.type);
      bad == 0 ? own.tables.count<true>(piece, count) : own.tables.count(piece, count);
    };
    for_each_stretch(in, first * 64, std::min(in.values.size(), last * 64), count_piece);
    own.hand_in();
  });
}

/// For 16-bit types. Its tables are slow to empty, so each worker takes all its work in one call.
inline void count_by_pattern(cpu& ex, const masked_input<host>& in, int workers, shared_bins& all) {
  const std::int64_t size = in.values.size();
  const std::int64_t share = round_up(4 * tuning_of(ex).task_elements, 64);
  const std::int64_t room = pattern_counts::room + bin_tables::room(1, all.to.bins);
  scratch_scope scratch(ex);
  auto* const counts = scratch.take<std::uint32_t>(workers * room);
  std::atomic<std::int64_t> next = 0;
  parallel_for(ex, {ex, workers, size / workers}, [&](int worker, std::int64_t, std::int64_t) {
    if (next >= size) {
      return;
    }
    pattern_counts patterns(ex.instructions(), in.values.dtype(), counts + worker * room);
    growing_bins own(ex.instructions(), counts + worker * room + pattern_counts::room, all);
    const auto hand_in = [&] {
      patterns.empty_into([&](value_range range, std::int64_t bad) { own.expect(range, bad, 0); },
                          [&](float value, std::uint32_t times) { own.tables.add(value, times); });
      own.hand_in();
    };
    for (std::int64_t first = next.fetch_add(share); first < size; first = next.fetch_add(share)) {
      for_each_stretch(
          in, first, std::min(size, first + share),
          [&](const block_source& piece, std::int64_t n) { patterns.count(piece, n); });
      if (patterns.pending() >= std::max(tuning_of(ex).counted_in_32_bits, 16 * share)) {
        hand_in();
      }
    }
    hand_in();
  });
}

inline std::int64_t count_whole(cpu& ex, const masked_input<host>& in, const bin_targets& to) {
  const work_split work(ex, ceil_div(in.values.size(), 64), 64);
  *to.batch = {};
  shared_bins all{to};
  if (size_of(in.values.dtype()) == 2 &&
      in.values.size() / work.workers >= 64 * tuning_of(ex).task_elements) {
    count_by_pattern(ex, in, work.workers, all);
  } else {
    count_by_value(ex, in, work, all);
  }
  return all.non_finite;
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
