#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "secateur/distributed/digit_search.hpp"
#include "secateur/prune/selection.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Prunes `count` units of many tensors, each within its limits, which must allow that count. The
/// units are the lowest that the limits leave.
struct limited_count {
  std::int64_t count;
  std::span<const count_limits> limits;
  /// Set if the tensors are spread over ranks. The counts are then those of the whole.
  const rank_slices* slices = nullptr;
};

/// Prunes `count` units of each row, in each of `layers` parts of one tensor that are split alike.
struct row_count {
  axis_split rows;
  std::int64_t layers;
  std::int64_t count;
};

inline namespace SECATEUR_BASELINE {

template <class Executor, class Criteria>
void choose_units(Executor& ex, Criteria criteria, std::int64_t /*tensors*/,
                  const row_count& budget, const selection_bits* bits) {
  if (bits->units > 0) {
    backend<Executor>::select_in_rows(ex, field_of(*criteria), *bits, budget.rows, budget.count,
                                      budget.layers);
  }
}

/// The number of clear bits among the first `size`, in the executor's space.
template <class Executor>
std::int64_t count_clear(Executor& ex, const std::uint64_t* words, std::int64_t size) {
  return secateur::count_pruned(ex, mask_view{ex.space(), words, mask_bytes(size), shape{size}});
}

/// Prunes a prefix of the order and compares each tensor's part with its limits. If the parts, held
/// to their limits, come to too few, the true prefix is longer, so tensors that are over stay over;
/// and likewise for too many. Those are settled, and the rest ranked again (Bitran and Hax, 1981).
template <class Executor, class Criteria>
void choose_units(Executor& ex, Criteria criteria, std::int64_t tensors,
                  const limited_count& budget, const selection_bits* bits) {
  const auto select = [&](std::span<const std::int64_t> among, std::int64_t k,
                          const count_limits* limits) {
    std::vector<selection_bits> own;
    for (const std::int64_t t : among) {
      own.push_back(bits[t]);
    }
    const auto field_at = [&](std::int64_t i) -> const auto& {
      return field_of(criteria[among[i]]);
    };
    if (const rank_slices* const slices = budget.slices) {
      std::vector<unit_places> places;
      for (const std::int64_t t : among) {
        places.push_back(slices->places[t]);
      }
      backend<Executor>::count_digits(ex, std::ssize(among), field_at, own.data(), places.data(),
                                      [&](int key_bits, const auto& count) {
                                        k = own_share(slices->ranks, k, key_bits, slices->positions,
                                                      count);
                                      });
      limits = nullptr;
    }
    backend<Executor>::select_lowest(ex, std::ssize(among), field_at, own.data(), k, limits);
  };

  std::vector<std::int64_t> open(tensors);
  std::iota(open.begin(), open.end(), 0);
  bool limited = false;
  for (const std::int64_t t : open) {
    const std::int64_t units = budget.slices ? budget.slices->whole_units[t] : bits[t].units;
    limited = limited || budget.limits[t].least > 0 || budget.limits[t].most < units;
  }
  std::int64_t k = budget.count;
  select(open, k, limited ? budget.limits.data() : nullptr);
  for (std::vector<std::int64_t> counts(tensors); limited; select(open, k, nullptr)) {
    std::fill(counts.begin(), counts.end(), 0);
    for (const std::int64_t t : open) {
      counts[t] = count_clear(ex, bits[t].result, bits[t].units);
    }
    if (budget.slices) {
      budget.slices->ranks.sum(std::span(counts));
    }
    std::int64_t excess = -k;
    for (const std::int64_t t : open) {
      excess += budget.limits[t].clamp(counts[t]);
    }
    std::vector<std::int64_t> still_open;
    for (const std::int64_t t : open) {
      const std::int64_t held = budget.limits[t].clamp(counts[t]);
      if ((held < counts[t] && excess <= 0) || (held > counts[t] && excess >= 0)) {
        select({&t, 1}, held, nullptr);
        k -= held;
      } else {
        still_open.push_back(t);
      }
    }
    if (excess == 0) {
      return;
    }
    open = std::move(still_open);
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
