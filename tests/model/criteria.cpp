#include <algorithm>
#include <cmath>
#include <numeric>

#include <secateur/io/checkpoint.hpp>

#include "model/network.hpp"

namespace test {
namespace {

/// The mask that prunes the lowest `count`, with `repeats` elements to a unit.
std::string without_lowest(const numbers& scores, std::size_t count, std::size_t repeats = 1) {
  std::vector<std::pair<double, std::size_t>> order;
  for (const double score : scores) {
    order.emplace_back(score, order.size());
  }
  std::sort(order.begin(), order.end());
  std::string text(scores.size() * repeats, '1');
  for (std::size_t i = 0; i < count; ++i) {
    text.replace(order[i].second * repeats, repeats, repeats, '0');
  }
  return text;
}

tensor any_gaussian(random& source, const extents& shape, sec::dtype type = sec::dtype::float32) {
  return {draw(source, distribution::gaussian, shape, type), shape, type, any_arrangement(source),
          source};
}

sec::pruner saved_and_loaded(const sec::pruner& pruning) {
  const std::string bytes = sec::io::checkpoint_writer().add(pruning).bytes();
  return sec::io::checkpoint(sec::io::safetensors_file::from_bytes(bytes)).load_pruner();
}

sec::pruner pruner_from(executor& ex, const network& net, const std::string& json) {
  return saved_and_loaded(sec::pruner(ex, net.model, sec::io::parse_recipe(json)));
}

void append_lamp(numbers& scores, const numbers& layer) {
  for (std::size_t i = 0; i < layer.size(); ++i) {
    double sum = 0;
    for (std::size_t j = 0; j < layer.size(); ++j) {
      const bool no_lower = std::pair(std::abs(layer[j]), j) >= std::pair(std::abs(layer[i]), i);
      sum += no_lower ? layer[j] * layer[j] : 0;
    }
    scores.push_back(layer[i] == 0 ? 0 : layer[i] * layer[i] / sum);
  }
}

TEST_CASE("lamp ranks all layers by its definition, among the weights that are left") {
  random source(15100);
  executor ex;
  network net;
  net.add("a", any_gaussian(source, {9, 31}, sec::dtype::bfloat16));
  net.add("b", any_gaussian(source, {3, 5, 4}, sec::dtype::float64),
          layer_of(sec::layer_kind::stacked_linear));
  net.add("c", {3e30, -3e30, 1e30, 3e30, 0, 2e29}, {2, 3});
  sec::pruner pruning = pruner_from(ex, net, R"({"rules": [{"by": "lamp", "global": 0.8}]})");

  const tensor earlier({1, 0, 1, 1, 1, 1}, {2, 3});
  pruning.set_mask(ex, "c", sec::to_mask(ex, earlier.view()));

  numbers scores;
  append_lamp(scores, net.read(ex, "a"));
  const numbers stack = net.read(ex, "b");
  for (auto layer = stack.begin(); layer != stack.end(); layer += 20) {
    append_lamp(scores, numbers(layer, layer + 20));
  }
  numbers last = net.read(ex, "c");
  last[1] = 0;
  append_lamp(scores, last);
  for (const std::size_t count : {69, 276}) {
    pruning.tighten(ex, net.model, static_cast<double>(count) / 276);
    CHECK(mask_text(ex, pruning, "a") + mask_text(ex, pruning, "b") + mask_text(ex, pruning, "c") ==
          without_lowest(scores, count));
  }
  net.write(ex, "c", {1, 1, 1, std::nan(""), 1, 1});
  CHECK_ERROR("index 3 of tensor \"c\"", pruning.tighten(ex, net.model));
}

TEST_CASE("movement adds -w * g over all batches, rounds and restarts") {
  for (const std::size_t width : {1, 6}) {
    random source(15200);
    executor ex;
    network net;
    net.add("w", any_gaussian(source, {8, 6}));
    sec::rule own = rule_of(sec::sparsity{0.5}, "movement");
    own.unit = width > 1 ? sec::rule_unit{sec::output_channels{}} : sec::rule_unit{};
    sec::pruner pruning(ex, net.model, recipe_of(own));
    CHECK_ERROR("seen none of its gradients", pruning.tighten(ex, net.model));
    numbers scores(48 / width);
    for (std::size_t batch = 1; batch <= 4; ++batch) {
      net.model.at("w").gradient = net.own("g", any_gaussian(source, {8, 6}));
      const numbers w = net.read(ex, "w");
      const numbers g = net.read(ex, "g");
      const std::string before = mask_text(ex, pruning, "w");
      for (std::size_t i = 0; i < w.size(); ++i) {
        scores[i / width] -= before[i] == '1' ? w[i] * g[i] : HUGE_VAL;
      }
      pruning.accumulate(ex, net.model);
      pruning = saved_and_loaded(pruning);
      pruning.tighten(ex, net.model, static_cast<double>(batch) / 4);
      CHECK(mask_text(ex, pruning, "w") ==
            without_lowest(scores, scores.size() * batch / 8, width));
    }
    net.write(ex, "g", numbers(48, HUGE_VAL));
    CHECK_ERROR("is NaN", pruning.accumulate(ex, net.model));
    CHECK(pruning.statistic_for(ex, "w").batches() == 4);
  }
}

TEST_CASE("apoz and mean_activation compare layers by means, however many values each has seen") {
  for (const std::string by : {"apoz", "mean_activation"}) {
    random source(15300);
    executor ex;
    network net;
    net.add("conv", numbers(6, 1), {6, 1, 1}, layer_of(sec::layer_kind::convolution, 6));
    net.add("fc", numbers(6, 1), {6, 1}, layer_of(sec::layer_kind::linear));
    sec::pruner pruning = pruner_from(
        ex, net, R"({"rules": [{"global": 0.5, "may_empty": true, "by": ")" + by + "\"}]}");
    CHECK_ERROR("seen none of its outputs", pruning.tighten(ex, net.model));
    numbers scores(12);
    for (const std::int64_t rows : {3, 0, 8}) {
      for (const std::int64_t length : {7, 1}) {
        numbers values(rows * 6 * length);
        for (std::int64_t i = 0; i < std::ssize(values); ++i) {
          values[i] = static_cast<double>(std::max<std::int64_t>(source.between(-9, 9), 0));
          scores[(length == 1 ? 6 : 0) + i / length % 6] +=
              (by == "apoz" ? std::min(values[i], 1.0) : values[i]) *
              (7.0 / static_cast<double>(length));
        }
        const tensor batch(values, length == 1 ? extents{rows, 6} : extents{rows, 6, length});
        pruning.accumulate_outputs(ex, length == 1 ? "fc" : "conv", batch.view());
      }
      pruning = saved_and_loaded(pruning);
    }
    const tensor broken({1, 1, HUGE_VAL, 1, 1, 1}, {6});
    CHECK_ERROR("the output of tensor \"fc\"", pruning.accumulate_outputs(ex, "fc", broken.view()));
    CHECK_ERROR("by its inputs", pruning.accumulate_inputs(ex, "fc", broken.view()));
    pruning.tighten(ex, net.model);
    CHECK(mask_text(ex, pruning, "conv") + mask_text(ex, pruning, "fc") ==
          without_lowest(scores, 6));
  }
}

TEST_CASE("slim ranks channels by the scales of their normalisation, which loses them too") {
  random source(15400);
  executor ex;
  network net;
  net.add("up", numbers(8, 1), {1, 8, 1}, layer_of(sec::layer_kind::transposed_convolution));
  net.add("scale", any_gaussian(source, {8}), layer_of(sec::layer_kind::other, 1, "shift"));
  net.add("shift", numbers(8, 1), {8});
  net.add("short", numbers(3, 1), {3});
  numbers scores = net.read(ex, "scale");
  std::transform(scores.begin(), scores.end(), scores.begin(),
                 [](double x) { return std::abs(x); });
  const std::string rules = R"({"rules": [{"by": "slim", "sparsity": 0.5)";
  sec::pruner paired = pruner_from(ex, net, rules + R"(}], "siblings": {"up": "scale"}})");
  sec::pruner alone = pruner_from(ex, net, rules + R"(, "names": "scale"}]})");
  paired.tighten(ex, net.model);
  alone.tighten(ex, net.model);
  for (const char* const name : {"up", "scale", "shift"}) {
    CHECK(mask_text(ex, paired, name) == without_lowest(scores, 4));
  }
  CHECK(mask_text(ex, alone, "shift") == without_lowest(scores, 4));
  CHECK_ERROR("name that in the recipe's siblings", pruner_from(ex, net, rules + "}]}"));
  CHECK_ERROR("have shape [8], not [3]",
              pruner_from(ex, net, rules + R"(}], "siblings": {"up": "short"}})"));
  CHECK_ERROR("\"bn\", which the model lacks",
              pruner_from(ex, net, rules + R"(}], "siblings": {"up": "bn"}})"));
}

TEST_CASE("random draws from SplitMix64, by the seed and the tensor's name alone") {
  const auto mix = [](std::uint64_t z) {
    z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27U)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31U);
  };
  random source(15500);
  executor ex;
  network net;
  net.add("a", any_gaussian(source, {10, 13}));
  net.add("b", any_gaussian(source, {10, 13}, sec::dtype::float16));
  for (const std::uint64_t seed : {std::uint64_t{0}, ~std::uint64_t{0}}) {
    sec::pruner pruning = pruner_from(
        ex, net,
        R"({"rules": [{"by": "random", "sparsity": 0.5, "seed": )" + std::to_string(seed) + "}]}");
    pruning.tighten(ex, net.model);
    for (const char name : {'a', 'b'}) {
      std::uint64_t state = mix(mix(seed) + name + 1);
      numbers scores(130);
      for (double& score : scores) {
        score = static_cast<double>(mix(state += 0x9e3779b97f4a7c15U) >> 40U);
      }
      CHECK(mask_text(ex, pruning, {name}) == without_lowest(scores, 65));
    }
  }
  CHECK_ERROR("level takes no seed",
              sec::io::parse_recipe(R"({"rules": [{"sparsity": 0.5, "seed": 1}]})"));
}

struct by_initial_value {
  static constexpr sec::criterion_traits traits{.sibling = sec::sibling_use::as_it_is,
                                                .sibling_name = "initial"};

  auto operator()(const sec::criterion_input<space>& in) const { return sec::level{in.sibling()}; }
};

TEST_CASE("a caller's criterion finds a sibling by the name that it declares") {
  executor ex;
  network net;
  net.add("fc.weight", {1, 2, 3, 4}, {2, 2});
  net.add("fc.initial", {4, 1, -3, 2}, {2, 2});
  const auto own = sec::make_criterion<executor>("initial", by_initial_value{});
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::sparsity{0.5}, own, {"fc.weight"})));
  pruning.tighten(ex, net.model);
  CHECK(mask_text(ex, pruning, "fc.weight") == "1010");
  CHECK(!pruning.plan_of("fc.initial").pruned_in);
}

TEST_CASE("a statistic holds a matrix, and refuses scores of another size") {
  executor ex;
  const tensor batch({1, -2, 3, 4}, {2, 2});
  sec::statistic sums(ex, sec::shape{2, 2});
  sums.add(ex, sec::given_scores{batch.view()}, 5);
  sums.merge(ex, sec::statistic(sums));
  CHECK_ERROR("cannot take scores of shape [2, 1]", sums.add(ex, sec::l1{batch.view()}));
  const auto total = on_host(sums);
  CHECK((total.sums()[1] == -4 && total.batches() == 2 && total.samples() == 10));
}

}  // namespace
}  // namespace test
