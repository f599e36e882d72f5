#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/model/describe/name_index.hpp"
#include "secateur/model/plan/layer_units.hpp"

// Which tensors the layers, rules and couplings of a recipe select.

namespace SECATEUR_NAMESPACE {
namespace detail {

class tensor_finder {
 public:
  /// The tensors must outlive it, with their names.
  explicit tensor_finder(const std::vector<tensor_plan>& tensors)
      : tensors_(tensors), index_(names_of(tensors)) {}

  /// The tensors that any of the globs matches, among those that `takes(tensor, by_full_name)`
  /// accepts. A glob that matches none is an error; no globs match all.
  template <class Takes>
  std::vector<std::size_t> matching(const std::vector<std::string>& globs, const Takes& takes) {
    std::vector<std::size_t> found;
    for (const std::string& glob : globs.empty() ? everything_ : globs) {
      const std::size_t before = found.size();
      const tensor_plan* refused = nullptr;
      for (const std::size_t t : index_.matching(glob)) {
        if (takes(tensors_[t], glob == tensors_[t].name)) {
          found.push_back(t);
        } else {
          refused = &tensors_[t];
        }
      }
      if (found.size() == before && refused == nullptr) {
        fail("\"", glob, "\" matches no tensor",
             tensors_.empty()
                 ? ""
                 : "; it must match a whole name, such as \"" + tensors_[0].name + '"');
      }
      if (found.size() == before) {
        fail(globs.empty() ? "it" : '"' + glob + '"', " matches no floating tensor of the right ",
             "rank and kind; ", named(refused->name), " has shape ", refused->shape, " and kind ",
             refused->kind, refused->is_floating ? "" : ", and is not floating",
             secateur::is_weight(refused->kind) ? "" : ", which only a full name selects");
      }
    }
    std::sort(found.begin(), found.end());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }

  std::vector<std::size_t> members(const coupling& given) {
    if (given.names.empty()) {
      fail("it names no tensor");
    }
    return matching(given.names, [](const tensor_plan& one, bool by_full_name) {
      return one.is_floating && one.shape.rank() > 0 &&
             (by_full_name || one.kind != layer_kind::head);
    });
  }

 private:
  static std::vector<std::string_view> names_of(const std::vector<tensor_plan>& tensors) {
    std::vector<std::string_view> names;
    names.reserve(tensors.size());
    for (const tensor_plan& one : tensors) {
      names.emplace_back(one.name);
    }
    return names;
  }

  const std::vector<tensor_plan>& tensors_;
  name_index index_;
  std::vector<std::string> everything_{"*"};
};

}  // namespace detail

/// Gives the tensors the kinds, groups and axes that the recipe's `layers` state, and checks each
/// against its shape. The rules have no say. Doing it twice changes nothing.
inline void state_facts(const recipe& given, std::vector<tensor_plan>& tensors) {
  detail::tensor_finder finder(tensors);
  const auto takes = [](const tensor_plan& tensor, bool by_full_name) {
    return tensor.is_floating && (by_full_name || tensor.shape.rank() >= 2);
  };
  for (std::size_t i = 0; i < given.layers.size(); ++i) {
    const layer_facts& facts = given.layers[i];
    const auto found = detail::about([i] { return detail::concat("layers entry ", i + 1); },
                                     [&] { return finder.matching(facts.names, takes); });
    for (const std::size_t t : found) {
      tensor_plan& tensor = tensors[t];
      tensor.kind = facts.kind.value_or(tensor.kind);
      tensor.groups = facts.groups.value_or(tensor.groups);
      tensor.axes =
          facts.axes.value_or(facts.kind ? axes_of(tensor.kind, tensor.shape.rank()) : tensor.axes);
    }
  }
  std::vector<std::string_view> stacked_biases;
  for (tensor_plan& tensor : tensors) {
    detail::about_tensor(tensor.name, [&] { detail::settle_layer(tensor); });
    if (tensor.axes.batch) {
      stacked_biases.emplace_back(tensor.bias);
    }
  }
  std::sort(stacked_biases.begin(), stacked_biases.end());
  for (tensor_plan& tensor : tensors) {
    if (std::binary_search(stacked_biases.begin(), stacked_biases.end(), tensor.name)) {
      tensor.kind = layer_kind::bias;
      tensor.axes = axes_of(tensor.kind, tensor.shape.rank());
    }
  }
}

namespace detail {

/// Gives each tensor its rule. Every name of a shared weight gets the last that selects any of
/// them.
class rule_assignment {
 public:
  rule_assignment(const recipe& given, std::vector<tensor_plan>& tensors,
                  int version = recipe_version)
      : selected_as(tensors.size()),
        tensors_(tensors),
        finder_(tensors),
        tables_(tensors.size()),
        named_by_(tensors.size(), given.rules.size()) {
    std::iota(selected_as.begin(), selected_as.end(), 0);
    for (std::size_t t = 0; version > 1 && t < tensors.size(); ++t) {
      if (tensors[t].kind == layer_kind::embedding || tensors[t].kind == layer_kind::head) {
        tables_[tensors[t].owner].push_back(t);
      }
    }
    std::map<std::string, const any_criterion*> criteria;
    for (std::size_t r = 0; r < given.rules.size(); ++r) {
      const rule& one = given.rules[r];
      about([r] { return concat("rule ", r + 1); },
            [&] {
              check_rule(one);
              // Checkpoints, and pools, know a criterion by its name.
              const any_criterion& first = *criteria.emplace(one.by.name(), &one.by).first->second;
              if (first != one.by) {
                fail("another criterion is called \"", first.name(),
                     "\" too; give each its own name");
              }
              assign(one, r);
            });
    }
    for (tensor_plan& tensor : tensors) {
      tensor.rule = tensors[tensor.owner].rule;
      tensor.spared_by = tensors[tensor.owner].spared_by;
    }
  }

  /// For each owner, the tensor under whose name its rule selected it.
  std::vector<std::size_t> selected_as;

 private:
  static bool selects(const rule& one, const tensor_plan& tensor, bool by_full_name) {
    const auto fits = [&](layer_kind kind) {
      return kind == tensor.kind || (kind == layer_kind::linear && is_linear(tensor.kind));
    };
    const bool is_usual = tensor.shape.rank() >= 2 && secateur::is_weight(tensor.kind);
    return (one.exclude || (tensor.is_floating && (by_full_name || is_usual))) &&
           (one.kinds.empty() || std::any_of(one.kinds.begin(), one.kinds.end(), fits));
  }

  /// Whether a rule that lacks its full name must leave the tensor unpruned.
  [[nodiscard]] bool spares(const rule& one, const tensor_plan& tensor) const {
    const std::vector<std::size_t>& tables = tables_[tensor.owner];
    if (!has_budget(one) || tensor.shape.size() == 0) {
      return false;
    }
    const bool is_blanket = one.names.empty() && one.kinds.empty() && is_by_channels(unit_of(one));
    return std::any_of(tables.begin(), tables.end(), [&](std::size_t t) {
      return (is_blanket && tensors_[t].kind == layer_kind::embedding) ||
             about_tensor(tensor.name, [&] {
               return takes_whole_rows(lay_over(unit_of(one), tensor), tensors_[t]);
             });
    });
  }

  void assign(const rule& one, std::size_t r) {
    const auto found =
        finder_.matching(one.names, [&](const tensor_plan& tensor, bool by_full_name) {
          const bool taken = selects(one, tensor, by_full_name);
          named_by_[tensor.owner] = taken && by_full_name ? r : named_by_[tensor.owner];
          return taken;
        });
    bool prunes_any = false;
    for (const std::size_t t : found) {
      const std::size_t first = tensors_[t].owner;
      tensor_plan& owner = tensors_[first];
      if (owner.rule == r || owner.spared_by == r) {
        continue;
      }
      const bool spared = named_by_[first] != r && spares(one, tensors_[t]);
      prunes_any = prunes_any || !spared;
      if (!spared) {
        owner.spared_by.reset();
      } else if (!owner.rule || owner.spared_by != owner.rule || one.quantize ||
                 one.quantize_activations) {
        owner.spared_by = r;  // unless an earlier rule that spared it stays in force
      }
      if (!spared || one.quantize || one.quantize_activations) {
        owner.rule = r;
        selected_as[first] = t;
      }
    }
    if (!prunes_any) {
      fail(
          "it selects only embeddings and heads, from which it would take whole rows or channels; ",
          "to prune ", named(tensors_[found[0]].name), " so, give its full name");
    }
  }

  std::vector<tensor_plan>& tensors_;
  tensor_finder finder_;
  std::vector<std::vector<std::size_t>>
      tables_;  ///< Each owner's names that are embeddings or heads.
  std::vector<std::size_t>
      named_by_;  ///< The latest rule that gave one of an owner's names in full.
};

/// Whether its rule prunes it.
inline bool is_ranked(const recipe& given, const tensor_plan& tensor) {
  return tensor.rule && tensor.rule != tensor.spared_by && has_budget(given.rules[*tensor.rule]);
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
