#pragma once

#include <optional>

#include "secateur/model/run/pruner.hpp"

// Rules that are run once, by a pruner's code but with none of its state. Neither call changes
// anything that it is given.

namespace SECATEUR_NAMESPACE {

/// What `params_for` should know of a weight.
struct params_options {
  /// It says where the outputs and inputs are, which the quantization's `per` goes by.
  layer_kind kind = layer_kind::other;
  /// Takes the place of both, as for a part of a weight whose `scaled_in` a plan has given.
  std::optional<unit> scaled_in = {};
  /// Whether an observer passes over zeros, as it does over what a pruner's mask prunes.
  bool ignores_zeros = false;
};

inline namespace SECATEUR_BASELINE {

/// The masks of a recipe's final targets: those of a new pruner after `tighten`, in half the
/// memory. It quantizes nothing. Shards, and criteria that `needs_batches()`, are an error.
template <executor Executor>
[[nodiscard]] model_masks<typename Executor::space_type> masks_for(Executor& ex,
                                                                   const model& tensors,
                                                                   const recipe& given) {
  return detail::choose_masks(ex, tensors, given);
}

/// The parameters that a new pruner would round this weight by. `fake_quantize` and `convert` take
/// them, and give its values and codes. Values that are not finite are skipped.
template <executor Executor>
[[nodiscard]] quant_params<typename Executor::space_type> params_for(
    Executor& ex, const any_tensor& weight, const quantization& given,
    const params_options& options = {}) {
  tensor_plan layer;
  layer.shape = weight.shape();
  layer.kind = options.kind;
  layer.axes = axes_of(options.kind, weight.rank());
  detail::settle_layer(layer);
  const unit per = options.scaled_in ? *options.scaled_in : detail::scales_of(given, layer);
  return detail::choose_weight_params(ex, weight, given, per, options.ignores_zeros);
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
