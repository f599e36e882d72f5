#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "conformance/problem.hpp"

// The contract, computed slowly: coordinates by counting, scores in float64, order by stable sort.

namespace test {

struct unit_map {
  unit_map(const extents& shape, const unit_choice& unit);

  [[nodiscard]] std::int64_t count() const { return product(grid); }

  extents grid;
  std::vector<std::int64_t> unit_of;
  bool single_elements = true;
};

struct reference_score {
  double value = 0;
  double tolerance = 0;  ///< How far the library's may lie from it.
};

/// With `masked`, elements that `one.kept` prunes read as 0.
std::vector<reference_score> reference_scores(method by, const layer& one, bool masked = false);

/// What is wrong with these masks, or nothing. Masks may differ from the stable sort's only among
/// units whose scores lie within their tolerance of each other.
std::string fault_in(const problem& task, const std::vector<flags>& masks);

}  // namespace test
