#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "secateur/model/describe/recipe.hpp"
#include "secateur/quant/observer.hpp"

// What is known of each tensor, and what a rule says whatever the tensor.

namespace SECATEUR_NAMESPACE {

/// What a pruner knows of one tensor, and what its recipe does with it.
struct tensor_plan {
  std::string name = {};
  secateur::shape shape = {};
  bool is_floating = true;
  layer_kind kind = layer_kind::other;
  std::int64_t groups = 1;
  std::string bias = {};
  /// The position of the first tensor with the same view, which holds the mask and the scales of
  /// them all. As a rule it is the tensor's own.
  std::size_t owner = 0;

  /// The position of the rule that won.
  std::optional<std::size_t> rule = {};
  /// Set if the tensor has a mask: by its own rule, or as a bias or a coupled tensor.
  std::optional<unit> pruned_in = {};
  /// Set if its weights are quantized.
  std::optional<unit> scaled_in = {};

  /// With a shard, `shape` is that of the whole tensor, and `local_shape` that of this rank's
  /// slice.
  std::optional<secateur::shard> shard = {};
  secateur::shape local_shape = {};

  /// The recipe's, the model's or else those of the kind. None is negative.
  layer_axes axes = {};
  /// The position of a rule that would have pruned it, but passed over it as an embedding or a
  /// head. If that is also its `rule`, it is only quantized.
  std::optional<std::size_t> spared_by = {};
  /// What it loses in the end, if a rule ranks it. A share is a `prune_count` of its units here,
  /// unless it takes a ranking to tell the count, as under `global`. A `per_row` has its own share.
  any_budget budget = {};
  /// Its rule's, if that prunes it or rounds it.
  correct_by correct = correct_by::none;
};

namespace detail {

/// What a recipe means. Checkpoints of version 1 keep theirs: rules take embeddings like any other
/// tensor, a global budget may empty one, and a percentile may be low.
inline constexpr int recipe_version = 2;

inline std::vector<tensor_plan> describe(const model& tensors) {
  std::vector<tensor_plan> result;
  view_set views;
  for (const model_tensor& one : tensors.tensors()) {
    result.push_back({one.name, one.values.shape(), one.values.floating_dtype().has_value(),
                      one.kind, one.groups, one.bias, views.first_like(one.values, result.size())});
    result.back().local_shape = one.values.shape();
    result.back().shard = one.shard;
    result.back().axes = one.axes.value_or(axes_of(one.kind, one.values.rank()));
    if (one.shard) {
      result.back().shape =
          about_tensor(one.name, [&] { return whole_shape(one.values.shape(), *one.shard); });
    }
  }
  return result;
}

inline bool has_budget(const rule& given) { return given.budget.index() != 0; }

/// The share or the count; 0 for a pattern.
inline double amount_of(const any_budget& given) {
  return std::visit(
      []<class Budget>(const Budget& budget) {
        if constexpr (std::is_same_v<Budget, prune_count>) {
          return static_cast<double>(budget.count());
        } else if constexpr (std::is_base_of_v<share_budget, Budget>) {
          return budget.share();
        } else {
          return 0.0;
        }
      },
      given);
}

/// Calls `use(key, field)` for each field of a policy.
template <class Policy, class User>
void for_each_field(Policy& policy, const User& use) {
  if constexpr (requires { policy.running; }) {
    use("running", policy.running);
  }
  if constexpr (requires { policy.rate; }) {
    use("rate", policy.rate);
  }
  if constexpr (requires { policy.percent; }) {
    use("percent", policy.percent);
  }
  if constexpr (requires { policy.bins; }) {
    use("bins", policy.bins);
  }
}

inline rule_unit unit_of(const rule& given) {
  const ranked_units ranked = given.by.traits().units;
  const bool by_channels = ranked != ranked_units::any && ranked != ranked_units::elements;
  return given.unit.index() != 0 ? given.unit
         : by_channels           ? rule_unit{output_channels{}}
                                 : elements{};
}

inline bool is_by_channels(const rule_unit& by) {
  return std::holds_alternative<output_channels>(by) || std::holds_alternative<channels>(by);
}

/// As recipes spell it.
inline std::string unit_text(const rule_unit& by) {
  if (const auto* along = std::get_if<channels>(&by)) {
    return concat("channel:", along->axis);
  }
  if (const auto* runs = std::get_if<groups>(&by)) {
    return concat("group:", runs->size, ":", runs->axis);
  }
  if (const auto* runs = std::get_if<input_groups>(&by)) {
    return concat("group:", runs->size);
  }
  if (const auto* tiles = std::get_if<blocks>(&by)) {
    std::string text;
    for (const std::int64_t extent : tiles->extents) {
      text += concat(text.empty() ? "" : "x", extent);
    }
    return "block:" + text;
  }
  constexpr const char* names[] = {"", "element", "channel", "", "", "", "tensor"};
  return names[by.index()];
}

inline void check_observer(const quantization& given, const unit& per) {
  std::visit([&](const auto& policy) { check_policy(policy, per); },
             given.observer.value_or(min_max{}));
}

/// For what would otherwise prune or round the tensor and leave the rest of it as it is.
[[noreturn]] inline void refuse_correction(const tensor_plan& tensor) {
  fail("rule ", tensor.rule.value_or(0) + 1, " has \"correct\", so ", named(tensor.name),
       " needs calibration data; use secateur.compress in Python, or correct it with a "
       "layer_solver and give the pruner the results");
}

inline void check_shares(const rule& given) {
  if (given.shares != layer_shares::even) {
    if (!std::holds_alternative<sparsity>(given.budget) &&
        !std::holds_alternative<per_row>(given.budget)) {
      fail("shares by ", given.shares, " go with sparsity or per_row");
    }
    if (!std::holds_alternative<elements>(unit_of(given))) {
      fail("shares by ", given.shares, " are of single elements, not of the unit ",
           unit_text(unit_of(given)));
    }
  }
  if (given.spread != rule{}.spread && given.shares != layer_shares::owl) {
    fail("spread goes with shares by owl");
  }
  const bool in_range = given.spread >= 0 && given.spread <= 0.5;
  if (!in_range) {
    fail("spread is ", given.spread, " but must be in [0, 0.5]");
  }
}

inline void check_regrowth(const rule& given) {
  if (!given.regrow) {
    return;
  }
  given.regrow->check();
  if (!has_budget(given) || !std::holds_alternative<elements>(unit_of(given))) {
    fail("regrow needs a budget of single elements");
  }
  if (given.by.traits().statistic != statistic_of::nothing) {
    fail("regrow does not go with ", given.by.name(),
         ", which keeps a statistic; rank by level or "
         "random, or give the pruner its first masks");
  }
}

inline void check_rule(const rule& given) {
  const bool quantizes = given.quantize || given.quantize_activations;
  if (given.exclude == (has_budget(given) || quantizes)) {
    fail(given.exclude ? "an exclusion takes no budget and no quantization"
                       : "it does nothing; give it a budget, a quantization or exclude");
  }
  if (!has_budget(given) && (given.by != any_criterion{} || given.unit.index() != 0)) {
    fail("a criterion or a unit needs a budget, such as sparsity");
  }
  const bool in_order = given.min_sparsity >= 0 && given.min_sparsity <= given.max_sparsity &&
                        given.max_sparsity <= 1;
  if (!in_order) {
    fail("min_sparsity ", given.min_sparsity, " and max_sparsity ", given.max_sparsity,
         " must be in [0, 1], and in that order");
  }
  if (given.min_kept < 0 || given.multiple_of < 1) {
    fail("min_kept is ", given.min_kept, " and multiple_of is ", given.multiple_of,
         ", but they must be at least 0 and 1");
  }
  const bool is_global = std::holds_alternative<global>(given.budget);
  const bool is_share = is_global || std::holds_alternative<sparsity>(given.budget);
  if ((given.min_sparsity > 0 || given.max_sparsity < 1 || given.min_kept > 0) && !is_share &&
      !std::holds_alternative<prune_count>(given.budget) && given.shares == layer_shares::even) {
    fail("min_sparsity, max_sparsity and min_kept go with sparsity, prune_count or global");
  }
  if ((given.count == counting::weights && !is_share) || (!given.pool.empty() && !is_global)) {
    fail(is_share || !given.pool.empty() ? "a pool needs a global budget"
                                         : "only sparsity and global can count weights");
  }
  if (given.may_empty && !is_global) {
    fail("may_empty goes with a global budget");
  }
  const rule_unit by = unit_of(given);
  if (given.multiple_of > 1 && !(has_budget(given) && is_by_channels(by))) {
    fail("multiple_of is for a rule that prunes channels");
  }
  const ranked_units ranked = given.by.traits().units;
  if (ranked == ranked_units::elements && !std::holds_alternative<elements>(by)) {
    fail(given.by.name(), " ranks single elements; for the unit ", unit_text(by), " use l1 or l2");
  }
  if (ranked == ranked_units::channels && !is_by_channels(by)) {
    fail(given.by.name(), " ranks channels, not the unit ", unit_text(by));
  }
  if (ranked == ranked_units::outputs && !std::holds_alternative<output_channels>(by)) {
    fail(given.by.name(), " ranks output channels, not the unit ", unit_text(by));
  }
  check_shares(given);
  check_regrowth(given);
  if (given.seed != 0 && !given.by.traits().is_seeded &&
      !(given.regrow && given.regrow->by == regrow_by::set)) {
    fail(given.by.name(), " takes no seed");
  }
  if (given.correct != correct_by::none && !has_budget(given) && !given.quantize) {
    fail("correct needs a budget or quantize, whose loss it makes up for");
  }
  if (given.correct == correct_by::admm && !has_budget(given)) {
    fail("admm prunes, so it needs a budget; to correct rounding alone use gptq");
  }
  if (const auto& stream = given.quantize_activations;
      stream && ((stream->per.index() != 0 && !std::holds_alternative<whole_tensor>(stream->per)) ||
                 !stream->grid.standard_unit().spans_tensor())) {
    fail("activations change their shape, so they take one scale for the whole tensor");
  }
  check_observer(given.quantize.value_or(quantization{}), whole_tensor{});
  check_observer(given.quantize_activations.value_or(quantization{}), whole_tensor{});
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
