#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <vector>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// For each column of a square matrix of finite gains, its row in the matching with the largest
/// sum. Rows join one by one, each along a shortest augmenting path (Jonker and Volgenant, 1987).
inline std::vector<std::size_t> best_matching(const std::vector<double>& gains, std::size_t size) {
  const std::size_t none = size;
  std::vector<std::size_t> row_of(size, none);
  std::vector<double> prices(size);  // each matched row has its best column at these prices
  std::vector<double> distances(size);
  std::vector<std::size_t> reached_from(size);
  std::vector<char> is_settled(size);
  const auto worth = [&](std::size_t row, std::size_t column) {
    return gains[row * size + column] - prices[column];
  };
  for (std::size_t joining = 0; joining < size; ++joining) {
    std::fill(distances.begin(), distances.end(), std::numeric_limits<double>::infinity());
    std::fill(is_settled.begin(), is_settled.end(), 0);
    std::size_t at = none;
    for (std::size_t row = joining; row != none; row = row_of[at]) {
      const double start = at == none ? 0 : distances[at] + worth(row, at);
      std::size_t nearest = none;
      for (std::size_t column = 0; column < size; ++column) {
        if (is_settled[column] != 0) {
          continue;
        }
        if (const double distance = start - worth(row, column); distance < distances[column]) {
          distances[column] = distance;
          reached_from[column] = at;
        }
        nearest = nearest == none || distances[column] < distances[nearest] ? column : nearest;
      }
      at = nearest;
      is_settled[at] = 1;
    }
    for (std::size_t column = 0; column < size; ++column) {
      prices[column] += is_settled[column] != 0 ? distances[at] - distances[column] : 0;
    }
    for (; at != none; at = reached_from[at]) {
      row_of[at] = reached_from[at] == none ? joining : row_of[reached_from[at]];
    }
  }
  return row_of;
}

}  // namespace SECATEUR_NAMESPACE::detail
