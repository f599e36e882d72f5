#include <cmath>
#include <cstring>
#include <set>

#include "cli/shell.hpp"
#include "support/tensor.hpp"

namespace test {
namespace {

std::string one_layer(const std::vector<float>& weight, const std::string& shape = "[2,4]") {
  return safetensors({{"steps", "[1,3]", "abc", "I8"},
                      {"a.bias", "[2]", floats({0.3F, 9})},
                      {"a.weight", shape, floats(weight)}});
}

std::string quantized(const std::vector<float>& weight, const std::string& options,
                      const std::string& shape = "[2,4]") {
  const shell here;
  here.write("in", one_layer(weight, shape));
  here.ok("quantize in out " + options);
  CHECK(here.read("in") == one_layer(weight, shape));
  return here.read("out");
}

std::vector<float> last_floats(const std::string& file, std::size_t count) {
  std::vector<float> values(count);
  std::memcpy(values.data(), &file[file.size() - 4 * count], 4 * count);
  return values;
}

TEST_CASE("each unit and grid moves the weights to its levels, and all else passes through") {
  const std::vector<float> w = {-7.5F, 1.2F, 0, 3.75F, 15, -3.1F, 0.9F, 1.875F};
  CHECK(quantized(w, "--bits 4") == one_layer({-8, 1, 0, 4, 14, -4, 0, 2}));
  CHECK(quantized(w, "--bits 4 --per channel --threads 3", "[2,1,2,2]") ==
        one_layer({-8, 1, 0, 4, 14, -4, 0, 2}, "[2,1,2,2]"));
  CHECK(quantized(w, "--bits 4 --per tensor") == one_layer({-8, 2, 0, 4, 14, -4, 0, 2}));
  CHECK(quantized(w, "--bits 4 --per group:2") == one_layer({-8, 1, 0, 3.5F, 14, -4, 1, 1.75F}));
  CHECK(quantized(w, "--bits 4 --per group:3") == one_layer({-8, 1, 0, 3.5F, 14, -4, 0, 1.75F}));
  CHECK(quantized({0, 1.2F, 2.6F, 3, -1, 0.4F, 2, 1.4F}, "--bits 2 --asymmetric") ==
        one_layer({0, 1, 3, 3, -1, 0, 2, 1}));
  CHECK(quantized({448, 17, 0, -1.1F, 896, 38, 1, 0}, "--format fp8") ==
        one_layer({448, 16, 0, -1.125F, 896, 40, 1, 0}));
  CHECK(quantized(w, "--format mxfp4") == one_layer({-6, 1, 0, 4, 12, -3, 1, 2}));
  CHECK(quantized({2688, 500, 0, -700, 6, 2.4F, 0.3F, 5}, "--format NVFP4 --per group:16") ==
        one_layer({2688, 448, 0, -672, 6, 2, 0.5F, 4}));
  CHECK(quantized({7.51F, 1, 0, 0, 0, 0, 0, 0}, "--bits 4 --scale-dtype bf16") ==
        one_layer({7, 1, 0, 0, 0, 0, 0, 0}));
}

TEST_CASE("the report gives each tensor's signal-to-noise ratio") {
  const shell here;
  here.write("in", one_layer({-7.5F, 1, 0, 2, 15, 4, 2, 0}));
  const std::string table = here.ok("quantize in out --bits 4");
  CHECK(has(table, "a.weight  [2, 4]       2     25.0%  23.9 dB\n"));
  CHECK(has(table, "Quantized 8 weights to int4 in 1 tensor; left 2 tensors unchanged."));
  const auto report = here.json("quantize in in --bits 4");
  CHECK(report["tensors"][0]["name"] == "a.weight");
  CHECK(report["total"]["squared_error"] == 1.25);
  CHECK(report["total"]["snr_db"] == doctest::Approx(10 * std::log10(306.25 / 1.25)));
  CHECK(here.read("in") == here.read("out"));

  here.write("in", one_layer({448, 1, 0, 2, 0, 0, 0, 0}));
  CHECK(has(here.ok("quantize in out --format fp8"), "exact\n"));
  CHECK(here.json("quantize in out --format fp8")["total"]["snr_db"].is_null());
}

TEST_CASE("a pruned model keeps its zeros and few levels under every observer, across slabs") {
  constexpr std::size_t rows = 300;
  constexpr std::size_t columns = 256;
  random source(1);
  std::vector<float> w(rows * columns);
  std::generate(w.begin(), w.end(), [&] { return static_cast<float>(source.normal() + 0.5); });
  const shell here;
  here.write("in", one_layer(w, "[300,256]"));
  here.ok("prune in in --sparsity 0.6");
  const std::vector<float> pruned = last_floats(here.read("in"), w.size());
  const auto snr = [&](const std::string& options) {
    INFO(options);
    const double found = here.json("quantize in out --bits 3 " + options)["total"]["snr_db"];
    const std::vector<float> after = last_floats(here.read("out"), w.size());
    CHECK(std::equal(pruned.begin(), pruned.end(), after.begin(),
                     [](float a, float b) { return a != 0 || b == 0; }));
    CHECK(std::set(after.end() - 64, after.end()).size() <= 8);
    return found;
  };
  for (const std::string per : {"--per tensor", "--asymmetric", "--per group:64 --asymmetric"}) {
    CHECK(snr(per + " --observer mse") > snr(per + " --observer minmax"));
    CHECK(snr(per + " --observer percentile") > 10);
  }
  CHECK(snr("--per tensor --observer entropy") > 10);
}

TEST_CASE("16-bit weights are written in their own dtype") {
  const shell here;
  const auto file = [](std::uint16_t half, std::uint16_t brain) {
    return safetensors({{"b", "[1,2]", raw<std::uint16_t>({0x3fc0, brain}), "BF16"},
                        {"h", "[1,2]", raw<std::uint16_t>({0x3e00, half}), "F16"}});
  };
  here.write("in", file(0xbc01, 0xbf81));
  here.ok("quantize in out --bits 2");
  CHECK(here.read("out") ==
        safetensors({{"b", "[1,2]", raw<std::uint16_t>({0x3f80, 0xbf80}), "BF16"},
                     {"h", "[1,2]", raw<std::uint16_t>({0x3c00, 0xbc00}), "F16"}}));
}

TEST_CASE("quantize refuses what it cannot do, and leaves the output as it was") {
  const shell here;
  here.write("in", one_layer({1, 2, 3, 4, 5, std::nanf(""), 7, 8}));
  here.write("inf", one_layer({1, 2, 3, 4, 5, 6, -HUGE_VALF, 8}));
  here.write("out", one_layer({0, 0, 0, 0, 5, 6, 7, 8}));
  here.refuses("\"a.weight\" has NaN at index 5", "quantize in out --bits 8");
  here.refuses("has an infinity at index 6", "quantize inf out --bits 8 --observer mse");
  here.refuses("--bits 8, --format", "quantize in out");
  here.refuses("excludes", "quantize in out --bits 8 --format fp8");
  here.refuses("excludes", "quantize in out --format fp8 --asymmetric");
  here.refuses("--bits 17: give a number from 2 to 16", "quantize in out --bits 17");
  here.refuses("--bits 4.5", "quantize in out --bits 4.5");
  for (const std::string per : {"group", "group:0", "group:8x", "row"}) {
    here.refuses("--per " + per + ": give tensor, channel or group:G",
                 "quantize in out --bits 8 --per " + per);
  }
  here.refuses("one scale for every 32", "quantize in out --format mxfp4 --per channel");
  here.refuses("fixes the type of its scales", "quantize in out --format nvfp4 --scale-dtype f16");
  here.refuses("entropy needs", "quantize in out --bits 4 --per group:32 --observer entropy");
  here.refuses("entropy needs", "quantize in out --format mxfp4 --observer entropy");
  here.refuses("matches no tensor", "quantize in out --bits 8 --include 'c*'");
}

TEST_CASE("--percentile sets how much is clipped") {
  const std::vector<float> w = {1, 2, 3, 4, 5, 6, 7.5F, 100};
  const std::string options = "--bits 4 --per group:8 --observer percentile";
  CHECK(quantized(w, options + " --percentile 87.5%", "[1,8]") ==
        one_layer({1, 2, 3, 4, 5, 6, 7, 7}, "[1,8]"));
  const shell here;
  here.write("in", one_layer(w));
  here.refuses("give a percentage", "quantize in out " + options + " --percentile 0");
  here.refuses("goes with --observer", "quantize in out --bits 4 --percentile 99");
}

TEST_CASE("a double that no float scale can reach is refused") {
  const shell here;
  here.write("in", safetensors({{"w", "[1,2]", raw<double>({1, 1e300}), "F64"}}));
  here.refuses("beyond the range of float at index 1", "quantize in out --bits 8");
}

}  // namespace
}  // namespace test
