#include <doctest/doctest.h>

#include <cmath>
#include <limits>
#include <vector>

#include <secateur/secateur.hpp>

#include "support/errors.hpp"
#include "support/tensor.hpp"

namespace test {
namespace {

using values = std::vector<double>;

constexpr double inf = std::numeric_limits<double>::infinity();
constexpr sec::int_grid int8{};
constexpr sec::int_grid affine{.symmetric = false};

tensor vector(const values& given) { return {given, {std::ssize(given)}}; }

values fake(const sec::quant_params<>& params, tensor x) {
  sec::cpu ex;
  sec::fake_quantize(ex, x.view(), params);
  return x.values();
}

template <class Policy>
sec::observer<Policy> after(Policy policy, const std::vector<values>& batches) {
  sec::cpu ex;
  sec::observer watcher{ex, policy, affine};
  for (const values& batch : batches) {
    watcher.update(ex, vector(batch).view());
  }
  return watcher;
}

TEST_CASE("the zero point is added after rounding, in fake quantization and conversion alike") {
  sec::cpu ex;
  const sec::quant_params params{ex, affine, 1, 1};
  tensor x = vector({0.5, 1.5, 2.5, -0.5});
  CHECK(same_bits(fake(params, x), {0, 2, 2, 0}));
  sec::dequantize(ex, sec::convert(ex, x.view(), params), x.view());
  CHECK(same_bits(x.values(), {0, 2, 2, 0}));
}

TEST_CASE("huge and infinite values saturate, to the grid and to the dtype") {
  sec::cpu ex;
  const values top(2, 127 * 0.1F);
  CHECK(fake({ex, int8, 0.1}, vector({1e18, inf})) == top);
  CHECK(fake({ex, int8, sec::channels{0}, {2}, vector({0.1, 0.1}).view()}, vector({1e18, inf})) ==
        top);
  CHECK(fake({ex, int8, 1000}, {{65504, -inf}, {2}, sec::dtype::float16}) == values{65504, -65504});
}

TEST_CASE("grids, scales and zero points that cannot work are refused with their values") {
  sec::cpu ex;
  CHECK_ERROR("bits is 1 ", sec::any_grid(sec::int_grid{.bits = 1}));
  CHECK_ERROR("bits is 17", sec::any_grid(sec::int_grid{.bits = 17}));
  CHECK_ERROR("not float64", sec::any_grid(sec::int_grid{.scale_dtype = sec::dtype::float64}));
  CHECK_ERROR("mxfp4 fixes",
              sec::any_grid(sec::float_grid{sec::float_format::mxfp4, sec::dtype::float16}));
  for (const double scale : {0.0, -1.0, std::nan(""), inf, 1e-40, 1e39}) {
    CHECK_ERROR("scale 0 is", sec::quant_params{ex, int8, scale});
  }
  for (const double scale : {1e-9, 1e5}) {
    CHECK_ERROR("scale 0 is",
                sec::quant_params{ex, sec::int_grid{.scale_dtype = sec::dtype::float16}, scale});
  }
  CHECK_ERROR("scale 1 is -2",
              sec::quant_params{ex, int8, sec::channels{0}, {2}, vector({1, -2}).view()});
  CHECK_ERROR("the scales have shape [2]",
              sec::quant_params{ex, int8, sec::channels{0}, {3, 2}, vector({1, 2}).view()});
  const sec::float_grid mxfp4{sec::float_format::mxfp4};
  CHECK_ERROR("give a unit", sec::observer{ex, sec::min_max{}, mxfp4});
  CHECK_ERROR("give a unit", sec::qat_state{ex, sec::min_max{}, mxfp4});
  CHECK_ERROR("only nvfp4",
              sec::quant_params{
                  ex, int8, sec::channels{0}, {1}, vector({1}).view(), sec::nvfp4_scale{0.5}});
  CHECK_ERROR("symmetric int8 fixes it at 0", sec::quant_params{ex, int8, 1, 1});
  CHECK_ERROR("an integer in [-128, 127]", sec::quant_params{ex, affine, 1, 128});
  CHECK_ERROR("groups{0}", sec::groups{0});
}

TEST_CASE("calls refuse tensors that do not fit the parameters or each other") {
  sec::cpu ex;
  tensor w({1, 2, 3, 4, 5, 6}, {2, 3});
  tensor other({1, 2, 3, 4, 5, 6}, {3, 2});
  tensor narrow({1, 2, 3, 4, 5, 6}, {2, 3}, sec::dtype::float16);
  const auto params = sec::choose_params(ex, w.view(), int8, sec::channels{0});
  std::uint8_t codes[5] = {};
  CHECK_ERROR("needs scales of shape [3, 1]", sec::fake_quantize(ex, other.view(), params));
  CHECK_ERROR("[3, 2]", sec::fake_quantize(ex, w.view(), params, other.view()));
  CHECK_ERROR("float16", sec::fake_quantize(ex, w.view(), params, narrow.view()));
  CHECK_ERROR("the gradient",
              sec::fake_quantize_backward(ex, w.view(), other.view(), params, w.view()));
  CHECK_ERROR("the mask", sec::masked{w.view(), sec::mask{ex, {3, 2}}});
  CHECK_ERROR("take 6 bytes, not 5",
              sec::convert(ex, w.view(), params, sec::tensor_view{codes, {5}}));
  CHECK_ERROR("the packed tensor",
              sec::dequantize(ex, sec::convert(ex, w.view(), params), other.view()));
  CHECK(w.values() == values{1, 2, 3, 4, 5, 6});
}

TEST_CASE("a transposed convolution has its scales on axis 1") {
  sec::cpu ex;
  const tensor w({1, 2, 3, 4, -8, 1, 1, 1}, {2, 4, 1, 1});
  const auto params =
      sec::choose_params(ex, w.view(), sec::int_grid{.bits = 2, .narrow = true}, sec::channels{1});
  CHECK(values(params.scales().data(), params.scales().data() + params.scales().size()) ==
        values{8, 2, 3, 4});
}

TEST_CASE_TEMPLATE("no batch poisons an observer", Policy, sec::min_max, sec::moving_average,
                   sec::percentile, sec::mse, sec::entropy) {
  sec::cpu ex;
  const auto spiked = after(Policy{}, {{0, 1}, {0, inf, 1}, {0, 1}});
  CHECK(spiked.range(ex) == sec::value_range{0, 1});
  CHECK(spiked.non_finite(ex) == 1);

  const std::vector<values> streams[] = {
      {{0, 0}, {0, 0}, {1, 2}}, {{0, 1e-30}, {0, 1e4}}, {{}}, {{0, 0}},
      {{std::nan("")}},         {{-3e38, 3e38}, {3e38}}};
  for (const auto& batches : streams) {
    const auto watcher = after(Policy{}, batches);
    const float scale = watcher.params(ex).scales()[0];
    CHECK((scale > 0 && std::isfinite(scale) && std::isfinite(1 / scale)));
    CHECK(watcher.state(ex).counts.size() == spiked.state(ex).counts.size());
  }
  CHECK_ERROR("seen nothing", after(Policy{}, {}).params(ex));
}

TEST_CASE_TEMPLATE("observers freeze, copy and reset", Policy, sec::min_max, sec::mse) {
  sec::cpu ex;
  auto watcher = after(Policy{}, {{-1, 2}});
  auto copy = watcher;
  watcher.freeze();
  watcher.update(ex, vector({-5, 9}).view());
  copy.update(ex, vector({-5, 9}).view());
  CHECK(watcher.range(ex) == sec::value_range{-1, 2});
  CHECK(copy.range(ex) == sec::value_range{-5, 9});
  copy.restore(ex, watcher.state(ex));
  CHECK(copy.is_frozen());
  copy.reset(ex);
  CHECK(copy.range(ex).empty());
  CHECK_ERROR("seen nothing", copy.params(ex));
}

TEST_CASE("counts pass 32 bits") {
  sec::cpu ex;
  auto watcher = after(sec::percentile{50}, {{1, 1, 100}});
  for (int i = 0; i < 40; ++i) {
    watcher.merge(ex, sec::observer(watcher));
  }
  watcher.update(ex, vector({1000}).view());
  const auto counts = watcher.state(ex).counts;
  CHECK(counts(0, 2048 + 2) == std::int64_t{1} << 41);
  CHECK(counts(0, 2048 + 2000) == 1);
}

TEST_CASE("observers refuse bad policies, strangers and damaged state, and stay as they were") {
  sec::cpu ex;
  CHECK_ERROR("rate must be in (0, 1]", after(sec::moving_average{0}, {}));
  CHECK_ERROR("percentile{101}", after(sec::percentile{101}, {}));
  CHECK_ERROR("bins is 100", after(sec::mse{100}, {}));
  CHECK_ERROR("for groups and blocks use",
              sec::observer{ex, sec::entropy{}, int8, sec::groups{4}, {8}});

  auto watcher = after(sec::mse{16}, {{-1, 2}});
  CHECK_ERROR("is not the int8 grid", watcher.merge(ex, {ex, sec::mse{16}, int8}));
  CHECK_ERROR("32 bins into one of 16", watcher.merge(ex, {ex, sec::mse{32}, affine}));
  CHECK_ERROR("units of shape",
              watcher.merge(ex, {ex, sec::mse{16}, affine, sec::channels{0}, {2}}));
  CHECK_ERROR("no unit 1", watcher.range(ex, 1));
  CHECK_ERROR("saved counts", watcher.restore(ex, after(sec::mse{32}, {{7}}).state(ex)));
  const auto other = after(sec::mse{16}, {{7}});
  for (const std::vector<float>& ends : {std::vector{1.0F, 7.0F}, {7, 1}, {7, std::nanf("")}}) {
    sec::observer_state damaged = other.state(ex);
    damaged.ranges = {ends.data(), {1, 2}};
    CHECK_ERROR("unit 0 is damaged", watcher.restore(ex, damaged));
  }
  CHECK(watcher.range(ex) == sec::value_range{-1, 2});
}

TEST_CASE("a policy of the caller's own chooses the range") {
  struct widest_end {
    [[nodiscard]] static sec::value_range update(sec::value_range held, sec::value_range batch) {
      return batch.magnitude() > held.magnitude() ? batch : held;
    }
  };
  sec::cpu ex;
  CHECK(after(widest_end{}, {{-1, 2}, {1, 3}, {-2, 0}}).range(ex) == sec::value_range{1, 3});
}

}  // namespace
}  // namespace test
