#pragma once

#include <cstddef>
#include <optional>
#include <variant>
#include <vector>

#include "secateur/model/plan/assignment.hpp"

// What rules mean for layers, for tools that write recipes or go through a model by themselves.
// Nothing here reads a weight.

namespace SECATEUR_NAMESPACE {

/// Whether the rule's units, rows, pattern or scales go by a layer's inputs and outputs, so that a
/// wrong guess at its kind would change the result.
[[nodiscard]] inline bool depends_on_axes(const rule& given) {
  const auto follows = [](const rule_unit& by) {
    return std::holds_alternative<output_channels>(by) || std::holds_alternative<input_groups>(by);
  };
  const auto* const rows = std::get_if<per_row>(&given.budget);
  const auto* const pattern = std::get_if<n_of_m>(&given.budget);
  return (rows != nullptr && !rows->has_axis()) || (pattern != nullptr && !pattern->axis()) ||
         (detail::has_budget(given) && (follows(detail::unit_of(given)) ||
                                        given.by.traits().statistic == statistic_of::inputs)) ||
         (given.quantize && (given.quantize->per.index() == 0 || follows(given.quantize->per)));
}

/// What `match_rules` finds for one tensor.
struct rule_match {
  std::size_t rule = 0;         ///< The position of the rule that wins.
  bool prunes_outputs = false;  ///< Whether it takes whole outputs, which `shrink` could remove.
};

/// For each tensor of the model, the rule that selects it, if any. Unlike `plan_for` it looks at no
/// coupling and tries no budget, so it also serves a recipe that is not complete yet.
[[nodiscard]] inline std::vector<std::optional<rule_match>> match_rules(const model& tensors,
                                                                        const recipe& given) {
  std::vector<tensor_plan> all = detail::describe(tensors);
  state_facts(given, all);
  const detail::rule_assignment assigned(given, all);
  std::vector<std::optional<rule_match>> found(all.size());
  for (std::size_t t = 0; t < all.size(); ++t) {
    const tensor_plan& one = all[t];
    if (!one.rule) {
      continue;
    }
    const rule_unit by = detail::unit_of(given.rules[*one.rule]);
    const auto lies_on_outputs = [&] {
      const tensor_plan& selected = all[assigned.selected_as[one.owner]];
      return tiling(one.shape, detail::lay_over(by, selected)) ==
             tiling(one.shape, detail::outputs_of(one));
    };
    found[t] = rule_match{*one.rule, detail::is_ranked(given, one) &&
                                         (one.shape.rank() == 1 || detail::is_by_channels(by)) &&
                                         detail::about_tensor(one.name, lies_on_outputs)};
  }
  return found;
}

}  // namespace SECATEUR_NAMESPACE
