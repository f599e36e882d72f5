#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "devices/engine.hpp"
#include "input/layer_model.hpp"

// What the flags of prune mean, in the terms of a recipe.

namespace cli {

/// Refuses, before any work is done, a tensor that the options cannot be applied to.
void require_prunable(const prune_options& options, const layer& weight,
                      const model_source* gradients);

/// The number of outputs if whole ones go, which takes the entries of a bias with them; or else 0.
std::int64_t outputs_ranked(const prune_options& options, const layer& weight);

/// The masks of some weights and of the tensors that follow them, by the names of their layers.
/// There are several weights only under --scope global.
std::map<std::string, sec::mask<>> masks_of(sec::cpu& ex, engine& device,
                                            const prune_options& options,
                                            std::span<const layer> weights,
                                            const model_roles& roles,
                                            const model_source* gradients);

}  // namespace cli
