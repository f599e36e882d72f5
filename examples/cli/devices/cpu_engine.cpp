#include "devices/engine_work.hpp"

namespace cli {
namespace {

class cpu_engine final : public engine {
 public:
  explicit cpu_engine(sec::cpu& ex) : ex_(ex) {}

  std::vector<sec::mask<>> prune_smallest(double share,
                                          std::span<const sec::any_view<>> tensors) override {
    return prune_smallest_on(ex_, share, tensors, [](const sec::any_view<>& view) { return view; });
  }

  pruned_model prune(const sec::recipe& recipe, const sec::model& tensors) override {
    return prune_on(ex_, recipe, tensors);
  }

  std::optional<sec::quant_params<>> quantize(const grid_choice& options, const sec::any_view<>& in,
                                              const sec::any_view<>& out) override {
    return quantize_on(ex_, options, in, out);
  }

  /// Such a slab stays in the cache, and has few histograms.
  [[nodiscard]] slab_limits slab() const override { return {2 << 20, 256}; }

 private:
  sec::cpu& ex_;
};

}  // namespace

std::unique_ptr<engine> make_cpu_engine(sec::cpu& ex) { return std::make_unique<cpu_engine>(ex); }

}  // namespace cli
