#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <secateur/core/any_view.hpp>
#include <secateur/cpu/executor.hpp>
#include <secateur/model/run/pruner.hpp>

#include "commands.hpp"

namespace cli {

struct pruned_model {
  sec::pruner pruner;
  sec::round_report report;
};

struct slab_limits {
  std::int64_t bytes;
  std::int64_t rows;
};

/// The work that --device moves. Inputs and results are on the host, where a pruner follows.
class engine {
 public:
  virtual ~engine() = default;

  /// One mask for each tensor, with the smallest `share` of all their elements pruned. It takes
  /// half the memory of a pruner, which holds old masks while it makes new ones.
  virtual std::vector<sec::mask<>> prune_smallest(double share,
                                                  std::span<const sec::any_view<>> tensors) = 0;

  /// The masks for a recipe's final targets.
  virtual pruned_model prune(const sec::recipe& recipe, const sec::model& tensors) = 0;

  /// Returns the parameters, or nothing if a value is not finite. Both views are contiguous.
  virtual std::optional<sec::quant_params<>> quantize(const grid_choice& options,
                                                      const sec::any_view<>& in,
                                                      const sec::any_view<>& out) = 0;

  /// The most that `quantize` should be given at once.
  [[nodiscard]] virtual slab_limits slab() const = 0;
};

std::unique_ptr<engine> make_cpu_engine(sec::cpu& ex);
std::unique_ptr<engine> make_gpu_engine(sec::cpu& host, sec::device which);

inline std::unique_ptr<engine> make_engine(sec::cpu& ex, const rewrite_options& options) {
  return options.gpu ? make_gpu_engine(ex, *options.gpu) : make_cpu_engine(ex);
}

}  // namespace cli
