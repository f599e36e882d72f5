#include <numeric>

#include "cli/shell.hpp"

namespace test {
namespace {

std::string two_matrices(const std::vector<float>& a, const std::vector<float>& b) {
  return safetensors({{"a.weight", "[4,8]", floats(a)}, {"b.weight", "[4,8]", floats(b)}});
}

TEST_CASE("lamp ranks each square against those of its layer that are no smaller") {
  std::vector<std::vector<float>> layers(2, std::vector<float>(32));
  for (std::size_t i = 0; i < 32; ++i) {
    layers[0][i] = static_cast<float>(i * 7 % 32 + 1) * (i % 3 == 0 ? -1.0F : 1.0F);
    layers[1][i] = static_cast<float>((i * 5 % 32 + 1) * (i * 5 % 32 + 1) * 100);
  }
  const shell here;
  here.write("in", two_matrices(layers[0], layers[1]));
  std::vector<std::pair<double, float*>> scores;
  for (std::vector<float>& layer : layers) {
    for (float& w : layer) {
      const auto add = [w](double sum, double x) { return x * x < w * w ? sum : sum + x * x; };
      scores.emplace_back(w * w / std::accumulate(layer.begin(), layer.end(), 0.0, add), &w);
    }
  }
  std::sort(scores.begin(), scores.end());
  std::for_each_n(scores.begin(), 24, [](const auto& one) { *one.second = 0; });
  here.ok("prune in out --by lamp --scope global --sparsity 0.375");
  CHECK(here.read("out") == two_matrices(layers[0], layers[1]));
}

TEST_CASE("random goes by the seed and the name alone, and meets the budget") {
  const shell here;
  std::vector<float> rising(32);
  std::iota(rising.begin(), rising.end(), 1.0F);
  here.write("in", two_matrices(std::vector(32, 1.0F), std::vector(32, 1.0F)));
  here.write("other", two_matrices(rising, rising));
  here.write("r", R"({"rules": [{"by": "random", "seed": 7, "sparsity": 0.5}]})");
  const auto bits = [&](const std::string& arguments) {
    CHECK(here.json("prune " + arguments + " --force --masks m")["total"]["pruned"] == 32);
    const std::string file = here.read("m");
    return file.substr(file.size() - 8);
  };
  const std::string seven = bits("in out --by random --seed 7 --sparsity 0.5");
  CHECK(seven.substr(0, 4) != seven.substr(4));
  CHECK(seven == bits("other out --by random --seed 7 --sparsity 0.5"));
  CHECK(seven == bits("in out --recipe r"));
  CHECK(seven != bits("in out --by random --sparsity 0.5"));
  for (const char row : bits("in out --by random --axis 0 --sparsity 0.5")) {
    CHECK((row == '\0' || row == '\xff'));
  }
}

/// A layer whose smallest scale is that of its largest channel.
std::string normalised(const std::string& layer, const std::string& norm, float kept = 1,
                       float kept_shift = 1, float kept_weight = 1) {
  return safetensors({{layer + ".bias", "[3]", floats({1, 2 * kept_weight, 3})},
                      {layer + ".weight", "[3,1,1]", floats({1, 9 * kept_weight, 2})},
                      {norm + ".bias", "[3]", floats({4, 5 * kept_shift, 6})},
                      {norm + ".running_var", "[3]", floats({1, 1, 1})},
                      {norm + ".weight", "[3]", floats({-3, kept, 2})}});
}

TEST_CASE("slim finds its scales by name or in the recipe, and they lose the same channels") {
  const shell here;
  const std::string slim = "--by slim --sparsity 0.34";
  const auto after = [&](const std::string& options) {
    here.ok("prune in out --force " + options);
    return here.read("out");
  };
  here.write("r", R"({"rules": [{"by": "slim", "sparsity": 0.34}]})");
  for (const auto& [layer, norm] :
       {std::pair("conv1", "bn1"), {"f.9", "f.10"}, {"s.convolution", "s.normalization"}}) {
    here.write("in", normalised(layer, norm));
    CHECK(after(slim) == normalised(layer, norm, 0, 0, 0));
    CHECK(after("--recipe r") == normalised(layer, norm, 0, 0, 0));
  }
  CHECK(after(slim + " --exclude '*normalization.bias'") ==
        normalised("s.convolution", "s.normalization", 0, 1, 0));
  here.refuses("which are excluded", "prune in o --exclude '*.norm*' " + slim);

  here.write("in", normalised("a", "n"));
  here.refuses("the names do not tell", "prune in o " + slim);
  here.refuses("the recipe's siblings", "prune in o --recipe r");
  CHECK(after(slim + " --include n.weight") == normalised("a", "n", 0, 0));
  here.write("r", R"({"rules": [{"by": "slim", "sparsity": 0.34}],
                      "siblings": {"a.weight": "n.weight"}})");
  CHECK(after("--recipe r") == normalised("a", "n", 0, 0, 0));
}

TEST_CASE("both of Taylor's forms take --grads, and criteria of batches are refused") {
  const shell here;
  const auto file = [](const std::vector<float>& w) {
    return safetensors({{"w", "[2,2]", floats(w)}});
  };
  here.write("in", file({5, 5, 1, 1}));
  here.write("g", file({1, -1, 1, 1}));
  here.ok("prune in a --sparsity 0.5 --axis 0 --grads g --by taylor");
  here.ok("prune in b --sparsity 0.5 --axis 0 --grads g --by taylor_square_of_sum");
  CHECK(here.read("a") == file({5, 5, 0, 0}));
  CHECK(here.read("b") == file({0, 0, 1, 1}));
  for (const std::string by : {"wanda", "apoz", "mean_activation", "movement"}) {
    here.write("r", R"({"rules": [{"sparsity": 0.5, "by": ")" + by + "\"}]}");
    here.refuses("over batches of data", "prune in out --sparsity 0.5 --by " + by);
    here.refuses("over batches of data", "prune in out --recipe r --grads g");
  }
  here.refuses("--seed has no effect on level", "prune in out --sparsity 0.5 --seed 0");
  here.refuses("--seed -1: give", "prune in out --sparsity 0.5 --by random --seed -1");
  here.refuses("takes no --axis", "prune in out --sparsity 0.5 --by slim --axis 0");
}

}  // namespace
}  // namespace test
