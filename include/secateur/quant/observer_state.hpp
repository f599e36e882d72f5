#pragma once

#include <cstdint>

#include "secateur/quant/statistics.hpp"

namespace SECATEUR_NAMESPACE {

/// All that an observer has learnt, as plain tensors and numbers to save. With the same policy,
/// grid and unit, `restore` continues from it exactly. Views that a policy does not use are empty.
template <memory_space Space = host>
struct observer_state {
  /// [units, 2]: low and high, or +inf and -inf for a unit that has had no value.
  tensor_view<const float, Space> ranges{nullptr, {0, 2}};
  /// [units, 2]: what a search of groups or blocks chose, in the same form.
  tensor_view<const float, Space> chosen_ranges{nullptr, {0, 2}};
  /// [units, 2 * bins]: the counts of `histogram_view`.
  tensor_view<const std::int64_t, Space> counts{nullptr, {0, 0}};
  std::int64_t batches = 0;
  std::int64_t non_finite = 0;
  bool frozen = false;
};

namespace detail {

template <class Space>
observer_state<Space> views_of(const statistics& held, Space space) {
  const auto ends = [&](const value_range* ranges, std::int64_t count) {
    return tensor_view{space, reinterpret_cast<const float*>(ranges), {count, 2}};
  };
  return {ends(held.ranges(), held.units),
          ends(held.chosen(), held.chooses ? held.units : 0),
          {space, held.counts(0), {held.bins > 0 ? held.units : 0, 2 * held.bins}}};
}

struct damaged_unit {
  std::int64_t unit;

  [[noreturn]] void raise() const {
    fail("the saved state of unit ", unit,
         " is damaged: its range is not finite and ordered, or its counts do not match the range");
  }
};

template <class Space>
struct check_saved_unit {
  observer_state<Space> saved;
  int bins;

  SECATEUR_HD static bool is_damaged(value_range range) {
    const value_range none;
    return is_finite(range.low) && is_finite(range.high)
               ? range.empty()
               : range.low != none.low || range.high != none.high;
  }

  [[nodiscard]] SECATEUR_HD static damaged_unit report(std::int64_t unit) { return {unit}; }

  [[nodiscard]] SECATEUR_HD bool is_bad(std::int64_t unit) const {
    const value_range seen{saved.ranges(unit, 0), saved.ranges(unit, 1)};
    if (is_damaged(seen) ||
        (saved.chosen_ranges.size() > 0 &&
         is_damaged({saved.chosen_ranges(unit, 0), saved.chosen_ranges(unit, 1)}))) {
      return true;
    }
    if (bins == 0) {
      return false;
    }
    // The lowest and the highest value were counted, and nothing beyond them.
    const histogram_view extent(nullptr, bins, seen);
    const int first = extent.first_bin();
    const int last = extent.last_bin();
    std::int64_t room = std::int64_t{1} << 62;
    for (int bin = -bins; bin < bins; ++bin) {
      const std::int64_t count = saved.counts(unit, bins + bin);
      const bool at_end = !seen.empty() && (bin == first || bin == last);
      if (count < (at_end ? 1 : 0) || count > (bin < first || bin > last ? 0 : room)) {
        return true;
      }
      room -= count;
    }
    return false;
  }
};

template <class Space>
struct restore_unit {
  observer_state<Space> saved;
  statistics held;

  SECATEUR_HD void operator()(std::int64_t unit) const {
    held.ranges()[unit] = {saved.ranges(unit, 0), saved.ranges(unit, 1)};
    if (held.chooses) {
      held.chosen()[unit] = {saved.chosen_ranges(unit, 0), saved.chosen_ranges(unit, 1)};
    }
    for (int bin = 0; bin < 2 * held.bins; ++bin) {
      held.counts(unit)[bin] = saved.counts(unit, bin);
    }
  }
};

inline namespace SECATEUR_BASELINE {

template <class Executor, class Space>
void restore_statistics(Executor& ex, const observer_state<Space>& saved, const statistics& held) {
  using ops = backend<Executor>;
  const auto require_shape = [](const char* name, const layout& given, const layout& own) {
    if (given.shape() != own.shape() && given.size() + own.size() > 0) {
      fail("the saved ", name, " have shape ", given.shape(), " but this observer's have shape ",
           own.shape());
    }
  };
  const observer_state<Space> own = views_of(held, ex.space());
  require_shape("ranges", saved.ranges, own.ranges);
  require_shape("chosen ranges", saved.chosen_ranges, own.chosen_ranges);
  require_shape("counts", saved.counts, own.counts);
  if (saved.batches < 0 || saved.non_finite < 0) {
    fail("the saved state counts ", saved.batches, " batches and ", saved.non_finite,
         " non-finite values; neither can be negative");
  }
  ops::require_reachable(ex, saved.ranges, saved.chosen_ranges, saved.counts);
  ops::require_none(ex, held.units, check_saved_unit<Space>{saved, held.bins});
  ex.wait();
  ops::for_each(ex, held.units, 4 + held.bins, restore_unit<Space>{saved, held});
  ops::write_value(ex, saved.non_finite, held.non_finite());
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
