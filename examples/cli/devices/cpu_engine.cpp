#include "devices/engine.hpp"

namespace cli {
namespace {

class cpu_engine final : public engine {
 public:
  explicit cpu_engine(sec::cpu& ex) : ex_(ex) {}

  sec::model_masks<> prune(const sec::recipe& recipe, const sec::model& tensors) override {
    return sec::masks_for(ex_, tensors, recipe);
  }

  sec::quant_params<> quantize(const sec::quantization& given, const sec::unit& per,
                               const sec::any_view<>& in, const sec::any_view<>& out) override {
    auto params = sec::params_for(ex_, in, given, {.scaled_in = per, .ignores_zeros = true});
    sec::fake_quantize(ex_, in, params, out);
    return params;
  }

  /// Such a slab stays in the cache, and has few histograms.
  [[nodiscard]] slab_limits slab() const override { return {2 << 20, 256}; }

 private:
  sec::cpu& ex_;
};

}  // namespace

std::unique_ptr<engine> make_cpu_engine(sec::cpu& ex) { return std::make_unique<cpu_engine>(ex); }

}  // namespace cli
