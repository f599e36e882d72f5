#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "devices/engine.hpp"
#include "input/layer_model.hpp"

// What the flags of prune mean, in the terms of a recipe.

namespace cli {

/// Refuses, before any work is done, a tensor that the options cannot be applied to.
void require_prunable(const prune_options& options, const layer& weight,
                      const model_source* gradients);

/// Whether whole outputs go, which takes the entries of a bias with them.
bool prunes_outputs(const prune_options& options, const layer& weight);

/// The masks of some weights and their biases. There are several weights only under --scope global.
class allocation {
 public:
  allocation(sec::cpu& ex, engine& device, const prune_options& options,
             std::span<const layer> weights, const model_roles& roles,
             const model_source* gradients);

  /// By the name of a layer or of its bias.
  [[nodiscard]] const sec::mask<>& of(const std::string& name);

 private:
  bool rank_elements(engine& device, double share, std::span<const layer> weights);
  void join_experts(const layer& stack);

  sec::cpu& ex_;
  std::optional<sec::pruner> pruner_;
  std::map<std::string, sec::mask<>> own_;  ///< Those that the pruner does not hold.
};

}  // namespace cli
