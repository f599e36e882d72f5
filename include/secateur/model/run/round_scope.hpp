#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "secateur/model/plan/plan.hpp"

// The part of a plan that one round carries out.

namespace SECATEUR_NAMESPACE::detail {

struct round_scope {
  std::vector<const pool*> pools;
  /// For each tensor of the plan, whether the round needs it.
  std::vector<bool> tensors;
};

/// Nobody corrects the weights after such a round, so it refuses a rule that asks for that.
inline round_scope whole_scope(const plan& planned) {
  round_scope scope{{}, std::vector<bool>(planned.tensors.size(), true)};
  for (const pool& one : planned.pools) {
    scope.pools.push_back(&one);
    for (const unit_set& set : one.sets) {
      for (const std::size_t t : set.scored) {
        if (planned.tensors[t].correct != correct_by::none) {
          refuse_correction(planned.tensors[t]);
        }
      }
    }
  }
  return scope;
}

/// The pools of the named tensors. Those that a set's units couple come with it, but sets that
/// share a budget must all be named.
inline round_scope scope_of(const plan& planned, const std::vector<std::string>& names) {
  std::vector<bool> is_named(planned.tensors.size());
  for (const std::string& name : names) {
    const tensor_plan& tensor = planned.tensors[planned.position(name)];
    if (!tensor.pruned_in) {
      fail("the recipe gives ", named(name), " no mask");
    }
    is_named[tensor.owner] = true;
  }
  const auto has_name = [&](const unit_set& set) {
    const auto test = [&](std::size_t t) -> bool { return is_named[t]; };
    return std::any_of(set.scored.begin(), set.scored.end(), test) ||
           std::any_of(set.followers.begin(), set.followers.end(), test);
  };
  round_scope scope{{}, std::vector<bool>(planned.tensors.size())};
  for (const pool& one : planned.pools) {
    const auto first = std::find_if(one.sets.begin(), one.sets.end(), has_name);
    if (first == one.sets.end()) {
      continue;
    }
    scope.pools.push_back(&one);
    for (const unit_set& set : one.sets) {
      if (!has_name(set)) {
        fail(named(planned.tensors[first->scored[0]].name), " shares a global budget with ",
             named(planned.tensors[set.scored[0]].name), ", so they must be pruned together");
      }
      for (const auto* members : {&set.scored, &set.followers}) {
        for (const std::size_t t : *members) {
          scope.tensors[t] = true;
        }
      }
    }
  }
  return scope;
}

}  // namespace SECATEUR_NAMESPACE::detail
