#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "secateur/mask/masked.hpp"
#include "secateur/quant/entropy.hpp"
#include "secateur/quant/params.hpp"
#include "secateur/quant/policies.hpp"

// What an observer holds, and the steps on it that every executor runs for each unit.

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class Policy>
concept searches_values = requires(const Policy& policy, const value_sample& sample,
                                   const range_fit& fit) { policy.choose(sample, fit); };

/// A user's policy gets the samples that it was written for, on one thread.
template <class Policy>
concept searches_in_team =
    std::same_as<Policy, percentile> || std::same_as<Policy, mse> || std::same_as<Policy, entropy>;

/// One buffer: the count of non-finite values, each unit's range, then its chosen range or bins.
struct statistics {
  [[nodiscard]] std::size_t bytes() const {
    return static_cast<std::size_t>(1 + units * (1 + (chooses ? 1 : 0) + 2 * bins)) * 8;
  }

  [[nodiscard]] SECATEUR_HD std::int64_t* non_finite() const {
    return static_cast<std::int64_t*>(data);
  }
  [[nodiscard]] SECATEUR_HD value_range* ranges() const {
    return reinterpret_cast<value_range*>(non_finite() + 1);
  }
  [[nodiscard]] SECATEUR_HD value_range* chosen() const { return ranges() + units; }
  [[nodiscard]] SECATEUR_HD std::int64_t* counts(std::int64_t unit) const {
    return non_finite() + 1 + units + unit * 2 * bins;
  }

  /// Takes in a range, and widens the bins to cover it. Returns how much narrower its own are.
  SECATEUR_HD int cover(std::int64_t unit, value_range more) const {  // NOLINT(*-nodiscard)
    const value_range before = ranges()[unit];
    ranges()[unit] = before.joined(more);
    if (bins == 0) {
      return 0;
    }
    const int exponent = bin_exponent(ranges()[unit], bins);
    const int shift = at_most(exponent - bin_exponent(before, bins), 30);
    std::int64_t* const middle = counts(unit) + bins;
    for (int bin = 1; shift > 0 && !before.empty() && bin < bins; ++bin) {
      middle[bin >> shift] += middle[bin];
      middle[-1 - (bin >> shift)] += middle[-1 - bin];
      middle[bin] = middle[-1 - bin] = 0;
    }
    return at_most(exponent - bin_exponent(more, bins), 30);
  }

  void* data;
  std::int64_t units;
  int bins;      ///< 0 if there is no histogram.
  bool chooses;  ///< Whether a policy searches each batch's values.
};

struct clear_ranges {
  statistics held;

  SECATEUR_HD void operator()(std::int64_t unit) const {
    held.ranges()[unit] = {};
    if (held.chooses) {
      held.chosen()[unit] = {};
    }
  }
};

/// Gives each unit the range that leads to its scale and zero point.
struct assume_range {
  statistics held;
  scale_table table;

  SECATEUR_HD void operator()(std::int64_t unit) const {
    const unit_scale scale = table.columns()[unit];
    const float steps = table.grid.highest() - table.grid.lowest();
    const float first =
        table.grid.is_symmetric() ? -steps / 2 : table.grid.lowest() - scale.zero_point;
    held.ranges()[unit] = {saturate_to_float(double{first} * scale.step),
                           saturate_to_float(double{first + steps} * scale.step)};
    if (held.chooses) {
      held.chosen()[unit] = held.ranges()[unit];
    }
  }
};

struct add_count {
  std::int64_t* total;
  const std::int64_t* more;

  SECATEUR_HD void operator()(std::int64_t /*index*/) const { *total += *more; }
};

/// Writes the observer's next ranges over the batch's or, if `Direct`, over its own.
template <class Policy, bool Direct = false>
struct next_range {
  Policy policy;
  value_range* held;
  value_range* batch;

  SECATEUR_HD void operator()(std::int64_t unit) const {
    const value_range before = held[unit];
    const value_range more = batch[unit];
    (Direct ? held : batch)[unit] = before.empty() ? more
                                    : more.empty() ? before
                                                   : policy.update(before, more);
  }
};

struct cover_batch {
  statistics held;
  const value_range* batch;
  const value_range* chosen;

  SECATEUR_HD void operator()(std::int64_t unit) const {
    held.cover(unit, batch[unit]);
    if (held.chooses) {
      held.chosen()[unit] = held.chosen()[unit].joined(chosen[unit]);
    }
  }
};

template <class Policy>
struct choose_from_values {
  static constexpr bool takes_team = searches_in_team<Policy>;

  Policy policy;
  any_grid grid;
  const value_range* batch;
  const value_range* whole_batch;
  value_range* chosen;

  SECATEUR_HD void operator()(std::int64_t unit, const float* values, std::int64_t count) const {
    const range_fit fit(grid, tensor_scale_for(grid, *whole_batch));
    chosen[unit] =
        count == 0 ? value_range{} : policy.choose(value_sample(values, count, batch[unit]), fit);
  }

  template <class Team>
  SECATEUR_HD void operator()(std::int64_t unit, const float* values, std::int64_t count,
                              Team& team) const {
    const range_fit fit(grid, tensor_scale_for(grid, *whole_batch));
    const value_sample own(values, count, batch[unit]);
    const team_values<Team> all{own, team};
    const value_range range = all.count() == 0 ? value_range{} : policy.choose(all, fit);
    if (team.rank() == 0) {
      chosen[unit] = range;
    }
  }
};

struct merge_unit {
  statistics held;
  statistics other;

  SECATEUR_HD void operator()(std::int64_t unit) const {
    const int shift = held.cover(unit, other.ranges()[unit]);
    if (held.chooses) {
      held.chosen()[unit] = held.chosen()[unit].joined(other.chosen()[unit]);
    }
    for (int bin = -held.bins; bin < held.bins; ++bin) {
      held.counts(unit)[held.bins + (bin >> shift)] += other.counts(unit)[held.bins + bin];
    }
  }
};

struct store_tensor_scale {
  scale_table table;
  const value_range* whole;

  SECATEUR_HD void operator()(std::int64_t /*index*/) const {
    table.data[0] = tensor_scale_for(table.grid, *whole);
  }
};

template <class Policy>
struct choose_from_histogram {
  static constexpr bool takes_team = searches_in_team<Policy>;

  Policy policy;
  statistics held;
  any_grid grid;
  const value_range* whole;
  value_range* chosen;

  SECATEUR_HD void operator()(std::int64_t unit) const {
    const value_range seen = held.ranges()[unit];
    const range_fit fit(grid, tensor_scale_for(grid, *whole));
    chosen[unit] = seen.magnitude() == 0
                       ? seen
                       : policy.choose(histogram_view(held.counts(unit), held.bins, seen), fit);
  }

  template <class Team>
  SECATEUR_HD void operator()(std::int64_t unit, Team& team) const {
    const value_range seen = held.ranges()[unit];
    const range_fit fit(grid, tensor_scale_for(grid, *whole));
    const histogram_view histogram(held.counts(unit), held.bins, seen);
    const value_range range =
        seen.magnitude() == 0 ? seen : policy.choose(team_histogram<Team>{histogram, team}, fit);
    if (team.rank() == 0) {
      chosen[unit] = range;
    }
  }
};

struct store_fitted_scale {
  scale_table table;
  const value_range* chosen;

  SECATEUR_HD void operator()(std::int64_t unit) const {
    table.set(unit, fit_scale(table.grid, chosen[unit], table.data[0]), table.data[0]);
  }
};

inline namespace SECATEUR_BASELINE {

/// A range as wide as the widest, if the grid has a use for it.
template <class Executor>
void find_range_of_all(Executor& ex, const any_grid& grid, const value_range* ranges,
                       std::int64_t units, value_range* whole) {
  backend<Executor>::find_widest(ex, ranges, has_tensor_scale(grid) ? units : 0, whole);
}

/// Adds a batch that is not empty. Whatever can fail comes before the first change.
template <class Executor, class Policy, class Space>
void observe(Executor& ex, const Policy& policy, const any_grid& grid, const statistics& held,
             const masked_input<Space>& input, const tiling& units) {
  using ops = backend<Executor>;
  typename ops::scratch scratch(ex);
  auto* const batch = scratch.template take<value_range>(held.units);
  auto* const non_finite = scratch.template take<std::int64_t>(1);
  if constexpr (range_policy<Policy>) {
    // A user's policy may throw, so its results wait until all are there.
    constexpr bool direct = std::same_as<Policy, min_max> || std::same_as<Policy, moving_average>;
    ops::find_ranges(ex, input, units, batch, non_finite);
    ops::for_each(ex, held.units, 4, next_range<Policy, direct>{policy, held.ranges(), batch});
    if constexpr (!direct) {
      ops::copy_bytes(ex, batch, static_cast<std::size_t>(held.units) * sizeof(value_range),
                      held.ranges());
    }
  } else if (!held.chooses) {
    ops::count_bins(ex, input, units, cover_batch{held, batch, nullptr}, held.ranges(), held.bins,
                    held.counts(0), batch, non_finite);
  } else if constexpr (searches_values<Policy>) {
    ops::find_ranges(ex, input, units, batch, non_finite);
    auto* const chosen = scratch.template take<value_range>(held.units);
    auto* const whole = scratch.template take<value_range>(1);
    find_range_of_all(ex, grid, batch, held.units, whole);
    ops::for_each_sample(ex, input, units,
                         choose_from_values<Policy>{policy, grid, batch, whole, chosen});
    ops::for_each(ex, held.units, 4, cover_batch{held, batch, chosen});
  }
  ops::for_each(ex, 1, 1, add_count{held.non_finite(), non_finite});
}

/// Takes all its scratch before it calls `prepare`, so that nothing is allocated after that.
template <class Executor, class Policy, class Prepare>
void fit_table(Executor& ex, const Policy& policy, const statistics& held, const scale_table& table,
               const Prepare& prepare) {
  using ops = backend<Executor>;
  typename ops::scratch scratch(ex);
  auto* const whole = scratch.template take<value_range>(1 + (held.bins > 0 ? held.units : 0));
  prepare();
  find_range_of_all(ex, table.grid, held.ranges(), held.units, whole);
  const value_range* chosen = held.chooses ? held.chosen() : held.ranges();
  if constexpr (searches<Policy>) {
    if (!held.chooses) {
      ops::for_each(ex, held.units, 64 * held.bins,
                    choose_from_histogram<Policy>{policy, held, table.grid, whole, whole + 1});
      chosen = whole + 1;
    }
  }
  ops::for_each(ex, 1, 1, store_tensor_scale{table, whole});
  ops::for_each(ex, held.units, 16, store_fitted_scale{table, chosen});
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
