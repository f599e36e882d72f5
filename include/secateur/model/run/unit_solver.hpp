#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <span>
#include <tuple>
#include <vector>

#include "secateur/core/executor.hpp"

// Chooses among units that are few enough to sort, such as channels, under every constraint.
//
// Each set loses its units in a fixed order and in bundles of one step, which keep its groups equal
// and its survivors a multiple. Bundles go lowest mean score first. Where no prefix of that order
// has the target's size, a small knapsack trades the bundles around the cut.

namespace SECATEUR_NAMESPACE::detail {

struct scored_units {
  std::vector<double> scores;
  std::vector<bool> pruned;           ///< On entry those that are gone already.
  std::vector<std::int64_t> weights;  ///< What each counts for, if the target is in weights.
  std::int64_t groups = 1;
  std::int64_t step = 1;  ///< A multiple of `groups`.
  count_limits limits;
};

struct unit_bundle {
  double mean;
  std::size_t set;
  std::int64_t first;  ///< Its place in the set's order.
  std::int64_t size;
};

/// The lowest of each group, then the second lowest of each, and so on.
inline std::vector<std::int64_t> order_of_loss(const scored_units& set) {
  const std::int64_t count = std::ssize(set.scores);
  const std::int64_t length = count / set.groups;
  std::vector<std::int64_t> sorted(count);
  std::iota(sorted.begin(), sorted.end(), 0);
  for (auto group = sorted.begin(); group != sorted.end(); group += length) {
    const auto rank = [&](std::int64_t u) {
      return std::tuple(!set.pruned[u], set.pruned[u] ? 0 : set.scores[u], u);
    };
    std::sort(group, group + length,
              [&](std::int64_t a, std::int64_t b) { return rank(a) < rank(b); });
  }
  std::vector<std::int64_t> order(count);
  for (std::int64_t i = 0; i < count; ++i) {
    order[i] = sorted[i % set.groups * length + i / set.groups];
  }
  return order;
}

/// The fewest that a set can lose.
inline std::int64_t first_loss(const scored_units& set, const std::vector<std::int64_t>& order) {
  std::int64_t least = set.limits.least;
  for (std::int64_t i = least; i < std::ssize(order); ++i) {
    least = set.pruned[order[i]] ? i + 1 : least;
  }
  return least + (std::ssize(order) - least) % set.step;
}

/// Which bundles go, so that their sizes come as near as they can to the target, the smaller of two
/// that are as near, with the least total score. The first `cut` fall short, and one more exceeds.
///
/// Among bundles of one size the lowest go first. If the sizes are at most D times their common
/// divisor, some best choice differs from the prefix in at most 2 D bundles: among more, some that
/// were added and some that were dropped have equal sizes, and trading those back costs nothing.
inline std::vector<bool> trade_bundles(const std::vector<unit_bundle>& bundles, std::size_t cut,
                                       std::int64_t shortfall) {
  std::map<std::int64_t, std::vector<std::size_t>, std::greater<>> by_size;
  std::int64_t divisor = 0;
  for (std::size_t b = 0; b < bundles.size(); ++b) {
    by_size[bundles[b].size].push_back(b);
    divisor = std::gcd(divisor, bundles[b].size);
  }
  const std::int64_t largest = by_size.begin()->first;
  const std::int64_t reach = 2 * largest / divisor;

  struct trade {
    double cost = 0;
    std::int64_t changes = 0;
    std::vector<std::int64_t> taken;  ///< Of each size so far.
  };
  std::map<std::int64_t, trade> trades{{0, {}}};  // by what they add to the prefix
  for (auto kind = by_size.begin(); kind != by_size.end(); ++kind) {
    const auto& [size, members] = *kind;
    const std::int64_t usual =
        std::lower_bound(members.begin(), members.end(), cut) - members.begin();
    const auto rest = std::next(kind);
    const std::int64_t repairable = largest + (rest == by_size.end() ? 0 : rest->first * reach);
    std::map<std::int64_t, trade> next;
    for (const auto& [added, before] : trades) {
      for (const std::int64_t way : {1, -1}) {
        trade now = before;
        now.taken.push_back(usual);
        for (std::int64_t& taken = now.taken.back(); std::abs(taken - usual) <= reach;
             ++now.changes) {
          if (const std::int64_t sum = added + (taken - usual) * size;
              std::abs(sum) <= repairable) {
            trade& best = next.try_emplace(sum, now).first->second;
            best = std::tie(now.cost, now.changes) < std::tie(best.cost, best.changes) ? now : best;
          }
          if (taken == (way > 0 ? std::ssize(members) : 0)) {
            break;
          }
          // Scores relative to the cut's lose less to rounding, and ties cost exactly nothing.
          const double mean = bundles[members[way > 0 ? taken++ : --taken]].mean;
          now.cost += mean == bundles[cut].mean
                          ? 0
                          : std::abs(mean - bundles[cut].mean) * static_cast<double>(size);
        }
      }
    }
    trades = std::move(next);
  }

  const auto best =
      std::min_element(trades.begin(), trades.end(), [&](const auto& a, const auto& b) {
        return std::abs(a.first - shortfall) < std::abs(b.first - shortfall);
      });
  std::vector<bool> chosen(bundles.size());
  auto taken = best->second.taken.begin();
  for (const auto& [size, members] : by_size) {
    std::for_each_n(members.begin(), *taken++, [&](std::size_t b) { chosen[b] = true; });
  }
  return chosen;
}

/// Marks the units that go, and returns what they count for. A target in units is met as nearly as
/// the sets allow, or unless it is `final` by the longest prefix within it. One in weights is met
/// by the shortest prefix that reaches it.
inline std::int64_t solve_units(std::span<scored_units> sets, std::int64_t target,
                                bool final = true) {
  std::vector<std::vector<std::int64_t>> orders;
  std::vector<std::int64_t> losses;
  std::vector<unit_bundle> bundles;
  std::int64_t reached = 0;
  for (const scored_units& set : sets) {
    const auto& order = orders.emplace_back(order_of_loss(set));
    const auto size_of_run = [&](std::int64_t first, std::int64_t count) {
      return std::accumulate(order.begin() + first, order.begin() + first + count, std::int64_t{0},
                             [&](std::int64_t sum, std::int64_t unit) {
                               return sum + (set.weights.empty() ? 1 : set.weights[unit]);
                             });
    };
    reached += size_of_run(0, losses.emplace_back(first_loss(set, order)));
    double mean = -std::numeric_limits<double>::infinity();
    for (std::int64_t first = losses.back(); first + set.step <= set.limits.most;
         first += set.step) {
      double sum = 0;
      for (std::int64_t i = first; i < first + set.step; ++i) {
        sum += set.scores[order[i]];
      }
      mean = std::max(mean, sum / static_cast<double>(set.step));  // whatever the rounding
      bundles.push_back({mean, losses.size() - 1, first, size_of_run(first, set.step)});
    }
  }
  std::sort(bundles.begin(), bundles.end(), [](const unit_bundle& a, const unit_bundle& b) {
    return std::tie(a.mean, a.set, a.first) < std::tie(b.mean, b.set, b.first);
  });

  std::size_t cut = 0;
  std::int64_t prefix = reached;
  for (; cut < bundles.size() && prefix < target; ++cut) {
    prefix += bundles[cut].size;
  }
  std::vector<bool> chosen(cut, true);
  if (cut > 0 && prefix > target && sets[0].weights.empty()) {
    chosen = final ? trade_bundles(bundles, cut - 1, target - (prefix - bundles[cut - 1].size))
                   : std::vector<bool>(cut - 1, true);
  }
  for (std::size_t b = 0; b < chosen.size(); ++b) {
    losses[bundles[b].set] += chosen[b] ? sets[bundles[b].set].step : 0;
    reached += chosen[b] ? bundles[b].size : 0;
  }
  for (std::size_t s = 0; s < sets.size(); ++s) {
    std::for_each_n(orders[s].begin(), losses[s],
                    [&](std::int64_t u) { sets[s].pruned[u] = true; });
  }
  return reached;
}

/// A round on the way to `target`, under the floors of `limits`. Nothing is ever revived, so no set
/// may lose more now than it would if this round were the last; that keeps the target within reach.
inline std::int64_t solve_part_way(std::vector<scored_units>& sets, std::int64_t target,
                                   std::span<const count_limits> limits, std::int64_t now) {
  std::vector<scored_units> at_end = sets;
  solve_units(at_end, target);
  for (std::size_t s = 0; s < sets.size(); ++s) {
    sets[s].limits = {limits[s].least,
                      std::count(at_end[s].pruned.begin(), at_end[s].pruned.end(), true)};
  }
  return solve_units(sets, now, false);
}

}  // namespace SECATEUR_NAMESPACE::detail
