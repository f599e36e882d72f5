// A criterion of one's own, with a statistic that the pruner accumulates, saves and restores:
// relative importance and activations, or RIA (Zhang et al., 2024). It checks its own mask.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

#include <secateur/io/checkpoint.hpp>
#include <secateur/model.hpp>

namespace sec = secateur;

namespace {

/// A weight's shares of its row and of its column, times the root of its input's norm.
struct ria_score {
  SECATEUR_HD double operator()(double weight, double row, double column, double squares) const {
    const double size = std::abs(weight);
    return size == 0 ? 0 : (size / row + size / column) * std::sqrt(std::sqrt(squares));
  }
};

struct ria {
  static constexpr sec::criterion_traits traits{.statistic = sec::statistic_of::inputs,
                                                .units = sec::ranked_units::elements,
                                                .shards = sec::over_shards::whole_tensor,
                                                .is_signed = false};

  template <class Space>
  [[nodiscard]] auto measure(const sec::activation_batch<Space>& inputs) const {
    return inputs.sums_of_power(2);
  }

  /// It takes the weights as they are stored, so masks must have been applied, as `step` does.
  template <class Executor, class Space>
  auto operator()(Executor& ex, const sec::criterion_input<Space>& in) const {
    if (in.stack_axis) {
      throw sec::error("ria ranks single layers, not stacks");
    }
    // The sum of |w| at each index of an axis, repeated along the others.
    const auto sums_along = [&](int axis) {
      const auto sums = in.template temporary<double>(ex, sec::shape{in.weight.extent(axis)});
      sec::scores(ex, sec::l1{in.weight, sec::channels{axis}}, sums);
      std::vector<std::int64_t> steps(in.weight.rank());
      steps[axis] = 1;
      return sec::tensor_view{ex.space(), sums.data(), in.weight.shape(), sec::strides(steps)};
    };
    return sec::score{ria_score{}, in.weight, sums_along(in.output_axis), sums_along(in.input_axis),
                      in.spread(in.statistic().sums())};
  }
};

constexpr int outputs = 16;
constexpr int features = 32;
constexpr int rows = 20;

/// Whether the kept weights of each output score above its pruned ones, by plain loops.
bool is_ria(const sec::mask_view<>& kept, const std::vector<float>& w,
            const std::vector<float>& x) {
  std::vector<double> row(outputs);
  std::vector<double> column(features);
  std::vector<double> squares(features);
  for (int i = 0; i < outputs * features; ++i) {
    row[i / features] += std::abs(w[i]);
    column[i % features] += std::abs(w[i]);
  }
  for (int i = 0; i < rows * features; ++i) {
    squares[i % features] += std::pow(x[i], 2);
  }
  for (int out = 0; out < outputs; ++out) {
    std::vector<std::pair<double, bool>> order;
    for (int in = 0; in < features; ++in) {
      const int i = out * features + in;
      order.emplace_back(
          std::abs(w[i]) * (1 / row[out] + 1 / column[in]) * std::pow(squares[in], 0.25), kept[i]);
    }
    std::sort(order.begin(), order.end());
    for (int rank = 0; rank < features; ++rank) {
      if (order[rank].second != (rank >= features / 2)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

int main() try {
  std::mt19937 bits(1);
  std::normal_distribution<float> normal;
  std::vector<float> w(std::size_t{outputs} * features);
  std::vector<float> x(std::size_t{rows} * features);
  std::generate(w.begin(), w.end(), [&] { return normal(bits); });
  std::generate(x.begin(), x.end(), [&] { return std::exp(normal(bits)); });
  const auto half_of_x = [&](std::size_t which) {
    return sec::tensor_view{x.data() + which * x.size() / 2, {rows / 2, features}};
  };

  sec::cpu ex;
  sec::model net;
  net.add("fc.weight", sec::tensor_view{w.data(), {outputs, features}}, {sec::layer_kind::linear});
  const sec::criterion_table own{sec::make_criterion<sec::cpu>("ria", ria{})};
  sec::pruner first{ex, net,
                    sec::io::parse_recipe(R"({"rules": [{"by": "ria", "per_row": 0.5}]})", own)};
  first.accumulate_inputs(ex, "fc.weight", half_of_x(0));

  // Calibration stops here, and goes on from a checkpoint.
  const sec::io::checkpoint saved(
      sec::io::safetensors_file::from_bytes(sec::io::checkpoint_writer().add(first).bytes()));
  sec::pruner resumed = saved.load_pruner({.criteria = own});
  resumed.accumulate_inputs(ex, "fc.weight", half_of_x(1));
  const sec::round_report report = resumed.tighten(ex, net);

  const bool is_right = is_ria(resumed.mask_of(ex, "fc.weight").view(), w, x);
  std::cout << "ria pruned " << report.pruned << " of " << report.weights << " weights, "
            << (is_right ? "as" : "but NOT as") << " plain loops do\n";
  return is_right ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
