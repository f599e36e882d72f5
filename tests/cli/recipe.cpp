#include "cli/shell.hpp"

namespace test {
namespace {

std::string layers(const std::vector<float>& a, const std::vector<float>& bias,
                   const std::vector<float>& b, const std::vector<float>& norm) {
  return safetensors({{"a.weight", "[4,1]", floats(a)},
                      {"a.bias", "[4]", floats(bias)},
                      {"b.weight", "[4,1,1]", floats(b)},
                      {"norm.weight", "[4]", floats(norm)},
                      {"steps", "[1,2]", "ab", "U8"}});
}

struct recipe_shell : shell {
  recipe_shell() { write("in", layers({1, 2, 3, 4}, {1, 1, 1, 1}, {9, 5, 7, 8}, {1, 1, 1, 1})); }
};

TEST_CASE("a recipe's masks honour its couplings and limits, and apply repeats them") {
  const recipe_shell here;
  here.write("r",
             R"({"rules": [{"by": "l1", "sparsity": "25%", "multiple_of": 2, "min_sparsity": 0.2}],
                      "couplings": [{"names": ["?.weight", "norm.*"]}]})");
  const nlohmann::json report = here.json("prune in out --recipe r --masks m");
  const std::string expected = layers({0, 0, 3, 4}, {0, 0, 1, 1}, {0, 0, 7, 8}, {0, 0, 1, 1});
  CHECK((here.read("out") == expected));
  CHECK(report["tensors"][0]["rule"].is_null());
  CHECK(report["tensors"][2]["kind"] == "convolution");
  CHECK(has(report["notes"][0], "pruned 2 of the 4 units of 2 tensors, not 1"));
  CHECK(here.json("apply in again --masks m")["total"]["pruned"] == 8);
  CHECK((here.read("again") == expected));
  CHECK(here.json("apply in again --masks m --exclude 'a.*'")["total"]["pruned"] == 4);
}

TEST_CASE("a recipe does what the flags that say the same do") {
  const recipe_shell here;
  here.write("grads", layers({9, 1, 1, 0}, {0, 0, 0, 0}, {0, 1, 9, 1}, {0, 0, 0, 0}));
  const auto same = [&](const std::string& rule, const std::string& command,
                        const std::string& flags) {
    here.write("r", R"({"rules": [)" + rule + "]}");
    here.ok(command + " in ours --recipe r");
    here.ok(command + " in theirs " + flags);
    CHECK_MESSAGE((here.read("ours") == here.read("theirs")), rule);
  };
  same(R"({"global": 0.6})", "prune", "--sparsity 0.6 --scope global");
  same(R"({"by": "fpgm", "sparsity": 0.5})", "prune", "--sparsity 0.5 --by fpgm");
  same(R"({"by": "taylor", "sparsity": 0.5})", "prune --grads grads", "--sparsity 0.5 --by taylor");
  const std::string both = R"({"sparsity": 0.5, "quantize": {"bits": 2, "per": "tensor"}})";
  same(both, "quantize", "--bits 2 --per tensor");
  here.ok("prune in ours --recipe r");
  here.ok("prune in theirs --sparsity 0.5");
  here.ok("quantize theirs theirs --bits 2 --per tensor");
  CHECK((here.read("ours") == here.read("theirs")));
}

TEST_CASE("a dry run reports what a real one does, and writes nothing") {
  const recipe_shell here;
  here.write("r", R"({"rules": [{"global": 0.5}]})");
  for (const std::string arguments :
       {"prune in new/out --recipe r --masks m", "quantize in in --bits 2",
        "prune in in --sparsity 0.9 --masks m"}) {
    const auto before = here.snapshot();
    const nlohmann::json dry = here.json(arguments + " --dry-run");
    CHECK(has(here.ok(arguments + " --dry-run"), "wrote nothing"));
    CHECK((here.snapshot() == before));
    CHECK(dry["tensors"] == here.json(arguments)["tensors"]);
  }
}

TEST_CASE("apply takes a pruner's checkpoint, under any name of a shared weight") {
  const recipe_shell here;
  // Its pruner has the mask 1010 for one weight, which is called "tied" and "a.weight".
  std::filesystem::copy_file(SECATEUR_TEST_DATA "/shared_weight.safetensors", here / "m");
  here.ok("apply in out --masks m");
  CHECK((here.read("out") == layers({1, 0, 3, 0}, {1, 1, 1, 1}, {9, 5, 7, 8}, {1, 1, 1, 1})));
}

TEST_CASE("a bad recipe or mask file is refused by name") {
  const recipe_shell here;
  here.write("r", R"({"rules": [{"names": "c.*", "sparsity": 0.5}]})");
  here.refuses("rule 1: \"c.*\" matches no tensor", "prune in out --recipe r");
  here.refuses("--recipe cannot go with --sparsity", "prune in out --recipe r --sparsity 0.5");
  here.refuses("--recipe cannot go with --exclude", "quantize in out --exclude x --recipe r");
  here.refuses("cannot read missing", "prune in out --recipe missing");
  here.write("r", R"({"rules": [{"by": "taylor", "sparsity": 0.5}]})");
  here.refuses("--grads FILE and a recipe", "prune in out --recipe r");
  here.refuses("r leaves no weights to quantize", "quantize in out --recipe r");
  here.refuses("would replace an input", "prune in out --recipe r --grads in --masks r");
  here.write("r", R"({"rules": [{"sparsity": 0.5, "quantize": {}, "correct": true}]})");
  here.refuses("secateur.compress", "prune in out --recipe r");
  here.refuses("secateur.compress", "quantize in out --recipe r");
  here.write("r", "{\"rules\":\n[}");
  here.refuses("r: it is not JSON in UTF-8: parse error at line 2", "prune in out --recipe r");

  here.ok("prune in out --sparsity 0.5 --masks m");
  here.write("other", safetensors({{"a.weight", "[2,2]", floats({1, 2, 3, 4})}}));
  here.refuses("shape [4, 1] but tensor \"a.weight\" has shape [2, 2]",
               "apply other out --masks m");
  here.write("other", safetensors({{"a.weight", "[4,1]", floats({1, 2, 3, 4})}}));
  here.refuses("\"b.weight\", which other lacks", "apply other out --masks m");
  here.refuses("in holds no checkpoint", "apply in out --masks in");
  here.refuses("would replace an input", "apply in m --masks m");
  std::string damaged = here.read("m");
  damaged.back() ^= 1;
  here.write("m", damaged);
  here.refuses("m is damaged", "apply in out --masks m");
}

}  // namespace
}  // namespace test
