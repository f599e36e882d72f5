#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "secateur/core/any_view.hpp"
#include "secateur/mask/mask_view.hpp"
#include "secateur/prune/budgets.hpp"
#include "secateur/quant/params.hpp"

namespace SECATEUR_NAMESPACE {

/// The default prunes nothing.
using layer_budget = std::variant<std::monostate, sparsity, prune_count, per_row, n_of_m>;

/// What a layer's weight must be afterwards.
template <memory_space Space = host>
struct layer_goal {
  /// Without an axis, `per_row` holds for each output, and `n_of_m` runs along the input axis: the
  /// one next to the outputs.
  layer_budget budget = {};
  /// What is pruned together.
  secateur::unit unit = {};
  /// What this prunes stays pruned, as under `tighten`. With no budget it is the result's mask.
  std::optional<mask_view<Space>> within = {};

  std::optional<any_grid> grid = {};
  /// What shares a scale. By default an output, or the format's groups along the input axis.
  std::optional<secateur::unit> per = {};
  /// Scales to use as they are, in place of `grid` and `per`.
  const quant_params<Space>* params = nullptr;

  /// The first axis or the last. The others, in row-major order, are the statistic's features.
  int output_axis = 0;
  /// The `sums()` of a `residual_statistic` that saw the same tokens as the solver's statistic.
  std::optional<any_view<Space>> residual = {};
};

/// How a `layer_solver` adjusts the weights that remain.
enum class correction : std::uint8_t {
  best,   ///< `admm` if anything is pruned, else `sweep`.
  sweep,  ///< GPTQ, SparseGPT, or both at once.
  admm,   ///< ADMM chooses the mask, least squares refit the rest, and the sweep rounds it.
  none,   ///< Only zero, by Wanda's score, and round.
};

/// How a goal is reached.
struct solver_options {
  correction method = correction::best;
  /// The share of the statistic's mean diagonal that is added to each entry of the diagonal.
  double damping = 0.01;
  /// The share of itself that is added as well.
  double own_damping = 0;
  /// How much of the way to go towards the dense model's outputs and the residual, from 0 to 1.
  double aim = 1;
  /// Sweeps the largest inputs first, while most weights are left to make up for them.
  bool activation_order = true;
  /// How many scales each unit tries. With 1 they are those of `min_max`.
  int scale_candidates = 12;
  /// Passes of coordinate descent after the sweep, on a grid.
  int polish_passes = 0;
  /// The mask grows to the budget over the first three quarters of them.
  int admm_steps = 20;
  /// ADMM's rho, for a statistic that is scaled to a unit diagonal.
  double admm_penalty = 1;
  /// The most steps of conjugate gradients in a refit.
  int refit_steps = 10;
};

namespace detail {

inline void check_options(const solver_options& options) {
  const auto require = [](const char* name, double value, double least, double most) {
    const bool in_range = value >= least && value <= most;
    if (!in_range) {
      fail("solver_options: ", name, " is ", value, " but must be in [", least, ", ", most, "]");
    }
  };
  require("method", static_cast<int>(options.method), 0, static_cast<int>(correction::none));
  require("damping", options.damping, 0, 1000);
  require("own_damping", options.own_damping, 0, 1000);
  require("aim", options.aim, 0, 1);
  require("scale_candidates", options.scale_candidates, 1, 1000);
  require("polish_passes", options.polish_passes, 0, 1000);
  require("admm_steps", options.admm_steps, 1, 100000);
  require("admm_penalty", options.admm_penalty, 0.001, 1000);
  require("refit_steps", options.refit_steps, 0, 100000);
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
