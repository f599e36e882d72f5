#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "secateur/mask/mask.hpp"

namespace SECATEUR_NAMESPACE {

/// What one budget asked of its tensors in a round, in the units or weights that its rule counts.
struct budget_report {
  /// The position of its first rule.
  std::size_t rule = 0;
  std::vector<std::string> tensors = {};
  std::int64_t total = 0;
  std::int64_t target = 0;
  /// Differs from the target only for multiples, groups, whole units that are counted in weights,
  /// or units that were pruned already.
  std::int64_t reached = 0;
};

/// What a pruner's round, or its regrowth, did.
struct round_report {
  std::int64_t step = 0;
  std::vector<budget_report> budgets = {};
  /// Of the tensors that have a budget. A shared weight counts once.
  std::int64_t weights = 0;
  std::int64_t pruned = 0;
  /// The weights that came back, in the place of as many others. A step that regrows reports on the
  /// tensors that were due, and has no `budgets`.
  std::int64_t regrown = 0;
};

/// What `masks_for` gives.
template <memory_space Space = host>
struct model_masks {
  /// One for each tensor that the plan prunes. A shared weight has it under its first name.
  std::map<std::string, mask<Space>> masks = {};
  round_report report = {};
};

}  // namespace SECATEUR_NAMESPACE
