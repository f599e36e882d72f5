#pragma once

#include <span>
#include <vector>

#include "engine.hpp"
#include "selection.hpp"

namespace cli {

/// Refuses, before any work is done, a tensor that the options cannot be applied to.
void require_prunable(const prune_options& options, const stored_tensor& weight,
                      const safetensors_model* gradients);

/// One mask for each weight. There are several weights only under --scope global.
std::vector<sec::mask<>> allocate_masks(engine& device, const prune_options& options,
                                        std::span<const stored_tensor* const> weights,
                                        const safetensors_model* gradients);

/// Whether whole channels of axis 0 go, which takes the entries of a bias with them.
bool prunes_outputs(const prune_options& options, const stored_tensor& weight);

}  // namespace cli
