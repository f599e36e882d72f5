#pragma once

#include <cstdint>
#include <memory>

#include <secateur/model.hpp>

#include "commands.hpp"

namespace cli {

struct slab_limits {
  std::int64_t bytes;
  std::int64_t rows;
};

/// The work that --device moves. Inputs and results are on the host.
class engine {
 public:
  virtual ~engine() = default;

  virtual sec::model_masks<> prune(const sec::recipe& recipe, const sec::model& tensors) = 0;

  /// Rounds by parameters that zeros have no say in, and returns them. Both views are contiguous.
  virtual sec::quant_params<> quantize(const sec::quantization& given, const sec::unit& per,
                                       const sec::any_view<>& in, const sec::any_view<>& out) = 0;

  /// The most that `quantize` should be given at once.
  [[nodiscard]] virtual slab_limits slab() const = 0;
};

std::unique_ptr<engine> make_cpu_engine(sec::cpu& ex);
std::unique_ptr<engine> make_gpu_engine(sec::cpu& host, sec::device which);

inline std::unique_ptr<engine> make_engine(sec::cpu& ex, const rewrite_options& options) {
  return options.gpu ? make_gpu_engine(ex, *options.gpu) : make_cpu_engine(ex);
}

}  // namespace cli
