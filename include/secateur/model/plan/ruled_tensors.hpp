#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/core/digit_query.hpp"
#include "secateur/model/plan/assignment.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// The part of a plan that takes one tensor at a time: its rule, and where that rule's units lie.
class ruled_tensors {
 public:
  [[nodiscard]] std::size_t position(std::string_view name) const {
    const auto found = positions_.find(name);
    if (found == positions_.end()) {
      fail("the pruner's model has no ", named(name));
    }
    return found->second;
  }

  /// An empty rule if none selects the tensor, and only the quantization of one that spares it.
  [[nodiscard]] const rule& rule_of(std::size_t t) const {
    const auto& position = tensors[t].rule;
    if (!position) {
      return no_rule_;
    }
    return position == tensors[t].spared_by ? unpruned_rules_.at(*position)
                                            : recipe.rules[*position];
  }
  /// Elements, for a tensor that has no mask.
  [[nodiscard]] unit unit_at(std::size_t t) const { return tensors[t].pruned_in.value_or(unit{}); }
  [[nodiscard]] tiling units(std::size_t t) const { return {tensors[t].shape, unit_at(t)}; }
  [[nodiscard]] tiling local_units(std::size_t t) const {
    return {tensors[t].local_shape, unit_at(t)};
  }
  /// Otherwise each rank has a part of every unit.
  [[nodiscard]] bool has_whole_units(std::size_t t) const {
    const auto& part = tensors[t].shard;
    return !part || units(t).block()[part->axis] == 1;
  }
  /// Where this rank's units lie among those of the whole tensor.
  [[nodiscard]] unit_places places(std::size_t t) const {
    const auto& part = tensors[t].shard;
    if (!part || !has_whole_units(t)) {
      return {};
    }
    const std::int64_t inner = split_at(units(t).grid(), part->axis).inner;
    return {part->offset * inner, tensors[t].local_shape[part->axis] * inner, part->whole * inner};
  }
  /// An owner under the name that selected it. The names of a shared weight may differ in kind.
  [[nodiscard]] const tensor_plan& layer(std::size_t t) const { return tensors[selected_as_[t]]; }
  /// The number of layers that it stacks.
  [[nodiscard]] std::int64_t depth(std::size_t t) const {
    const std::optional<int> batch = layer(t).axes.batch;
    return batch ? tensors[t].shape[*batch] : 1;
  }
  [[nodiscard]] const criterion_traits& traits(std::size_t t) const {
    return rule_of(t).by.traits();
  }
  /// Whether its statistic is one of activations, and so whole and the same on every rank.
  [[nodiscard]] bool measures_activations(std::size_t t) const {
    return traits(t).statistic == statistic_of::inputs ||
           traits(t).statistic == statistic_of::outputs;
  }
  /// This rank's grid of units, or a vector with the inputs or outputs of each layer in turn.
  [[nodiscard]] shape statistic_shape(std::size_t t) const {
    return !measures_activations(t) ? local_units(t).grid()
           : traits(t).statistic == statistic_of::inputs
               ? shape{depth(t) * tensors[t].shape[layer(t).axes.input]}
               : shape{units(t).grid().size()};
  }
  [[nodiscard]] dtype statistic_type(std::size_t t) const {
    return measures_activations(t) ? dtype::float64 : sum_type(local_units(t));
  }
  /// The position of the tensor that its criterion reads besides, if there is one.
  [[nodiscard]] std::optional<std::size_t> sibling_of(std::size_t t) const {
    const auto found = siblings_.find(t);
    return found != siblings_.end() ? std::optional(found->second) : std::nullopt;
  }
  [[nodiscard]] bool ranks_outputs(std::size_t t, const per_row& rows) const {
    return !rows.has_axis() || traits(t).rows_are_outputs;
  }
  [[nodiscard]] int row_axis(std::size_t t, const per_row& rows) const {
    return ranks_outputs(t, rows) ? detail::row_axis(layer(t)) : rows.axis();
  }
  /// The rows of a grid of its units, the whole or this rank's, and what each loses of this share.
  [[nodiscard]] row_count rows_of(std::size_t t, const per_row& rows, const shape& grid,
                                  double share = 0) const {
    const tensor_plan& own = layer(t);
    row_count result{split_at(grid, row_axis(t, rows)), 1, 0};
    if (ranks_outputs(t, rows) && grid.size() > 0) {
      result.layers = own.axes.batch ? grid[0] : has_grouped_columns(own) ? own.groups : 1;
      result.rows.outer /= result.layers;
    }
    result.count = sparsity{share}.count_of(result.rows.outer * result.rows.inner);
    return result;
  }

  secateur::recipe recipe;
  int version;
  std::vector<tensor_plan> tensors;

 protected:
  ruled_tensors(secateur::recipe given, std::vector<tensor_plan> described, int meaning)
      : recipe(std::move(given)), version(meaning), tensors(std::move(described)) {
    if (recipe.rules.empty()) {
      fail("the recipe has no rules");
    }
    recipe.schedule.check();
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      positions_.emplace(tensors[t].name, t);
    }
    state_facts(recipe, tensors);
    selected_as_ = rule_assignment(recipe, tensors, version).selected_as;
    for (const tensor_plan& tensor : tensors) {
      if (tensor.rule && tensor.rule == tensor.spared_by) {
        rule& rest = unpruned_rules_[*tensor.rule];
        rest.quantize = recipe.rules[*tensor.rule].quantize;
        rest.quantize_activations = recipe.rules[*tensor.rule].quantize_activations;
        rest.correct = rest.quantize ? recipe.rules[*tensor.rule].correct : correct_by::none;
      }
    }
    for (const auto& pair : recipe.siblings) {
      for (const std::string* name : {&pair.first, &pair.second}) {
        if (!positions_.contains(*name)) {
          fail("the recipe's siblings have ", named(*name), ", which the model lacks");
        }
      }
    }
    for (const auto& pair : recipe.outliers) {
      const bool is_share = pair.second >= 0 && pair.second <= 1;
      if (!positions_.contains(pair.first) || !is_share) {
        fail("the recipe's outliers have ", named(pair.first),
             is_share ? ", which the model lacks" : ", with a share that is not in [0, 1]");
      }
    }
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      about_tensor(tensors[t].name, [&] { lay_units(t); });
    }
  }

  void check_shard(std::size_t t) const {
    const rule& own = rule_of(t);
    const int axis = tensors[t].shard.value().axis;
    const auto refuse = [&](const std::string& what) {
      fail(what, " is not supported for a shard along axis ", axis);
    };
    const bool cuts_stack = layer(t).axes.batch == axis && has_whole_units(t);
    if (const tiling laid = units(t);
        !laid.is_by_channels() && !laid.is_by_elements() && !cuts_stack) {
      refuse(concat("a unit of shape ", laid.block()));
    }
    // Each rank adds up the batches of its own part, so only plain sums give those of the whole.
    const over_shards parts = traits(t).shards;
    const bool may_cut = traits(t).statistic == statistic_of::gradients
                             ? parts == over_shards::sum
                             : parts != over_shards::whole_units;
    if (is_scored(t) && (parts == over_shards::whole_tensor || !(may_cut || has_whole_units(t)))) {
      refuse("the criterion " + own.by.name());
    }
    const auto is_axis = [&](int given) { return resolve_axis(given, tensors[t].shape) == axis; };
    if (const auto* const rows = std::get_if<per_row>(&own.budget);
        rows && !is_axis(row_axis(t, *rows)) && !(cuts_stack && ranks_outputs(t, *rows))) {
      refuse("per_row, whose rows it cuts,");
    }
    if (layers_of(t) > 1 && !cuts_stack) {
      refuse("a share of each layer of a stack, which it cuts,");
    }
    if (const auto* const pattern = std::get_if<n_of_m>(&own.budget);
        pattern && is_axis(pattern->axis().value_or(group_axis(layer(t))))) {
      refuse("a pattern, whose groups it may cut,");
    }
  }

  [[nodiscard]] bool is_scored(std::size_t t) const {
    return has_budget(rule_of(t)) && tensors[t].shape.size() > 0;
  }

  /// The layers of a stack if each must lose as many units, or else 1.
  [[nodiscard]] std::int64_t layers_of(std::size_t t) const {
    const std::optional<int> batch = layer(t).axes.batch;
    const tiling laid = units(t);
    const bool is_even = !is_scored(t) || std::holds_alternative<sparsity>(rule_of(t).budget) ||
                         std::holds_alternative<output_channels>(unit_of(rule_of(t)));
    return batch && is_even && laid.block()[*batch] == 1 && laid.grid().size() > depth(t) ? depth(t)
                                                                                          : 1;
  }

  std::vector<std::size_t> selected_as_;

 private:
  void lay_units(std::size_t t) {
    const rule& own = rule_of(t);
    if (tensors[t].owner != t || tensors[t].shape.size() == 0) {
      return;
    }
    tensors[t].correct = own.correct;
    if (own.quantize) {
      const unit per = scales_of(*own.quantize, layer(t));
      static_cast<void>(tiling(tensors[t].shape, per));
      check_observer(*own.quantize, per);
      tensors[t].scaled_in = per;
    }
    if (!has_budget(own)) {
      return;
    }
    tensors[t].pruned_in = lay_over(unit_of(own), layer(t));
    const tiling laid = units(t);
    const auto* const rows = std::get_if<per_row>(&own.budget);
    const auto* const pattern = std::get_if<n_of_m>(&own.budget);
    if ((rows != nullptr || pattern != nullptr) && is_by_channels(unit_of(own))) {
      fail("per_row and n_of_m cannot rank whole channels; use sparsity, or smaller units");
    }
    if (rows != nullptr || pattern != nullptr) {
      resolve_axis(rows != nullptr ? rows->axis() : pattern->axis().value_or(0), laid.shape());
    }
    if (measures_activations(t)) {
      check_activations(layer(t), own.by);
      require_batch_first(layer(t), own.by.name().c_str());
    }
    if (traits(t).rows_are_outputs && rows != nullptr && rows->axis() != 0 &&
        resolve_axis(rows->axis(), laid.shape()) != row_axis(t, *rows)) {
      fail(own.by.name(), " ranks the weights of each output, so per_row cannot have axis ",
           rows->axis());
    }
    if (rows != nullptr && ranks_outputs(t, *rows)) {
      require_batch_first(layer(t), "per_row");
      if (has_grouped_columns(layer(t)) &&
          laid.shape()[0] / layer(t).groups % laid.block()[0] != 0) {
        fail("per_row cannot rank each output by units that lie across the convolution's groups");
      }
    }
    if (traits(t).units == ranked_units::channels && !laid.is_by_channels()) {
      fail(own.by.name(), " cannot rank the outputs of a ",
           layer(t).axes.batch ? "stack of layers" : "transposed convolution with groups",
           "; use l1 or l2");
    }
    if (traits(t).sibling != sibling_use::none) {
      siblings_.emplace(t, find_sibling(t));
    }
    if (traits(t).sibling == sibling_use::per_output) {
      check_per_output(t, tensors[siblings_.at(t)]);
    }
  }

  [[nodiscard]] std::size_t find_sibling(std::size_t t) const {
    const std::string& name = layer(t).name;
    if (const auto stated = recipe.siblings.find(name); stated != recipe.siblings.end()) {
      return position(stated->second);
    }
    if (!traits(t).sibling_name.empty()) {
      return position(concat(name.substr(0, name.rfind('.') + 1), traits(t).sibling_name));
    }
    const bool is_per_output = traits(t).sibling == sibling_use::per_output;
    if (!is_per_output || tensors[t].shape.rank() != 1) {
      fail(rule_of(t).by.name(), " reads another tensor",
           is_per_output ? ", with a value for each output channel" : "",
           "; name that in the recipe's siblings, or exclude this one");
    }
    return t;
  }

  void check_per_output(std::size_t t, const tensor_plan& sibling) const {
    const tensor_plan& own = tensors[t];
    const shape wanted{units(t).grid().size()};
    if (!sibling.is_floating || sibling.shape != wanted) {
      fail("its sibling, ", named(sibling.name), ", must be floating and have shape ", wanted,
           ", not ", sibling.shape);
    }
    if (sibling.shard &&
        !(own.shard && has_whole_units(t) && places(t).first == sibling.shard->offset &&
          local_units(t).grid().size() == sibling.local_shape.size())) {
      fail("its sibling, ", named(sibling.name),
           ", must be whole, or a shard of the same channels");
    }
  }

  std::map<std::size_t, std::size_t> siblings_;
  rule no_rule_;
  std::map<std::size_t, rule> unpruned_rules_;
  std::map<std::string, std::size_t, std::less<>> positions_;
};

}  // namespace SECATEUR_NAMESPACE::detail
