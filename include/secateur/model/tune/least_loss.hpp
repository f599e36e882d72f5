#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <tuple>
#include <utility>
#include <vector>

#include "secateur/core/error.hpp"

namespace SECATEUR_NAMESPACE {

/// One way to compress a layer: what it then costs, in any measure, and the loss that it adds.
struct layer_option {
  std::int64_t cost = 0;
  double loss = 0;
};

/// What `least_loss` chose, with the sums of those options' costs and losses.
struct option_choice {
  /// For each layer, the position of its option.
  std::vector<std::size_t> options = {};
  std::int64_t cost = 0;
  double loss = 0;
  /// False if there were too many near ties to rule out a better choice.
  bool is_least = true;
};

namespace detail {

using option_table = std::vector<std::vector<layer_option>>;

/// The best choice if cost had this price and no limit.
inline option_choice choice_at_price(const option_table& layers, double price) {
  option_choice made;
  for (const std::vector<layer_option>& options : layers) {
    const auto best = std::min_element(options.begin(), options.end(), [&](auto a, auto b) {
      const double gain = (b.loss - a.loss) + price * static_cast<double>(b.cost - a.cost);
      return a.cost == b.cost ? a.loss < b.loss : gain > 0 || (gain == 0 && a.cost < b.cost);
    });
    made.options.push_back(static_cast<std::size_t>(best - options.begin()));
    made.cost += best->cost;
    made.loss += best->loss;
  }
  return made;
}

/// The lowest price, to within rounding, at which that choice meets the budget.
inline double clearing_price(const option_table& layers, std::int64_t budget) {
  double low = 0;
  double high = 1e-200;
  while (choice_at_price(layers, high).cost > budget) {
    low = std::exchange(high, high * 16);
  }
  for (int halving = 0; halving < 56; ++halving) {
    const double price = (low + high) / 2;
    (choice_at_price(layers, price).cost > budget ? low : high) = price;
  }
  return high;
}

/// A choice for the layers so far.
struct partial_choice {
  std::int64_t cost = 0;
  double loss = 0;
  /// How much worse it is at the clearing price than the best choice at that price.
  double regret = 0;
  std::uint32_t earlier = 0;
  std::uint32_t option = 0;
};

inline constexpr std::size_t most_partial_choices = 1U << 14U;

/// Leaves those that no cheaper one matches. Returns false if it had to drop some of them too.
inline bool keep_frontier(std::vector<partial_choice>& all) {
  std::sort(all.begin(), all.end(), [](const auto& a, const auto& b) {
    return std::tie(a.cost, a.loss, a.earlier, a.option) <
           std::tie(b.cost, b.loss, b.earlier, b.option);
  });
  std::size_t kept = 0;
  for (const partial_choice& one : all) {
    if (kept == 0 || one.loss < all[kept - 1].loss) {
      all[kept++] = one;
    }
  }
  all.resize(kept);
  if (kept > most_partial_choices) {
    std::sort(all.begin(), all.end(), [](const auto& a, const auto& b) {
      return std::tie(a.regret, a.cost) < std::tie(b.regret, b.cost);
    });
    all.resize(most_partial_choices);
  }
  return kept <= most_partial_choices;
}

/// The least cost of each layer and those after it.
inline std::vector<std::int64_t> checked_least_costs(const option_table& layers) {
  std::vector<std::int64_t> least(layers.size() + 1);
  const std::int64_t most = std::numeric_limits<std::int64_t>::max() / std::ssize(least);
  for (std::size_t i = layers.size(); i-- > 0;) {
    if (layers[i].empty()) {
      fail("least_loss: layer ", i, " has no option");
    }
    least[i] = most;
    for (const layer_option& one : layers[i]) {
      const bool is_usable = std::abs(one.loss) <= 1e200;
      if (one.cost < 0 || one.cost > most || !is_usable) {
        fail("least_loss: an option of layer ", i, " cannot have cost ", one.cost, " and loss ",
             one.loss);
      }
      least[i] = std::min(least[i], one.cost);
    }
    least[i] += least[i + 1];
  }
  return least;
}

}  // namespace detail

/// One option for each layer, with costs that add up to `budget` at most and the least sum of
/// losses. An error if the cheapest options exceed the budget.
///
/// A price on cost gives a good choice, and a bound on how far from it a better one can stray.
/// Dynamic programming then tries all that are within the bound.
[[nodiscard]] inline option_choice least_loss(const std::vector<std::vector<layer_option>>& layers,
                                              std::int64_t budget) {
  const std::vector<std::int64_t> least = detail::checked_least_costs(layers);
  if (least[0] > budget) {
    detail::fail("the budget is ", budget, ", but the cheapest options cost ", least[0]);
  }
  const double price = detail::clearing_price(layers, budget);
  option_choice best = detail::choice_at_price(layers, price);
  const double most_regret = price * static_cast<double>(budget - best.cost);

  std::vector<std::vector<detail::partial_choice>> stages(1);
  stages[0].emplace_back();
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const layer_option& usual = layers[i][best.options[i]];
    std::vector<detail::partial_choice> next;
    for (std::uint32_t o = 0; o < layers[i].size(); ++o) {
      const layer_option& own = layers[i][o];
      const double regret =
          (own.loss - usual.loss) + price * static_cast<double>(own.cost - usual.cost);
      for (std::uint32_t e = 0; e < stages[i].size(); ++e) {
        const detail::partial_choice& from = stages[i][e];
        if (from.regret + regret <= most_regret && from.cost + own.cost + least[i + 1] <= budget) {
          next.push_back({from.cost + own.cost, from.loss + own.loss, from.regret + regret, e, o});
        }
      }
    }
    best.is_least = detail::keep_frontier(next) && best.is_least;
    stages.emplace_back(next.begin(), next.end());
  }

  const auto found = std::min_element(stages.back().begin(), stages.back().end(),
                                      [](const auto& a, const auto& b) { return a.loss < b.loss; });
  if (found != stages.back().end() && found->loss < best.loss) {
    best.cost = found->cost;
    best.loss = found->loss;
    const detail::partial_choice* at = &*found;
    for (std::size_t i = layers.size(); i-- > 0; at = &stages[i][at->earlier]) {
      best.options[i] = at->option;
    }
  }
  return best;
}

}  // namespace SECATEUR_NAMESPACE
