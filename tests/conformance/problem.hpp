#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include <secateur/core/unit.hpp>
#include <secateur/prune/budgets.hpp>

#include "support/tensor.hpp"

// A pruning problem as plain data, which the library and the oracle each solve in their own way.

namespace test {

enum class method : std::uint8_t {
  level,
  l1,
  l2,
  fpgm,
  taylor,
  taylor_of_sum,
  given,       ///< The first element of each unit, as scores that the caller supplies.
  own,         ///< The caller's functor w - g, for each element.
  own_summed,  ///< The same, summed over each unit.
};

/// Channels if `axis` is set, blocks if `block` is, else elements.
struct unit_choice {
  int axis = -1;
  extents block = {};
};

struct layer {
  tensor weight;
  tensor gradient;
  unit_choice unit = {};
  flags kept = {};  ///< The mask to tighten.
};

using budget =
    std::variant<sec::sparsity, sec::prune_count, sec::per_row, sec::n_of_m, sec::global>;

struct problem {
  method by;
  std::vector<layer> layers;  ///< One, unless the budget is global.
  budget goal;
  bool tighten = false;
};

}  // namespace test
