#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include <secateur/io/checkpoint.hpp>

#include "model/network.hpp"
#include "support/files.hpp"

namespace test {

/// Every kind of state at once: Taylor sums by element and by channel, and observers of each form.
inline sec::recipe busy_recipe(const std::string& schedule) {
  return sec::io::parse_recipe(R"({"rules": [
    {"kinds": "linear", "by": "taylor", "global": 0.6, "max_sparsity": 0.7,
     "quantize": {"bits": 4, "symmetric": false, "observer": "moving_average", "rate": 0.3},
     "quantize_activations": {"observer": "percentile", "percent": 90, "bins": 16}},
    {"names": "head", "by": "taylor", "global": 0.6, "quantize": {"format": "nvfp4"}},
    {"names": "conv", "by": "taylor_square_of_sum", "unit": "channel", "sparsity": 0.5,
     "multiple_of": 2, "quantize": {"bits": 3, "per": "group:2", "observer": "percentile"}}],
    "schedule": )" + schedule + "}");
}

/// Pulls weights towards moving targets by SGD with momentum. All that a step depends on is in the
/// model or the pruner.
struct trainer : network {
  explicit trainer(std::uint64_t seed) {
    using enum sec::layer_kind;
    random source(seed);
    const auto add_layer = [&](const std::string& name, const extents& shape,
                               const sec::tensor_options& options) {
      const auto make = [&] {
        return tensor(draw(source, distribution::gaussian, shape, sec::dtype::float32), shape,
                      sec::dtype::float32, any_arrangement(source), source);
      };
      sec::model_tensor& made = add(name, make(), options);
      made.gradient = own(name + " gradient", make());
      made.state.emplace("momentum", own(name + " momentum", make()));
    };
    add_layer("conv", {8, 2, 1}, layer_of(convolution, 2, "bias"));
    add_layer("bias", {8}, {});
    add_layer("fc", {3, 8}, layer_of(linear));
    add_layer("head", {2, 16}, layer_of(linear));
    model.add("tied", model.at("head").values, layer_of(linear));
    model.add("generator", sec::tensor_view{&generator, {}}).pinned_to_host = true;
    generator = seed;
  }

  void step(executor& ex, sec::pruner& pruning) {
    std::mt19937_64 noise(generator);
    const auto next = [&] { return static_cast<double>(noise() % 2001) / 1000 - 1; };
    const sec::any_tensor batch = own("batch", tensor({next(), next(), next(), 9 * next()}, {4}));
    pruning.forward_activations(ex, "fc", batch, batch);
    const double pull = read(ex, "batch")[0];
    const char* const layers[] = {"conv", "bias", "fc", "head"};
    for (const std::string name : layers) {
      const sec::model_tensor& layer = model.at(name);
      const sec::any_tensor gradient = layer.gradient.value();
      pruning.forward(ex, name, layer.values, gradient);
      numbers error = read(ex, name + " gradient");
      std::for_each(error.begin(), error.end(), [&](double& value) { value -= next() + pull; });
      write(ex, name + " gradient", error);
      pruning.backward(ex, name, layer.values, gradient, gradient);
    }
    pruning.accumulate(ex, model);
    for (const std::string name : layers) {
      numbers weights = read(ex, name);
      numbers momentum = read(ex, name + " momentum");
      numbers gradient = read(ex, name + " gradient");
      pruning.ranks().sum(std::span(gradient));
      pruning.ranks().broadcast(std::as_writable_bytes(std::span(gradient)), 0);
      for (std::size_t i = 0; i < weights.size(); ++i) {
        momentum[i] = 0.9 * momentum[i] + gradient[i];
        weights[i] -= 0.1 * momentum[i];
      }
      write(ex, name, weights);
      write(ex, name + " momentum", momentum);
    }
    generator = noise();
    if (pruning.step(ex, model) && pruning.recipe().schedule.curve == sec::curve::lottery) {
      pruning.rewind(ex, model);
    }
    if (pruning.steps() == 1) {
      pruning.set_rewind_point(ex, model);
    }
    ex.wait();
  }

  std::uint64_t generator = 0;
};

}  // namespace test
