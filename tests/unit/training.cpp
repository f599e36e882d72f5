#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include <secateur/secateur.hpp>

#include "support/errors.hpp"
#include "support/tensor.hpp"

namespace test {
namespace {

using floats = std::vector<float>;

constexpr sec::int_grid int4{.bits = 4, .symmetric = false, .scale_dtype = sec::dtype::float16};

sec::tensor_view<float> matrix(floats& values) { return {values.data(), {values.size() / 8, 8}}; }

floats gaussian_batch(std::uint64_t seed, std::size_t size = 64) {
  random source(seed);
  floats values(size);
  std::generate(values.begin(), values.end(), [&] { return static_cast<float>(source.normal()); });
  return values;
}

/// Pulls a masked, quantized weight towards a target by gradient descent.
struct trainer {
  void train(sec::cpu& ex, int steps) {
    const floats target = gaussian_batch(2);
    for (floats step(weight.size()); steps > 0; --steps) {
      const sec::masked input{matrix(weight), bits};
      state.forward(ex, input, matrix(used));
      std::transform(used.begin(), used.end(), target.begin(), step.begin(),
                     [](float y, float wanted) { return 0.1F * (y - wanted); });
      state.backward(ex, input, matrix(step), matrix(step));
      std::transform(weight.begin(), weight.end(), step.begin(), weight.begin(), std::minus{});
    }
  }

  sec::qat_state<sec::moving_average> state;
  sec::mask<> bits;
  floats weight = gaussian_batch(1);
  floats used = floats(64);
};

trainer new_trainer(sec::cpu& ex) {
  return {{ex, sec::moving_average{0.2}, int4, sec::groups{4}, {8, 8}}, {ex, {8, 8}}};
}

TEST_CASE("converting in the middle of training changes nothing, and exports the trained grid") {
  sec::cpu ex;
  trainer straight = new_trainer(ex);
  trainer interrupted = straight;
  straight.train(ex, 10);
  interrupted.train(ex, 5);
  const auto packed = sec::convert(ex, matrix(interrupted.weight), interrupted.state.params());
  floats exported(64);
  sec::dequantize(ex, packed, matrix(exported));
  interrupted.state.evaluate(ex, matrix(interrupted.weight), matrix(interrupted.used));
  CHECK(exported == interrupted.used);
  interrupted.train(ex, 5);
  CHECK(interrupted.weight == straight.weight);
  CHECK(interrupted.weight != gaussian_batch(1));
}

TEST_CASE("stored codes and scales alone lead back to a trainable state on the same grid") {
  sec::cpu ex;
  trainer first = new_trainer(ex);
  first.train(ex, 5);
  const auto packed = sec::convert(ex, matrix(first.weight), first.state.params());
  const std::vector codes(packed.codes().data(), packed.codes().data() + packed.codes().size());
  std::vector<sec::half> scales;
  std::vector<std::int8_t> zero_points;
  for (int i = 0; i < 16; ++i) {
    scales.emplace_back(packed.params().scales()[i]);
    zero_points.push_back(static_cast<std::int8_t>(packed.params().zero_points()[i]));
  }

  const sec::quantized_tensor<> loaded{ex,
                                       sec::tensor_view{codes.data(), {32}},
                                       {8, 8},
                                       {ex,
                                        int4,
                                        sec::groups{4},
                                        {8, 8},
                                        sec::tensor_view{scales.data(), {8, 2}},
                                        sec::tensor_view{zero_points.data(), {8, 2}}}};
  trainer second{{ex, sec::moving_average{}, loaded.params()}, first.bits};
  sec::dequantize(ex, loaded, matrix(second.weight));
  const auto again = sec::convert(ex, matrix(second.weight), second.state.params());
  CHECK(std::equal(codes.begin(), codes.end(), again.codes().data()));
  const floats resumed_from = second.weight;
  second.train(ex, 5);
  CHECK(second.weight != resumed_from);
  CHECK(std::equal(scales.begin(), scales.end(), second.state.params().scales().data()));
}

TEST_CASE("a saved observer and parameters resume training exactly") {
  sec::cpu ex;
  trainer first = new_trainer(ex);
  first.train(ex, 5);
  trainer second = new_trainer(ex);
  second.weight = first.weight;
  second.state.observer().restore(ex, first.state.observer().state(ex));
  CHECK_ERROR("set of parameters", second.state.set_params({ex, int4, 1.0}));
  second.state.set_params(first.state.params());
  CHECK(second.state.params().scales()[3] == first.state.params().scales()[3]);
  first.train(ex, 5);
  second.train(ex, 5);
  CHECK(second.weight == first.weight);
}

TEST_CASE("pruned weights stay 0, whether pruning or quantization comes first") {
  sec::cpu ex;
  for (const int steps_before : {0, 5}) {
    for (const bool quantizing : {true, false}) {
      trainer one = new_trainer(ex);
      one.state.set_quantizing(quantizing);
      one.train(ex, steps_before);
      sec::allocate(ex, sec::level{matrix(one.weight)}, sec::n_of_m{2, 4}, one.bits);
      sec::apply(ex, one.bits, matrix(one.weight));
      one.train(ex, 10);
      CHECK(sec::to_mask(ex, matrix(one.weight)) == one.bits);
      CHECK(sec::mask_or(ex, sec::to_mask(ex, matrix(one.used)), one.bits) == one.bits);
    }
  }
}

TEST_CASE("activations may change shape, and only observing moves their scale") {
  sec::cpu ex;
  sec::qat_state state{ex, sec::min_max{}, sec::int_grid{.symmetric = false, .is_signed = false}};
  tensor train = {{0, 0.3, 1}, {3}};
  tensor large = {{0, 100, 50, 0.3}, {2, 2}};
  tensor out = large;
  CHECK_ERROR("observed nothing", state.evaluate(ex, large.view(), out.view()));
  state.forward(ex, train.view(), train.view());
  state.evaluate(ex, large.view(), out.view());
  CHECK(out.values()[1] == 1);
  state.set_observing(false);
  state.forward(ex, large.view(), out.view());
  CHECK_ERROR("[3]", (state.set_observing(true), state.forward(ex, large.view(), train.view())));
  CHECK(state.params().scales()[0] == 1.0F / 255);

  state.set_quantizing(false);
  state.forward(ex, large.view(), out.view());
  CHECK(out.values() == large.values());
  CHECK(state.params().scales()[0] == 100.0F / 255);

  sec::qat_state by_feature{ex, sec::min_max{}, sec::int_grid{}, sec::channels{-1}, {2}};
  by_feature.forward(ex, large.view(), out.view());
  tensor deeper({1, 1, 1, 255, 1, 1}, {1, 3, 2});
  by_feature.forward(ex, deeper.view(), deeper.view());
  CHECK(by_feature.params().scales()[1] == 2);
  CHECK_ERROR("needs scales of shape [3]", by_feature.forward(ex, train.view(), train.view()));
}

TEST_CASE("a learned scale descends to a smaller error, and never leaves the usable range") {
  sec::cpu ex;
  floats x = gaussian_batch(3, 4096);
  floats residual(x.size());
  sec::quant_params params{ex, sec::int_grid{.bits = 3}, 0.1};
  float scale = 0.1F;
  const sec::tensor_view scale_view{&scale, {}};
  std::vector<double> errors;
  for (int step = 0; step < 100; ++step) {
    sec::fake_quantize(ex, matrix(x), params, matrix(residual));
    std::transform(residual.begin(), residual.end(), x.begin(), residual.begin(), std::minus{});
    errors.push_back(sec::scores(ex, sec::l2{matrix(residual), sec::whole_tensor{}})[0]);
    float gradient = 0;
    sec::scale_gradient(ex, matrix(x), matrix(residual), params, sec::tensor_view{&gradient, {}},
                        sec::lsq_factor(params.grid(), x.size()));
    scale -= 0.005F * gradient;
    params.set_learned(ex, scale_view);
  }
  CHECK(errors.back() < 0.4 * errors.front());

  scale = -1;
  params.set_learned(ex, scale_view);
  scale = std::nanf("");
  CHECK_ERROR("scale 0 is", params.set_learned(ex, scale_view));
  CHECK(params.scales()[0] == 0x1p-23F);

  scale = 0.25F;
  sec::qat_state state{ex, sec::min_max{}, params.grid()};
  CHECK_ERROR("observed nothing", state.set_learned(ex, scale_view));
  state.set_params(params);
  state.set_learned(ex, scale_view);
  CHECK(state.params().scales()[0] == scale);
}

}  // namespace
}  // namespace test
