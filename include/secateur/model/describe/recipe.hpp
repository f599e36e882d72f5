#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "secateur/model/describe/any_criterion.hpp"
#include "secateur/model/describe/regrowth.hpp"
#include "secateur/model/describe/schedule.hpp"
#include "secateur/quant/entropy.hpp"
#include "secateur/quant/policies.hpp"

namespace SECATEUR_NAMESPACE {

/// One unit for each output channel, wherever the tensor's `layer_kind` puts them.
struct output_channels {};

/// Runs of `size` neighbours along the input axis, wherever the kind puts that.
struct input_groups {
  std::int64_t size = 1;
};

/// A unit for tensors of any kind and rank. `blocks` have extent 1 on the axes that they leave out.
/// The default is the usual unit of the criterion or grid.
using rule_unit = std::variant<std::monostate, elements, output_channels, channels, groups, blocks,
                               whole_tensor, input_groups>;

/// The default prunes nothing.
using any_budget = std::variant<std::monostate, sparsity, prune_count, per_row, n_of_m, global>;

/// What a share is a share of.
enum class counting : std::uint8_t { units, weights };

/// The ways to choose a range that a recipe can name.
using any_observer_policy = std::variant<min_max, moving_average, percentile, mse, entropy>;

/// How a rule rounds a weight or a layer's inputs: to which levels, and with which scales.
struct quantization {
  any_grid grid = {};
  /// By default a weight has a scale for each output channel (each entry, in an embedding), or for
  /// each of its format's groups along the input axis. Activations have one scale.
  rule_unit per = {};
  /// By default a weight's range is its latest, and that of activations a moving average.
  std::optional<any_observer_policy> observer = {};
};

/// How the weights that remain make up for those that are pruned or rounded.
enum class correct_by : std::uint8_t { none, best, gptq, sparsegpt, admm };

inline std::string to_string(correct_by method) {
  constexpr const char* names[] = {"none", "best", "gptq", "sparsegpt", "admm"};
  return names[static_cast<std::size_t>(method)];
}

/// How the tensors of a rule divide its share among them.
enum class layer_shares : std::uint8_t {
  even,  ///< Each loses the share.
  erk,   ///< Each keeps weights in proportion to the sum of its extents (Evci et al., 2020).
  owl,   ///< Those with more of the recipe's `outliers` keep more (Yin et al., 2024).
};

inline std::string to_string(layer_shares shares) {
  constexpr const char* names[] = {"even", "erk", "owl"};
  return names[static_cast<std::size_t>(shares)];
}

/// Selects tensors, and says what to do with them.
struct rule {
  /// Names or globs, of which one must match; empty matches all. A tensor that has a rank below 2,
  /// or a kind that is no weight, is selected only by its full name, or by an exclusion. Whole rows
  /// of an embedding or a head go only by its full name too.
  std::vector<std::string> names = {};
  /// Likewise. With both, a tensor needs a name and a kind.
  std::vector<layer_kind> kinds = {};
  /// Leaves the tensors as they are.
  bool exclude = false;

  any_criterion by = {};
  /// By default `elements` or `output_channels`, as the criterion's traits say.
  rule_unit unit = {};
  any_budget budget = {};
  /// For `sparsity` and `global`. Weights prune the shortest prefix that reaches the count.
  counting count = counting::units;
  /// Rules with the same `global` budget, criterion, unit, count and pool rank together.
  std::string pool = {};

  // Limits on the units of each tensor, for `sparsity`, `prune_count` and `global`.
  double min_sparsity = 0;
  double max_sparsity = 1;
  std::int64_t min_kept = 0;
  /// The channels that are kept.
  std::int64_t multiple_of = 1;

  std::optional<quantization> quantize = {};
  /// One stream of activations for each selected name, as a rule the layer's input.
  std::optional<quantization> quantize_activations = {};

  /// Lets a `global` share below 1 take every unit of a tensor. Otherwise each keeps one.
  bool may_empty = false;
  /// For a criterion or a regrowth that draws at random. Each tensor draws by this and its name.
  std::uint64_t seed = 0;
  /// Correcting takes calibration data, so a pruner does not prune or round such a tensor by
  /// itself. It is given the results, by `set_mask` and `set_params`.
  correct_by correct = correct_by::none;
  /// For `sparsity` or `per_row`, of single elements. Together the tensors still lose the share.
  layer_shares shares = layer_shares::even;
  /// Under `owl`, the shares of the tensors span twice this.
  double spread = 0.08;
  /// For single elements, and a criterion that keeps no statistic.
  std::optional<regrowth> regrow = {};
};

/// A stretch of a tensor's output channels, in which each `width` neighbours belong to one unit of
/// a coupling: the heads in a fused projection, or a layer's share of a concatenation.
struct coupled_part {
  std::string name = {};
  std::int64_t first = 0;  ///< Its first channel.
  std::int64_t units = 1;
  std::int64_t width = 1;
  std::int64_t first_unit = 0;
};

/// Tensors, by name or glob, that lose the same output channels. Those that rules prune are scored
/// together, by the sum of their scores, and the others follow.
struct coupling {
  /// Each has one channel for each unit.
  std::vector<std::string> names = {};
  /// A tensor may have parts in several couplings, but each of its channels in only one.
  std::vector<coupled_part> parts = {};
  /// Equal runs of units that each lose as many, as those of a `chunk` must.
  std::int64_t groups = 1;
};

/// What a recipe knows of some tensors and their model may not, as that of a file does not.
struct layer_facts {
  std::vector<std::string> names = {};
  std::optional<layer_kind> kind = {};
  std::optional<std::int64_t> groups = {};
  /// Without them, a `kind` brings its own.
  std::optional<layer_axes> axes = {};
};

/// What to do with a model. For each tensor the last rule that selects it wins.
struct recipe {
  std::vector<rule> rules = {};
  secateur::schedule schedule = {};
  std::vector<coupling> couplings = {};
  std::vector<layer_facts> layers = {};
  /// By the name of a tensor, that of the other tensor which its criterion reads, if it reads one.
  std::map<std::string, std::string> siblings = {};
  /// For `owl`: by the name of a tensor, the share of outliers that `outliers_of` has measured.
  std::map<std::string, double> outliers = {};
};

}  // namespace SECATEUR_NAMESPACE
