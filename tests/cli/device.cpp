#include <cmath>

#include "cli/shell.hpp"
#include "support/tensor.hpp"

namespace test {
namespace {

std::string model(std::uint64_t seed, bool with_nan = false) {
  random source(seed);
  const auto values = [&](std::size_t count) {
    std::vector<float> made(count);
    std::generate(made.begin(), made.end(), [&] { return static_cast<float>(source.normal()); });
    made[5] = with_nan ? std::nanf("") : 0;
    return floats(made);
  };
  return safetensors({{"a.bias", "[10]", values(10)},
                      {"a.weight", "[10,72]", values(720)},
                      {"b.weight", "[6,8,3]", values(144)}});
}

TEST_CASE("--device cuda writes the files that the CPU writes") {
  const shell here;
  here.write("in", model(1));
  here.write("grads", model(2));
  here.write("recipe", R"({"rules": [{"global": 0.5, "max_sparsity": 0.6, "quantize": {}},
    {"names": "a.weight", "by": "taylor", "unit": "channel", "sparsity": 0.5, "multiple_of": 4}]})");
  for (const std::string arguments :
       {"prune in out --recipe recipe --grads grads", "prune in out --sparsity 0.5",
        "prune in out --sparsity 0.7 --scope global", "prune in out --sparsity 0.3 --scope row",
        "prune in out --pattern 2:4", "prune in out --sparsity 0.5 --by l1",
        "prune in out --sparsity 0.5 --by l2 --axis 1", "prune in out --sparsity 0.5 --by fpgm",
        "prune in out --sparsity 0.5 --by taylor --grads grads",
        "prune in out --sparsity 0.5 --by lamp --scope global",
        "prune in out --sparsity 0.5 --by random --seed 3", "quantize in out --bits 8",
        "quantize in out --bits 4 --per group:8 --observer mse --asymmetric",
        "quantize in out --bits 4 --per tensor --observer entropy",
        "quantize in out --format nvfp4 --observer percentile"}) {
    CAPTURE(arguments);
    here.ok(arguments + " --device cpu");
    const std::string expected = here.read("out");
    here.write("out", "");
    here.ok(arguments + " --device cuda:0");
    CHECK((here.read("out") == expected));
  }
}

TEST_CASE("--device cuda names a NaN, and a GPU that is not there") {
  const shell here;
  here.write("in", model(1, true));
  here.refuses("\"a.weight\" has a NaN at index 5", "prune in out --sparsity 0.5 --device cuda");
  here.refuses("\"a.weight\" has NaN at index 5", "quantize in out --bits 8 --device CUDA");
  here.refuses("there is no GPU 99", "prune in out --sparsity 0.5 --device cuda:99");
}

}  // namespace
}  // namespace test
