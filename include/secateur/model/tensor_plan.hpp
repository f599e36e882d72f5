#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "secateur/model/glob.hpp"
#include "secateur/model/recipe.hpp"
#include "secateur/quant/observer.hpp"

// Which rule each tensor gets, and where that rule's units lie in it.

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
};

namespace detail {

inline std::vector<tensor_plan> describe(const model& tensors) {
  std::vector<tensor_plan> result;
  view_set views;
  for (const model_tensor& one : tensors.tensors()) {
    result.push_back({one.name, one.values.shape(), one.values.floating_dtype().has_value(),
                      one.kind, one.groups, one.bias, views.first_like(one.values, result.size())});
    result.back().local_shape = one.values.shape();
    result.back().shard = one.shard;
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
  const built_in by = criterion_access::kind(given.by);
  const bool by_channels = by == built_in::l1 || by == built_in::l2 || by == built_in::fpgm;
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

inline bool is_transposed(layer_kind kind) {
  return kind == layer_kind::transposed_convolution || kind == layer_kind::transposed_linear;
}

inline int input_axis(const tensor_plan& tensor) {
  return is_transposed(tensor.kind) || tensor.shape.rank() < 2 ? 0 : 1;
}

inline unit outputs_of(const tensor_plan& tensor) {
  if (tensor.kind == layer_kind::transposed_convolution && tensor.groups > 1) {
    // Output g * (out / groups) + j is column j of the rows of group g.
    std::vector<std::int64_t> block(tensor.shape.begin(), tensor.shape.end());
    block[0] /= tensor.groups;
    block[1] = 1;
    return blocks{shape(block)};
  }
  const bool second = is_transposed(tensor.kind) || tensor.kind == layer_kind::embedding;
  return channels{second ? 1 : 0};
}

inline unit lay_over(const rule_unit& by, const tensor_plan& tensor) {
  return std::visit(
      [&]<class Unit>(const Unit& given) -> unit {
        if constexpr (std::is_same_v<Unit, blocks>) {
          std::vector<std::int64_t> extents(given.extents.begin(), given.extents.end());
          extents.resize(std::max<std::size_t>(extents.size(), tensor.shape.rank()), 1);
          return blocks{shape(extents)};
        } else if constexpr (std::is_same_v<Unit, input_groups>) {
          return groups{given.size, input_axis(tensor)};
        } else if constexpr (std::is_convertible_v<Unit, unit>) {
          return given;
        } else {
          return outputs_of(tensor);
        }
      },
      by);
}

inline unit scales_of(const quantization& given, const tensor_plan& tensor) {
  if (given.per.index() != 0) {
    return lay_over(given.per, tensor);
  }
  if (const unit standard = given.grid.standard_unit(); !standard.spans_tensor()) {
    return groups{tiling(shape{1 << 20}, standard).block()[0], input_axis(tensor)};
  }
  return tensor.shape.rank() < 2                ? unit(whole_tensor{})
         : tensor.kind == layer_kind::embedding ? unit(channels{0})
                                                : outputs_of(tensor);
}

inline void check_layer(const tensor_plan& tensor) {
  const bool convolves =
      tensor.kind == layer_kind::convolution || tensor.kind == layer_kind::transposed_convolution;
  if (tensor.kind != layer_kind::other && tensor.shape.rank() < 2) {
    fail("shape ", tensor.shape, " cannot be that of a ", tensor.kind, " weight");
  }
  if (tensor.groups != 1 && !convolves) {
    fail("only a convolution has groups, but its kind is ", tensor.kind);
  }
  if (tensor.groups < 1 || (tensor.groups > 1 && tensor.shape[0] % tensor.groups != 0)) {
    fail("shape ", tensor.shape, " cannot have ", tensor.groups, " groups");
  }
}

/// Fails unless each index of the input axis is multiplied by one feature of the layer's input.
inline void check_wanda(const tensor_plan& tensor) {
  if (tensor.shape.rank() < 2 || tensor.kind == layer_kind::embedding || tensor.groups > 1) {
    fail("wanda ranks linear layers and convolutions of one group, but this has kind ", tensor.kind,
         ", shape ", tensor.shape,
         tensor.groups > 1 ? concat(" and ", tensor.groups, " groups") : "",
         "; exclude it, or give it another rule");
  }
}

inline void check_observer(const quantization& given, const unit& per) {
  std::visit([&](const auto& policy) { check_policy(policy, per); },
             given.observer.value_or(min_max{}));
}

inline void check_rule(const rule& given) {
  const bool quantizes = given.quantize || given.quantize_activations;
  if (given.exclude == (has_budget(given) || quantizes)) {
    fail(given.exclude ? "an exclusion takes no budget and no quantization"
                       : "it does nothing; give it a budget, a quantization or exclude");
  }
  if (!has_budget(given) && (given.by.name() != "level" || given.unit.index() != 0)) {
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
      !std::holds_alternative<prune_count>(given.budget)) {
    fail("min_sparsity, max_sparsity and min_kept go with sparsity, prune_count or global");
  }
  if ((given.count == counting::weights && !is_share) || (!given.pool.empty() && !is_global)) {
    fail(is_share || !given.pool.empty() ? "a pool needs a global budget"
                                         : "only sparsity and global can count weights");
  }
  const rule_unit by = unit_of(given);
  if (given.multiple_of > 1 && !(has_budget(given) && is_by_channels(by))) {
    fail("multiple_of is for a rule that prunes channels");
  }
  const built_in kind = criterion_access::kind(given.by);
  if ((kind == built_in::level || kind == built_in::wanda) &&
      !std::holds_alternative<elements>(by)) {
    fail(given.by.name(), " ranks single elements; for the unit ", unit_text(by), " use l1 or l2");
  }
  if (kind == built_in::fpgm && !is_by_channels(by)) {
    fail("fpgm ranks channels, not the unit ", unit_text(by));
  }
  if (const auto& stream = given.quantize_activations;
      stream && ((stream->per.index() != 0 && !std::holds_alternative<whole_tensor>(stream->per)) ||
                 !stream->grid.standard_unit().spans_tensor())) {
    fail("activations change their shape, so they take one scale for the whole tensor");
  }
  check_observer(given.quantize.value_or(quantization{}), whole_tensor{});
  check_observer(given.quantize_activations.value_or(quantization{}), whole_tensor{});
}

/// The tensors that any of the globs matches, among those that `takes(tensor, by_full_name)`
/// accepts. A glob that matches none is an error; no globs match all.
template <class Takes>
std::vector<std::size_t> matching(const std::vector<std::string>& globs,
                                  const std::vector<tensor_plan>& tensors, const Takes& takes) {
  std::vector<std::size_t> found;
  for (const std::string& glob : globs.empty() ? std::vector<std::string>{"*"} : globs) {
    const std::size_t before = found.size();
    const tensor_plan* refused = nullptr;
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      if (!matches_glob(glob, tensors[t].name)) {
        continue;
      }
      if (takes(tensors[t], glob == tensors[t].name)) {
        found.push_back(t);
      } else {
        refused = &tensors[t];
      }
    }
    if (found.size() == before && refused == nullptr) {
      fail("\"", glob, "\" matches no tensor",
           tensors.empty() ? ""
                           : "; it must match a whole name, such as \"" + tensors[0].name + '"');
    }
    if (found.size() == before) {
      fail(globs.empty() ? "it" : '"' + glob + '"', " matches no floating tensor of the right ",
           "rank and kind; ", named(refused->name), " has shape ", refused->shape, " and kind ",
           refused->kind, refused->is_floating ? "" : ", and is not floating");
    }
  }
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

inline bool is_weight(const tensor_plan& tensor, bool by_full_name) {
  return tensor.is_floating && (by_full_name || tensor.shape.rank() >= 2);
}

inline void state_facts(const recipe& given, std::vector<tensor_plan>& tensors) {
  for (std::size_t i = 0; i < given.layers.size(); ++i) {
    const layer_facts& facts = given.layers[i];
    const auto found = about([i] { return concat("layers entry ", i + 1); },
                             [&] { return matching(facts.names, tensors, is_weight); });
    for (const std::size_t t : found) {
      tensors[t].kind = facts.kind.value_or(tensors[t].kind);
      tensors[t].groups = facts.groups.value_or(tensors[t].groups);
    }
  }
  for (const tensor_plan& tensor : tensors) {
    about_tensor(tensor.name, [&] { check_layer(tensor); });
  }
}

/// Gives each tensor its rule. Every name of a shared weight gets the last that selects any of
/// them. Returns, for each owner, the tensor under whose name that rule selected it.
inline std::vector<std::size_t> assign_rules(const recipe& given,
                                             std::vector<tensor_plan>& tensors) {
  std::vector<std::size_t> selected_as(tensors.size());
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    selected_as[t] = t;
  }
  std::map<std::string, const any_criterion*> criteria;
  for (std::size_t r = 0; r < given.rules.size(); ++r) {
    const rule& one = given.rules[r];
    const auto takes = [&](const tensor_plan& tensor, bool by_full_name) {
      const auto fits = [&](layer_kind kind) {
        return kind == tensor.kind ||
               (kind == layer_kind::linear && tensor.kind == layer_kind::transposed_linear);
      };
      return (one.exclude || is_weight(tensor, by_full_name)) &&
             (one.kinds.empty() || std::any_of(one.kinds.begin(), one.kinds.end(), fits));
    };
    const auto found = about(
        [r] { return concat("rule ", r + 1); },
        [&] {
          check_rule(one);
          // Checkpoints, and pools, know a criterion by its name.
          const any_criterion& first = *criteria.emplace(one.by.name(), &one.by).first->second;
          if (first != one.by) {
            fail("another criterion is called \"", first.name(), "\" too; give each its own name");
          }
          return matching(one.names, tensors, takes);
        });
    for (const std::size_t t : found) {
      if (std::exchange(tensors[tensors[t].owner].rule, r) != r) {
        selected_as[tensors[t].owner] = t;
      }
    }
  }
  for (tensor_plan& tensor : tensors) {
    tensor.rule = tensors[tensor.owner].rule;
  }
  return selected_as;
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
