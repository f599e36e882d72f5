#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <numeric>
#include <string>
#include <tuple>
#include <vector>

#include "secateur/core/digit_query.hpp"
#include "secateur/model/fingerprints.hpp"

// Who competes with whom. All that can be checked without the weights is checked here, so a recipe
// that cannot end where it says is refused before training starts.

namespace SECATEUR_NAMESPACE::detail {

/// The most of `units` that stay within a share. Dividing keeps 29 of 100 within 0.29.
inline std::int64_t most_within(double share, std::int64_t units) {
  const std::int64_t count = sparsity{share}.count_of(units);
  return static_cast<double>(count) / static_cast<double>(units) > share ? count - 1 : count;
}
inline std::int64_t fewest_reaching(double share, std::int64_t units) {
  const std::int64_t count = sparsity{share}.count_of(units);
  return static_cast<double>(count) / static_cast<double>(units) < share ? count + 1 : count;
}

/// Tensors whose units share their fate: one tensor, or several with the same channels.
struct unit_set {
  std::vector<std::size_t> scored;
  std::vector<std::size_t> followers;
  std::int64_t units = 0;
  std::int64_t weights = 0;       ///< Of the scored tensors.
  std::int64_t unit_weights = 0;  ///< In one whole unit of each of them.
  std::int64_t groups = 1;        ///< Runs of units that each lose as many.
  std::int64_t step = 1;          ///< The units that are kept are a multiple of this.
  double min_sparsity = 0;
  std::int64_t most = 0;

  /// A step that is impossible already is not worth an overflow.
  [[nodiscard]] std::int64_t common_multiple(std::int64_t a, std::int64_t b) const {
    const bool fits = a / std::gcd(a, b) <= std::numeric_limits<std::int64_t>::max() / b;
    return fits ? std::lcm(a, b) : std::max({a, b, units + 1});
  }
  [[nodiscard]] count_limits limits(double progress = 1) const {
    return {fewest_reaching(min_sparsity * progress, units), most};
  }
  [[nodiscard]] std::int64_t counted(std::int64_t count, counting in) const {
    return in == counting::units ? count : std::min(count * unit_weights, weights);
  }
};

/// Sets that are ranked together, under one budget.
struct pool {
  std::size_t rule = 0;
  std::vector<unit_set> sets;
  counting count = counting::units;
  std::int64_t total = 0;
  std::int64_t target = 0;  ///< Unless the budget is `per_row` or `n_of_m`.
  bool is_spread = false;   ///< Whether it has a tensor of which the ranks hold shards.
  bool on_host = false;     ///< Whether its scores are stored and solved there.
};

class plan {
 public:
  plan(secateur::recipe given, std::vector<tensor_plan> described)
      : recipe(std::move(given)), tensors(std::move(described)) {
    if (recipe.rules.empty()) {
      fail("the recipe has no rules");
    }
    recipe.schedule.check();
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      positions_.emplace(tensors[t].name, t);
      leaders_.push_back(t);
    }
    state_facts(recipe, tensors);
    selected_as_ = assign_rules(recipe, tensors);
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      about_tensor(tensors[t].name, [&] { lay_units(t); });
    }
    couple();
    fill_pools();
    for (tensor_plan& tensor : tensors) {
      tensor.pruned_in = tensors[tensor.owner].pruned_in;
      tensor.scaled_in = tensors[tensor.owner].scaled_in;
      is_sharded = is_sharded || tensor.shard;
    }
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (tensors[t].shard && tensors[t].pruned_in && tensors[t].owner == t) {
        about_tensor(tensors[t].name, [&] { check_shard(t); });
      }
    }
    tensors_fingerprint = fingerprint_of(tensors);
    recipe_fingerprint = fingerprint_of(recipe, tensors);
  }

  [[nodiscard]] std::size_t position(std::string_view name) const {
    const auto found = positions_.find(name);
    if (found == positions_.end()) {
      fail("the pruner's model has no ", named(name));
    }
    return found->second;
  }

  /// An empty rule if none selects the tensor.
  [[nodiscard]] const rule& rule_of(std::size_t t) const {
    const auto& position = tensors[t].rule;
    return position ? recipe.rules[*position] : no_rule_;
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
  [[nodiscard]] int input_axis(std::size_t t) const { return detail::input_axis(layer(t)); }
  /// Wanda's rows are the outputs, wherever they lie: the weights of one input share a norm.
  [[nodiscard]] int row_axis(std::size_t t, const per_row& rows) const {
    return rule_of(t).by.is_wanda() ? 1 - input_axis(t) : rows.axis();
  }

  secateur::recipe recipe;
  std::vector<tensor_plan> tensors;
  std::vector<pool> pools;
  bool is_sharded = false;
  std::uint64_t tensors_fingerprint = 0;
  std::uint64_t recipe_fingerprint = 0;

 private:
  void check_shard(std::size_t t) const {
    const rule& own = rule_of(t);
    const int axis = tensors[t].shard.value().axis;
    const built_in by = criterion_access::kind(own.by);
    const auto refuse = [&](const std::string& what) {
      fail(what, " is not supported for a shard along axis ", axis);
    };
    if (const tiling laid = units(t); !laid.is_by_channels() && !laid.is_by_elements()) {
      refuse(concat("a unit of shape ", laid.block()));
    }
    const bool adds = by == built_in::l1 || by == built_in::l2 || by == built_in::taylor;
    if (is_scored(t) && (by == built_in::fpgm || !(adds || has_whole_units(t)))) {
      refuse("the criterion " + own.by.name());
    }
    const auto is_axis = [&](int given) { return resolve_axis(given, tensors[t].shape) == axis; };
    if (const auto* const rows = std::get_if<per_row>(&own.budget);
        rows && !is_axis(row_axis(t, *rows))) {
      refuse("per_row, whose rows it cuts,");
    }
    if (const auto* const pattern = std::get_if<n_of_m>(&own.budget);
        pattern && is_axis(pattern->axis().value_or(input_axis(t)))) {
      refuse("a pattern, whose groups it may cut,");
    }
  }

  /// The names of a shared weight may differ in kind.
  [[nodiscard]] const tensor_plan& layer(std::size_t t) const { return tensors[selected_as_[t]]; }

  [[nodiscard]] bool is_scored(std::size_t t) const {
    return has_budget(rule_of(t)) && tensors[t].shape.size() > 0;
  }

  void lay_units(std::size_t t) {
    const rule& own = rule_of(t);
    if (tensors[t].owner != t || tensors[t].shape.size() == 0) {
      return;
    }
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
    if (own.by.is_wanda()) {
      check_wanda(layer(t));
      if (rows != nullptr && rows->axis() != 0 &&
          resolve_axis(rows->axis(), laid.shape()) != row_axis(t, *rows)) {
        fail("wanda ranks the weights of each output, so per_row cannot have axis ", rows->axis());
      }
    }
    if (criterion_access::kind(own.by) == built_in::fpgm && !laid.is_by_channels()) {
      fail("fpgm cannot rank the outputs of a transposed convolution with groups; use l1 or l2");
    }
  }

  [[nodiscard]] bool loses_outputs(std::size_t t, const tensor_plan& as) const {
    const bool vector = as.shape.rank() == 1;
    return (vector || is_by_channels(unit_of(rule_of(t)))) &&
           units(t) == tiling(as.shape, outputs_of(as));
  }

  std::size_t leader(std::size_t t) {
    for (t = tensors[t].owner; leaders_[t] != t;) {
      t = leaders_[t] = leaders_[leaders_[t]];
    }
    return t;
  }
  void join(std::size_t a, std::size_t b) {
    const std::size_t first = leader(a);
    const std::size_t second = leader(b);
    leaders_[std::max(first, second)] = std::min(first, second);
  }

  void couple() {
    coupled_.resize(tensors.size());
    const auto takes = [](const tensor_plan& one, bool /*by_full_name*/) {
      return one.is_floating && one.shape.rank() > 0;
    };
    for (std::size_t c = 0; c < recipe.couplings.size(); ++c) {
      const std::vector<std::string>& names = recipe.couplings[c].names;
      const auto found = about([c] { return concat("coupling ", c + 1); },
                               [&] {
                                 return names.empty() ? (fail("it names no tensor"), leaders_)
                                                      : matching(names, tensors, takes);
                               });
      for (const std::size_t t : found) {
        join(t, found[0]);
        coupled_[tensors[t].owner] = true;
        selected_as_[tensors[t].owner] = is_scored(t) ? selected_as_[tensors[t].owner] : t;
      }
    }
    for (const tensor_plan& tensor : tensors) {
      const std::size_t t = tensor.owner;
      if (tensor.bias.empty()) {
        continue;
      }
      const std::size_t bias = about_tensor(tensor.name, [&] { return position(tensor.bias); });
      if (is_scored(t) ? loses_outputs(t, tensor) : coupled_[t]) {
        join(t, bias);
      }
    }
  }

  /// Rules with the same key prune alike.
  [[nodiscard]] static auto key_of(const rule& given) {
    return std::tuple(given.budget.index(), amount_of(given.budget), given.by.name(),
                      unit_text(unit_of(given)), given.count, given.pool);
  }

  /// The runs of a convolution's channels that must stay equal. A depthwise one loses whole groups.
  void add_groups(unit_set& set, std::size_t t) const {
    const tiling laid = units(t);
    const bool by_channels = !is_scored(t) || is_by_channels(unit_of(rule_of(t)));
    if (by_channels && laid.grid()[0] > 1 && layer(t).groups < set.units) {
      set.groups = set.common_multiple(set.groups, layer(t).groups);
    }
  }

  void add_member(unit_set& set, std::size_t t, std::size_t first) {
    const rule& own = rule_of(t);
    const std::string pair = concat(named(tensors[t].name), " must lose the same channels as ",
                                    named(tensors[first].name), ", but ");
    if (own.exclude && coupled_[t]) {
      fail(pair, "rule ", tensors[t].rule.value_or(0) + 1, " excludes it");
    }
    if (own.exclude && tensors[t].rule > tensors[first].rule) {
      return;  // a bias
    }
    if (!is_scored(t) && (!tensors[t].is_floating || tensors[t].shape.rank() == 0)) {
      fail(pair, "it has no floating channels");
    }
    if (is_scored(t) && key_of(own) != key_of(rule_of(first))) {
      fail(pair, "their rules prune in different ways");
    }
    if (!is_scored(t)) {
      tensors[t].pruned_in = outputs_of(layer(t));
    }
    const tiling laid = units(t);
    if (laid.grid().size() != set.units) {
      fail(pair, "it has ", laid.grid().size(), " and that has ", set.units,
           "; if the kind is not ", layer(first).kind, ", state it in the recipe's layers");
    }
    (is_scored(t) ? set.scored : set.followers).push_back(t);
    add_groups(set, t);
    if (is_scored(t)) {
      set.weights += laid.shape().size();
      set.unit_weights += laid.block().size();
      set.step = set.common_multiple(set.step, own.multiple_of);
      set.min_sparsity = std::max(set.min_sparsity, own.min_sparsity);
      set.most = std::min({set.most, most_within(own.max_sparsity, set.units),
                           std::max<std::int64_t>(set.units - own.min_kept, 0)});
    }
  }

  unit_set make_set(const std::vector<std::size_t>& members, std::size_t first) {
    unit_set set;
    set.most = set.units = units(first).grid().size();
    for (const std::size_t t : members) {
      const bool counted = std::holds_alternative<per_row>(rule_of(t).budget) ||
                           std::holds_alternative<n_of_m>(rule_of(t).budget);
      if (coupled_[t] && is_scored(t) && members.size() > 1 &&
          (counted || !loses_outputs(t, layer(t)))) {
        fail(named(tensors[t].name), " is coupled, so its rule must prune its output channels");
      }
      add_member(set, t, first);
    }
    set.step = set.common_multiple(set.step, set.groups);
    const count_limits limits = set.limits();
    const std::int64_t most_kept = (set.units - limits.least) / set.step * set.step;
    if (set.step > set.units) {
      fail(named(tensors[first].name), " has ", set.units,
           " channels, so it is impossible to keep ", "a multiple of ", set.step,
           ", as its rule and groups ask; exclude it");
    }
    if (most_kept < set.units - limits.most) {
      fail(named(tensors[first].name), " must keep at least ", set.units - limits.most,
           " and at most ", set.units - limits.least, " of its ", set.units, " units",
           set.step > 1 ? concat(", in multiples of ", set.step) : "", ", which is impossible");
    }
    return set;
  }

  void fill_pools() {
    std::vector<std::vector<std::size_t>> members(tensors.size());
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (tensors[t].owner == t) {
        members[leader(t)].push_back(t);
      }
    }
    std::map<decltype(key_of(no_rule_)), std::size_t> shared;
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (tensors[t].owner != t || !is_scored(t) || members[leader(t)].empty()) {
        continue;
      }
      const rule& own = rule_of(t);
      const std::size_t p = std::holds_alternative<global>(own.budget)
                                ? shared.emplace(key_of(own), pools.size()).first->second
                                : pools.size();
      if (p == pools.size()) {
        pools.push_back({tensors[t].rule.value_or(0), {}, own.count});
      }
      pools[p].sets.push_back(make_set(std::exchange(members[leader(t)], {}), t));
    }
    for (pool& one : pools) {
      set_target(one);
    }
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (coupled_[t] && !tensors[t].pruned_in && tensors[t].shape.size() > 0) {
        fail(named(tensors[t].name), " is coupled, but no rule prunes any tensor of its coupling");
      }
    }
  }

  void set_target(pool& one) const {
    const rule& own = recipe.rules[one.rule];
    const bool single = std::holds_alternative<elements>(unit_of(own));
    count_limits possible;
    for (const unit_set& set : one.sets) {
      for (const auto* members : {&set.scored, &set.followers}) {
        for (const std::size_t t : *members) {
          one.is_spread = one.is_spread || tensors[t].shard;
        }
      }
      one.total += set.counted(set.units, one.count);
      possible.least += set.counted(set.limits().least, one.count);
      possible.most += set.counted(set.most, one.count);
      one.on_host = one.on_host || set.scored.size() > 1 || !set.followers.empty() ||
                    set.step > 1 || (one.count == counting::weights && !single);
    }
    one.on_host = one.on_host || (one.is_spread && !single);
    if (const auto* const count = std::get_if<prune_count>(&own.budget)) {
      one.target = count->count();
    } else if (std::holds_alternative<global>(own.budget) ||
               std::holds_alternative<sparsity>(own.budget)) {
      one.target = sparsity{std::get<1>(key_of(own))}.count_of(one.total);
    }
    if (possible.clamp(one.target) != one.target) {
      const bool over = one.target > possible.most;
      fail("rule ", one.rule + 1, " is to prune ", one.target, " of the ", one.total,
           one.count == counting::units ? " units of " : " weights of ",
           one.sets.size() > 1 ? "its tensors" : named(tensors[one.sets[0].scored[0]].name),
           ", but the ", over ? "most" : "fewest", " possible is ", possible.clamp(one.target));
    }
  }

  rule no_rule_;
  std::map<std::string, std::size_t, std::less<>> positions_;
  std::vector<std::size_t> selected_as_;
  std::vector<std::size_t> leaders_;  ///< A forest, with a tree for each set.
  std::vector<bool> coupled_;
};

}  // namespace SECATEUR_NAMESPACE::detail
