#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "model/network.hpp"

namespace test {
namespace {
namespace shrinking {

using kind = sec::layer_kind;
using indices = std::vector<std::int64_t>;
/// By channel and then by position.
using signal = std::vector<numbers>;

/// The oracle: plain loops over a model on the host, whose convolutions have one spatial axis.
struct plain_net {
  sec::model net;

  [[nodiscard]] numbers values(const std::string& name) const {
    const auto view = net.at(name).values.view();
    numbers all;
    for (std::int64_t i = 0; i < view.size(); ++i) {
      all.push_back(view[i]);
    }
    return all;
  }

  /// Linear, or a convolution with zero padding.
  [[nodiscard]] signal layer(const std::string& name, const signal& x) const {
    const sec::model_tensor& one = net.at(name);
    const bool transposed =
        one.kind == kind::transposed_convolution || one.kind == kind::transposed_linear;
    const std::int64_t width = one.values.extent(1);
    const std::int64_t taps = one.values.rank() > 2 ? one.values.extent(2) : 1;
    const std::int64_t rows = one.values.extent(0);
    const std::int64_t length = std::ssize(x[0]);
    REQUIRE(std::ssize(x) == (transposed ? rows : width * one.groups));
    const numbers w = values(name);
    signal y(transposed ? width * one.groups : rows, numbers(length));
    for (std::int64_t i = 0; i < std::ssize(w); ++i) {
      const std::int64_t row = i / taps / width;
      const std::int64_t column = row / (rows / one.groups) * width + i / taps % width;
      for (std::int64_t p = 0; p < length; ++p) {
        if (const std::int64_t q = p + i % taps - taps / 2; q >= 0 && q < length) {
          y[transposed ? column : row][p] += w[i] * x[transposed ? row : column][q];
        }
      }
    }
    return one.bias.empty() ? y : by_channel(one.bias, y, [](double v, double b) { return v + b; });
  }

  [[nodiscard]] signal by_channel(const std::string& name, signal x,
                                  double (*map)(double, double)) const {
    const numbers entries = values(name);
    REQUIRE(entries.size() == x.size());
    for (std::size_t c = 0; c < x.size(); ++c) {
      for (double& value : x[c]) {
        value = map(value, entries[c]);
      }
    }
    return x;
  }

  /// A stem and its normalisation; a residual branch through a grouped and a depthwise convolution;
  /// a transposed one, concatenated with the input and the sum; PReLU; flatten; two linear layers.
  [[nodiscard]] signal forward(const signal& x) const {
    signal sum =
        by_channel("norm.scale", layer("stem", x), [](double v, double s) { return v * s; });
    sum = by_channel("norm.shift", sum, [](double v, double s) { return std::max(v + s, 0.0); });
    const signal branch = layer("back", layer("depthwise", layer("grouped", sum)));
    REQUIRE(branch.size() == sum.size());
    for (std::size_t c = 0; c < sum.size(); ++c) {
      std::transform(sum[c].begin(), sum[c].end(), branch[c].begin(), sum[c].begin(), std::plus{});
    }
    signal all = layer("up", sum);
    all.insert(all.end(), x.begin(), x.end());
    all.insert(all.end(), sum.begin(), sum.end());
    signal flat;
    for (const numbers& channel :
         by_channel("slopes", all, [](double v, double a) { return v < 0 ? a * v : v; })) {
      for (const double value : channel) {
        flat.push_back({value});
      }
    }
    return layer("head", layer("hidden", flat));
  }
};

constexpr std::int64_t pixels = 3;

void add_layer(network& net, random& source, const std::string& name, const extents& shape,
               kind layer = kind::other, std::int64_t groups = 1, std::int64_t biases = 0) {
  const sec::dtype type = any_dtype(source);
  numbers values(product(shape));
  std::generate(values.begin(), values.end(), [&] { return source.uniform() - 0.4; });
  net.add(name, tensor(values, shape, type, any_arrangement(source), source),
          layer_of(layer, groups, biases > 0 ? name + "_bias" : ""));
  if (biases > 0) {
    add_layer(net, source, name + "_bias", {biases});
  }
}

/// Returns the consumers of `plain_net::forward`.
std::vector<sec::consumer> build(network& net, random& source, std::int64_t groups,
                                 std::int64_t multiplier) {
  const std::int64_t wide = 4 * groups;
  const std::int64_t all = 2 * wide + 2;
  add_layer(net, source, "stem", {wide, 2, 3}, kind::convolution, 1, wide);
  add_layer(net, source, "norm.scale", {wide});
  add_layer(net, source, "norm.shift", {wide});
  add_layer(net, source, "grouped", {wide, 4, 3}, kind::convolution, groups);
  const std::int64_t deep = wide * multiplier;
  add_layer(net, source, "depthwise", {deep, 1, 3}, kind::convolution, wide, deep);
  add_layer(net, source, "back", {wide, deep, 1}, kind::convolution);
  add_layer(net, source, "up", {wide, 4, 3}, kind::transposed_convolution, groups, wide);
  add_layer(net, source, "slopes", {all});
  add_layer(net, source, "hidden", {all * pixels, 6}, kind::transposed_linear, 1, 6);
  add_layer(net, source, "head", {4, 6}, kind::linear, 1, 4);

  const auto reads = [](const char* name, const char* producer) {
    return sec::consumer{name, {sec::channel_source{producer}}};
  };
  using from = sec::channel_source;
  return {reads("grouped", "stem"),
          reads("depthwise", "grouped"),
          reads("back", "depthwise"),
          reads("up", "back"),
          sec::consumer{"slopes", {from{"up"}, from{"", 2}, from{"stem"}}, true},
          sec::consumer{"hidden", {from{"up"}, from{"", 2 * pixels}, from{"stem"}}},
          reads("head", "hidden")};
}

sec::recipe coupled(double share) {
  sec::recipe made = recipe_of(rule_of(sec::sparsity{share}, sec::any_criterion{"l1"}));
  made.couplings.push_back(sec::coupling{{"stem", "norm.*", "back"}});
  return made;
}

/// Zeros add nothing to a sum, and the other terms keep their order, so the outputs are equal.
void check_same_outputs(executor& ex, const network& net, const sec::shrunk_model& small,
                        random& source) {
  const sec::snapshot before = on_host(sec::snapshot(ex, net.model));
  const sec::snapshot after = on_host(small.tensors);
  signal x(2, numbers(pixels));
  for (numbers& channel : x) {
    std::generate(channel.begin(), channel.end(), [&] { return source.normal(); });
  }
  CHECK(plain_net{after.view()}.forward(x) == plain_net{before.view()}.forward(x));
}

void clear_outputs(network& net, const std::string& name, const flags& gone) {
  const sec::model_tensor& one = net.model.at(name);
  tensor& values = net.memory.at(name);
  const std::int64_t row_size = values.size() / values.shape()[0];
  for (std::int64_t i = 0; i < values.size(); ++i) {
    std::int64_t channel = i / row_size;
    if (one.kind == kind::transposed_convolution || one.kind == kind::transposed_linear) {
      const std::int64_t width = values.shape()[1];
      channel = channel / (values.shape()[0] / one.groups) * width + i / (row_size / width) % width;
    }
    if (gone[channel]) {
      values.set(i, -0.0);
    }
  }
  if (!one.bias.empty()) {
    clear_outputs(net, one.bias, gone);
  }
}

TEST_CASE("a pruner's masks halve every layer but the last, and the outputs stay") {
  executor ex;
  random source(1);
  network net;
  const auto consumers = build(net, source, 2, 1);
  net.model.at("back").state.emplace("momentum", net.own("m", tensor(numbers(64, 2), {8, 8, 1})));
  net.model.at("back").state.emplace("step", net.own("t", tensor({7}, {})));
  sec::recipe given = coupled(0.5);
  given.couplings.push_back(
      sec::coupling{{"grouped", "depthwise", "stem"}});  // so groups stay even
  sec::pruner pruning(ex, net.model, given);
  pruning.tighten(ex, net.model);
  const numbers dense = net.read(ex, "stem");
  const sec::shrunk_model small = sec::shrink(ex, net.model, pruning, consumers);
  CHECK(net.read(ex, "stem") == dense);
  pruning.apply(ex, net.model);
  check_same_outputs(ex, net, small, source);

  const sec::model view = small.tensors.view();
  CHECK(view.at("stem").values.shape() == sec::shape{4, 2, 3});
  CHECK(view.at("grouped").values.shape() == sec::shape{4, 2, 3});
  CHECK(view.at("depthwise").groups == 4);
  CHECK(view.at("back").state.at("momentum").shape() == sec::shape{4, 4, 1});
  CHECK(view.at("up").values.shape() == sec::shape{4, 2, 3});
  CHECK(view.at("hidden").values.shape() == sec::shape{10 * pixels, 3});
  CHECK(view.at("head").values.shape() == sec::shape{4, 3});
  CHECK(small.plans.at("stem").rows == sec::kept_channels(ex, pruning.mask_of(ex, "stem")));
  CHECK(!small.plans.contains("head_bias"));
}

TEST_CASE("any zero channels shrink to the same outputs: unequal, uneven, or all of them") {
  executor ex;
  random source(2);
  std::size_t smaller = 0;
  for (int trial = 0; trial < 24; ++trial) {
    CAPTURE(trial);
    network net;
    const std::int64_t groups = source.between(1, 3);
    const std::int64_t multiplier = source.between(1, 2);
    const auto consumers = build(net, source, groups, multiplier);
    const auto any_of = [&](std::int64_t count) {
      const double share = source.pick({0.3, 0.6, 0.8, 1.0});
      flags gone(count);
      std::generate(gone.begin(), gone.end(), [&] { return source.chance(share); });
      return gone;
    };
    const flags trunk = any_of(4 * groups);
    for (const char* const name : {"stem", "norm.scale", "norm.shift"}) {
      clear_outputs(net, name, trunk);
    }
    clear_outputs(net, "back", source.chance(0.5) ? trunk : any_of(4 * groups));
    clear_outputs(net, "grouped", any_of(4 * groups));
    clear_outputs(net, "depthwise", any_of(4 * groups * multiplier));
    clear_outputs(net, "up", any_of(4 * groups));
    const flags some{true, false, false, true, false, false};
    clear_outputs(net, "hidden", some);
    const sec::shrunk_model small = sec::shrink(ex, net.model, coupled(0), consumers);
    check_same_outputs(ex, net, small, source);
    smaller += small.plans.count("depthwise") + small.plans.count("stem");
    // Whatever else is empty, the input still reaches this layer, and only through it the output.
    clear_outputs(net, "hidden", flags(6, true));
    CHECK_ERROR(R"("hidden" has no channel left, so the model ignores its input)",
                sec::shrink(ex, net.model, coupled(0), consumers));
  }
  CHECK(smaller > 12);
}

TEST_CASE("shrinking keeps what is needed, and refuses by name what it cannot do exactly") {
  executor ex;
  network net;
  net.add("a", {0, 0, 1, 2}, {2, 2}, layer_of(kind::linear, 1, "a.bias"));
  net.add("a.bias", {0, 3}, {2});
  net.add("shift", {5, 6}, {2});
  const sec::any_tensor shared = net.add("b", {1, 2, 3, 4, 5, 6}, {3, 2}).values;
  net.model.add("tied", shared);
  using from = sec::channel_source;
  const sec::consumer b{"b", {from{"a"}}};
  const auto with = [&](const sec::consumer& other) {
    return sec::shrink(ex, net.model, sec::recipe{}, {b, other});
  };
  const sec::snapshot small = on_host(with(b).tensors);
  CHECK(plain_net{small.view()}.values("tied") == numbers{2, 4, 6});
  CHECK(small.view().at("tied").values.data() == small.view().at("b").values.data());
  CHECK(with(sec::consumer{"", {from{"a"}}}).plans.empty());
  CHECK(with(sec::consumer{"tied", {from{"", 2}}}).plans.empty());
  CHECK(with(sec::consumer{"shift", {from{"a"}}, true}).plans.at("shift").rows == indices{1});

  CHECK_ERROR(R"("shift" is not zero at 0)", with(sec::consumer{"shift", {from{"a"}}}));
  CHECK_ERROR(R"(consumer 2: the model has no tensor "c")", with(sec::consumer{"c", {}}));
  CHECK_ERROR("has 2 inputs, which the 3 of its sources", with(sec::consumer{"a", {from{"b"}}}));
  CHECK_ERROR("cannot have the width -1", with(sec::consumer{"b", {from{"a", -1}}}));
  CHECK_ERROR("is a vector", with(sec::consumer{"b", {from{"shift"}}}));
  net.write(ex, "a.bias", {1, 3});
  CHECK_ERROR(R"("a.bias" is not zero at 0)", with(b));
  net.write(ex, "a", numbers(4));
  CHECK_ERROR(R"("a" has no channel left)", with(b));
}

TEST_CASE("one tensor shrinks by rows and by the columns of each group") {
  executor ex;
  shared_vector<std::int8_t> in{0, 1, 10, 11, 20, 21, 30, 31, 40, 41, 50, 51};
  shared_vector<std::int8_t> out(2);
  const sec::tensor_view<std::int8_t, space> from{in.data(), {6, 2}};
  const sec::tensor_view<std::int8_t, space> to{out.data(), {2, 1}};
  const sec::shrink_plan plan{indices{1, 4}, indices{1, 4}, 3};
  sec::shrink(ex, from, plan, to);
  CHECK(out == shared_vector<std::int8_t>{11, 40});
  CHECK(sec::shrunk_groups(from.shape(), plan) == 2);

  const auto shape_for = [&](const indices& rows, std::int64_t groups) {
    return sec::shrunk_shape(from.shape(), sec::shrink_plan{rows, std::nullopt, groups});
  };
  CHECK(shape_for({}, 1) == sec::shape{0, 2});
  CHECK_ERROR("cannot keep row 6 of 6", shape_for({6}, 1));
  CHECK_ERROR("row 1 follows row 1", shape_for({1, 1}, 1));
  CHECK_ERROR("cannot have 4 groups", shape_for({1}, 4));
  CHECK_ERROR("keeps 2 rows and 2 columns but group 1 keeps 1", shape_for({0, 1, 3}, 2));
  CHECK_ERROR("the output has shape [2, 1]", sec::shrink(ex, from, sec::shrink_plan{}, to));
  const sec::tensor_view<std::int8_t, space> inside{in.data() + 3, {2, 1}};
  CHECK_ERROR("cannot shrink in place", sec::shrink(ex, from, plan, inside));
}

}  // namespace shrinking
}  // namespace
}  // namespace test
