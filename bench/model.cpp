#include <cmath>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <secateur/model.hpp>

#include "inputs.hpp"
#include "on_cpu.hpp"

namespace bench {
namespace {

/// Half of a billion weights, in 300 tensors whose sizes differ tenfold and whose scales are
/// log-normal with this spread. Each must lose from 30% to 70%. `before` is the fraction of all
/// that which an earlier round has done.
void add_limited(const std::string& name, float spread, double before = 0) {
  using T = sec::bfloat16;
  add<T>(name, [=](sec::cpu& ex, const auto& time) {
    constexpr std::int64_t width = 4000;
    constexpr std::int64_t height = 250'000;
    tensor<T> all = gaussian_tensor<T>({height, width});
    const auto w = all.view();
    std::mt19937 random(3);
    std::normal_distribution<float> normal;
    sec::model tensors;
    const auto boundary = [](std::int64_t i) { return height * (9 * i * i + 600 * i) / 990'000; };
    for (int i = 0; i < 300; ++i) {
      const sec::tensor_view part{&w(boundary(i), 0), {boundary(i + 1) - boundary(i), width}};
      const float scale = std::exp(spread * normal(random));
      std::transform(part.data(), part.data() + part.size(), part.data(),
                     [=](T value) { return T(value * scale); });
      tensors.add(std::to_string(i), part);
    }
    const sec::recipe half{
        {{.budget = sec::global{0.5}, .min_sparsity = 0.3, .max_sparsity = 0.7}}};
    std::optional<sec::pruner> pruning;
    time({read(w), [&] { pruning.value().tighten(ex, tensors); },
          [&] { pruning.emplace(ex, tensors, half).tighten(ex, tensors, before); }});
  });
}

void add_small_tensors() {
  add<float>("apply_300_small_tensors", [](sec::cpu& ex, const auto& time) {
    tensor<float> copy = gaussian_tensor<float>({300, 64, 64});
    sec::model tensors;
    for (int i = 0; i < 300; ++i) {
      tensors.add(std::to_string(i), sec::tensor_view{&copy.view()(i, 0, 0), {64, 64}});
    }
    sec::pruner pruning(ex, tensors, {{{.budget = sec::sparsity{0.5}}}});
    pruning.tighten(ex, tensors);
    time({scale_in_place(copy.view()), [&] { pruning.apply(ex, tensors); }});
  });
}

}  // namespace

void add_model_benchmarks() {
  add_limited("limits_billion_few_held", 0.25F);
  add_limited("limits_billion_half_held", 0.75F);
  add_limited("limits_billion_most_held", 4);
  add_limited("limits_billion_later_round", 0.75F, 0.8);
  add_small_tensors();
}

}  // namespace bench
