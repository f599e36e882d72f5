#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "secateur/model/plan/fingerprints.hpp"
#include "secateur/model/plan/pool.hpp"
#include "secateur/model/plan/ruled_tensors.hpp"
#include "secateur/model/plan/uneven_shares.hpp"

// Who competes with whom. All that can be checked without the weights is checked here, so a recipe
// that cannot end where it says is refused before training starts.

namespace SECATEUR_NAMESPACE::detail {

struct regrowing_tensor {
  std::size_t tensor;
  std::size_t pool;
  regrowth how;
};

class plan : public ruled_tensors {
 public:
  plan(secateur::recipe given, std::vector<tensor_plan> described, int meaning = recipe_version)
      : ruled_tensors(std::move(given), std::move(described), meaning), leaders_(tensors.size()) {
    std::iota(leaders_.begin(), leaders_.end(), 0);
    couple();
    fill_pools();
    for (tensor_plan& tensor : tensors) {
      tensor.pruned_in = tensors[tensor.owner].pruned_in;
      tensor.scaled_in = tensors[tensor.owner].scaled_in;
      tensor.budget = tensors[tensor.owner].budget;
      tensor.correct = tensors[tensor.owner].correct;
      is_sharded = is_sharded || tensor.shard;
    }
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (tensors[t].shard && tensors[t].pruned_in && tensors[t].owner == t) {
        about_tensor(tensors[t].name, [&] { check_shard(t); });
      }
    }
    tensors_fingerprint = fingerprint_of(tensors);
    recipe_fingerprint = fingerprint_of(recipe, tensors, version);
  }

  [[nodiscard]] bool is_due(const regrowth& how, std::int64_t step) const {
    return step > recipe.schedule.end && step < how.end && step % how.every == 0;
  }
  /// Whether any tensor regrows at the step, or any does so by that method.
  [[nodiscard]] bool regrows_at(std::int64_t step, std::optional<regrow_by> by = {}) const {
    return std::any_of(regrowing.begin(), regrowing.end(), [&](const regrowing_tensor& one) {
      return is_due(one.how, step) && by.value_or(one.how.by) == one.how.by;
    });
  }

  std::vector<pool> pools;
  std::vector<regrowing_tensor> regrowing;
  bool is_sharded = false;
  std::uint64_t tensors_fingerprint = 0;
  std::uint64_t recipe_fingerprint = 0;

 private:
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
    is_bias_.resize(tensors.size());
    tensor_finder finder(tensors);
    for (std::size_t c = 0; c < recipe.couplings.size(); ++c) {
      const auto found = about([c] { return concat("coupling ", c + 1); },
                               [&] { return finder.members(recipe.couplings[c]); });
      for (const std::size_t t : found) {
        join(t, found[0]);
        coupled_[tensors[t].owner] = true;
        selected_as_[tensors[t].owner] = is_scored(t) ? selected_as_[tensors[t].owner] : t;
      }
    }
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (const auto sibling = sibling_of(t);
          sibling && traits(t).sibling == sibling_use::per_output) {
        join(t, *sibling);
        coupled_[tensors[*sibling].owner] = true;
      }
    }
    for (const tensor_plan& tensor : tensors) {
      const std::size_t t = tensor.owner;
      if (tensor.bias.empty()) {
        continue;
      }
      const std::size_t bias = about_tensor(tensor.name, [&] { return position(tensor.bias); });
      is_bias_[tensors[bias].owner] = true;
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
    // Other units of a stack are ranked as rows, unless their scores go to the host anyway.
    const bool on_host =
        by_channels || (!std::holds_alternative<elements>(unit_of(rule_of(t))) &&
                        (rule_of(t).count == counting::weights || tensors[t].shard));
    if (layers_of(t) > 1 && on_host) {
      about_tensor(tensors[t].name, [&] { require_batch_first(layer(t), "its unit"); });
      set.groups = set.common_multiple(set.groups, layers_of(t));
    }
  }

  /// Of the units of each layer.
  [[nodiscard]] std::int64_t fewest_kept(std::size_t t) const {
    const rule& own = rule_of(t);
    const bool may_empty = own.may_empty || !std::holds_alternative<global>(own.budget) ||
                           amount_of(own.budget) == 1 || own.min_sparsity == 1 ||
                           std::holds_alternative<whole_tensor>(own.unit) || is_bias_[t] ||
                           tensors[t].kind == layer_kind::bias || version == 1;
    return std::max<std::int64_t>(own.min_kept, may_empty ? 0 : 1);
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
      const std::int64_t each = set.units / set.layers;
      const bool is_plain = set.layers == 1 || own.multiple_of == 1;
      set.step = set.common_multiple(
          set.step, is_plain ? own.multiple_of : std::min(own.multiple_of, each + 1) * set.layers);
      set.min_sparsity = std::max(set.min_sparsity, own.min_sparsity);
      set.most = std::min({set.most, set.layers * most_within(own.max_sparsity, each),
                           set.layers * std::max<std::int64_t>(each - fewest_kept(t), 0)});
    }
  }

  unit_set make_set(const std::vector<std::size_t>& members, std::size_t first) {
    unit_set set;
    set.most = set.units = units(first).grid().size();
    set.layers = layers_of(first);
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
    std::map<decltype(key_of(rule{})), std::size_t> shared;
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
    std::vector<std::vector<pool*>> uneven(recipe.rules.size());
    for (pool& one : pools) {
      if (recipe.rules[one.rule].shares != layer_shares::even) {
        uneven[one.rule].push_back(&one);
      }
    }
    for (std::size_t r = 0; r < uneven.size(); ++r) {
      if (!uneven[r].empty()) {
        about([r] { return concat("rule ", r + 1); }, [&] { divide_share(*this, uneven[r]); });
      }
    }
    for (pool& one : pools) {
      set_target(one);
      state_budgets(one);
      add_regrowing(one);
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
    const bool is_even = own.shares == layer_shares::even;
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
      one.layers = std::holds_alternative<sparsity>(own.budget) ? one.sets[0].layers : 1;
      one.target = is_even ? one.count_of(amount_of(own.budget)) : one.target;
    }
    one.share = is_even && !std::holds_alternative<prune_count>(own.budget)
                    ? amount_of(own.budget)
                    : static_cast<double>(one.target) / static_cast<double>(one.total);
    if (possible.clamp(one.target) != one.target) {
      const bool over = one.target > possible.most;
      fail("rule ", one.rule + 1, " is to prune ", one.target, " of the ", one.total,
           one.count == counting::units ? " units of " : " weights of ",
           one.sets.size() > 1 ? "its tensors" : named(tensors[one.sets[0].scored[0]].name),
           ", but the ", over ? "most" : "fewest", " possible is ", possible.clamp(one.target),
           over && fewest_kept(one.sets[0].scored[0]) > own.min_kept
               ? "; each tensor keeps a unit, unless the rule has may_empty"
               : "");
    }
  }

  void state_budgets(const pool& one) {
    for (const unit_set& set : one.sets) {
      any_budget own = recipe.rules[one.rule].budget;
      if (std::holds_alternative<sparsity>(own) &&
          (one.count == counting::units || set.unit_weights == 1)) {
        own = prune_count{one.target};
      } else if (const auto* const rows = std::get_if<per_row>(&own)) {
        own = rows->has_axis() ? per_row{one.share, rows->axis()} : per_row{one.share};
      }
      for (const std::size_t t : set.scored) {
        tensors[t].budget = own;
      }
    }
  }

  void add_regrowing(const pool& one) {
    for (const unit_set& set : one.sets) {
      for (const std::size_t t : set.scored) {
        const std::optional<regrowth>& own = rule_of(t).regrow;
        if (!own) {
          continue;
        }
        if (set.scored.size() + set.followers.size() > 1) {
          fail(named(tensors[t].name), " loses the same channels as another, so it cannot regrow");
        }
        if ((own->end - 1) / own->every <= recipe.schedule.end / own->every) {
          fail(named(tensors[t].name), " would never regrow: no multiple of ", own->every,
               " lies after the schedule's end, ", recipe.schedule.end, ", and before ", own->end);
        }
        regrowing.push_back({t, static_cast<std::size_t>(&one - pools.data()), *own});
      }
    }
  }

  std::vector<std::size_t> leaders_;  ///< A forest, with a tree for each set.
  std::vector<bool> coupled_;
  std::vector<bool> is_bias_;
};

}  // namespace SECATEUR_NAMESPACE::detail
