#include "cli/shell.hpp"

namespace test {
namespace {

/// The kind that inspect gives the first of these tensors, which are all ones.
std::string kind_of_first(const std::vector<std::pair<std::string, std::vector<int>>>& tensors,
                          const std::string& config = "") {
  std::vector<entry> entries;
  for (const auto& [name, extents] : tensors) {
    std::size_t count = 1;
    for (const int extent : extents) {
      count *= static_cast<std::size_t>(extent);
    }
    entries.push_back({name, nlohmann::json(extents).dump(), floats(std::vector(count, 1.0F))});
  }
  const shell here;
  here.write("m/model.safetensors", safetensors(entries));
  if (!config.empty()) {
    here.write("m/config.json", config);
  }
  const nlohmann::json report = here.json("inspect m/model.safetensors");
  for (const nlohmann::json& one : report["tensors"]) {
    if (one["name"] == tensors[0].first) {
      return one.contains("or_else") ? "unknown" : one["kind"].get<std::string>();
    }
  }
  return "";
}

TEST_CASE("shapes, the family and names tell a tensor's kind, in that order") {
  const auto square = [](const std::string& prefix, const std::string& config) {
    return kind_of_first({{prefix + "c_proj.weight", {4, 4}}, {prefix + "c_proj.bias", {4}}},
                         config);
  };
  CHECK(square("h.0.", R"({"limit": [Infinity], "x": NaN, "model_type": "gpt2"})") ==
        "transposed_linear");
  CHECK(square("h.0.", R"({"model_type": "gpt_bigcode"})") == "linear");
  const std::string nested = R"({"model_type": "x", "decoder": {"model_type": "gpt2"}})";
  CHECK(square("decoder.h.0.", nested) == "transposed_linear");
  CHECK(square("encoder.h.0.", nested) == "linear");
  CHECK(square("h.0.", "") == "unknown");
  CHECK(square("h.0.", std::string(100'000, '[')) == "unknown");
  CHECK(kind_of_first({{"c_fc.weight", {8, 2}}, {"c_fc.bias", {8}}}, R"({"model_type": "gpt2"})") ==
        "linear");

  CHECK(kind_of_first({{"experts.w1", {2, 3, 5}}}) == "unknown");
  CHECK(kind_of_first({{"experts.w1", {2, 3, 5}}, {"router.weight", {2, 3}}}) ==
        "stacked_transposed_linear");
  CHECK(kind_of_first({{"experts.fc2.weight", {2, 4, 4}}, {"experts.fc1.weight", {2, 8, 4}}}) ==
        "stacked_linear");
  CHECK(kind_of_first({{"classifier.0.weight", {4, 4}}, {"classifier.3.weight", {2, 4}}}) ==
        "linear");
  CHECK(kind_of_first({{"classifier.3.weight", {2, 4}}}) == "head");
  CHECK(kind_of_first({{"layers.0.attention.output.weight", {2, 4}}}) == "linear");
  CHECK(kind_of_first({{"h.0.attn.bias", {1, 1, 4, 4}}}) == "auxiliary");
  CHECK(kind_of_first({{"q_norm.weight", {2, 4}}}) == "auxiliary");
}

TEST_CASE("wrappers, other spellings and the following norm do not mislead") {
  for (const std::string name : {"module.fc", "module._orig_mod.output",
                                 "base_model.model.lm_head.modules_to_save.default"}) {
    CHECK(kind_of_first({{name + ".weight", {2, 4}}}) == "head");
  }
  for (const std::string name :
       {"wte.base_layer", "tokenEmbedding", "embeddings.user", "src_embed.0.lut", "token_embd"}) {
    CHECK(kind_of_first({{name + ".weight", {2, 4}}}) == "embedding");
  }
  CHECK(kind_of_first({{"attn.c_proj.base_layer.weight", {2, 2}},
                       {"attn.c_attn.base_layer.weight", {2, 6}},
                       {"attn.c_attn.base_layer.bias", {6}}}) == "transposed_linear");
  CHECK(kind_of_first({{"g.0.weight", {5, 3, 4, 4}}, {"g.1.running_mean", {3}}}) ==
        "transposed_convolution");
  CHECK(kind_of_first({{"up1.conv.weight", {5, 3, 4, 4}}, {"up1.bn.running_mean", {5}}}) ==
        "convolution");
  CHECK(kind_of_first({{"dense/kernel", {2, 4}}}) == "transposed_linear");
  CHECK(kind_of_first({{"Conv_0.kernel", {3, 3, 2, 4}}}) == "unknown");
  CHECK(kind_of_first({{"out.weight", {1, 4}}, {"out.bias", {1, 4}}}) == "linear");
}

TEST_CASE("a layout that nothing tells is refused where it matters, until a recipe states it") {
  const shell here;
  const auto file = [](const std::vector<float>& weight) {
    return safetensors(
        {{"c_proj.weight", "[2,2]", floats(weight)}, {"c_proj.bias", "[2]", floats({1, 1})}});
  };
  here.write("in", file({1, 2, 3, 4}));
  here.write("r", R"({"rules": [{"pattern": "1:2"}]})");
  for (const std::string arguments :
       {"prune in out --pattern 1:2", "prune in out --sparsity 0.5 --by l1",
        "prune in out --sparsity 0.5 --scope row", "prune in out --recipe r",
        "quantize in out --bits 4"}) {
    here.refuses("\"c_proj.weight\" of shape [2, 2] may be linear or transposed_linear", arguments);
  }
  here.ok("prune in out --sparsity 0.5");
  here.ok("quantize in out --bits 4 --per tensor");
  here.ok("prune in out --pattern 1:2 --axis 1");
  CHECK((here.read("out") == file({0, 2, 0, 4})));
  here.write("r", R"({"rules": [{"pattern": "1:2"}],
                      "layers": [{"names": "c_*", "kind": "transposed_linear"}]})");
  here.ok("prune in out --recipe r");
  CHECK((here.read("out") == file({0, 0, 3, 4})));
  CHECK(has(here.ok("inspect in --recipe r"), "transposed_linear  out 1, in 0\n"));
}

TEST_CASE("experts that are stored end to end are each a layer") {
  const shell here;
  const auto file = [](const std::vector<float>& down) {
    return safetensors({{"ffn.experts.mlp.w2", "[4,2]", floats(down)},
                        {"ffn.router.layer.weight", "[2,2]", floats({1, 2, 3, 4})}});
  };
  here.write("in", file({1, 2, 1, 2, 9, 8, 9, 8}));
  here.ok("prune in out --sparsity 0.5 --by l1 --include '*.w2' --masks m");
  CHECK((here.read("out") == file({0, 2, 0, 2, 9, 0, 9, 0})));
  here.ok("apply in again --masks m");
  CHECK((here.read("again") == here.read("out")));
}

TEST_CASE("channels of an embedding or head go only by its full name, and the report says so") {
  const shell here;
  const auto file = [](const std::vector<float>& table, const std::vector<float>& inner) {
    return safetensors({{"wte.weight", "[2,2]", floats(table)},
                        {"up.weight", "[2,2]", floats(inner)},
                        {"lm_head.weight", "[2,2]", floats({1, 2, 3, 4})},
                        {"cls_token", "[1,2,2]", floats({1, 2, 3, 4})}});
  };
  here.write("in", file({1, 2, 3, 4}, {1, 2, 3, 4}));
  here.write("r", R"({"rules": [{"by": "l1", "sparsity": 0.5}]})");
  for (const std::string options : {"--sparsity 0.5 --by l1 --include '*'", "--recipe r"}) {
    CHECK(has(here.ok("prune in out " + options), "no channels of lm_head.weight and wte.weight"));
    CHECK((here.read("out") == file({1, 2, 3, 4}, {0, 0, 3, 4})));
  }
  here.ok("prune in out --sparsity 0.5 --by l1 --include wte.weight");
  CHECK((here.read("out") == file({0, 0, 3, 4}, {1, 2, 3, 4})));
  here.refuses("--include the full name", "prune in out --sparsity 0.5 --by l1 --include 'w*'");
  here.refuses("only by its full name", "prune in out --sparsity 0.5 --include 'cls_*'");
}

TEST_CASE("a normed weight is ranked as its layer computes it, and keeps a direction") {
  const shell here;
  const auto file = [](const std::vector<float>& gain, const std::vector<float>& direction) {
    return safetensors(
        {{"l.weight_g", "[2,1]", floats(gain)}, {"l.weight_v", "[2,2]", floats(direction)}});
  };
  here.write("in", file({5, 50}, {30, 40, 3, 4}));  // the weight is 3, 4, 30, 40
  CHECK(has(here.ok("prune in out --sparsity 0.75"), "in 2 tensors; left 0 tensors unchanged"));
  CHECK((here.read("out") == file({0, 40}, {30, 40, 0, 4})));
  here.refuses("is the gain of l.weight",
               "prune in out --sparsity 0.5 --include l.weight --include l.weight_g");

  here.write("r", R"({"rules": [{"names": "*.weight_v", "sparsity": 0.75}]})");
  here.ok("prune in again --recipe r");
  CHECK((here.read("again") == here.read("out")));
}

TEST_CASE("a global share leaves each tensor a weight, and is exact all the same") {
  const shell here;
  const auto file = [](const std::vector<float>& a, const std::vector<float>& b) {
    return safetensors({{"a", "[1,2]", floats(a)}, {"b", "[1,2]", floats(b)}});
  };
  here.write("in", file({1, 2}, {3, 4}));
  here.ok("prune in out --sparsity 0.5 --scope global");
  CHECK((here.read("out") == file({0, 2}, {0, 4})));
  here.refuses("each tensor keeps a unit", "prune in out --sparsity 0.75 --scope global");
  here.ok("prune in out --sparsity 1 --scope global");
  CHECK((here.read("out") == file({0, 0}, {0, 0})));
}

TEST_CASE("gradients that are all zero are refused by name") {
  const shell here;
  here.write("in", safetensors({{"w", "[2,2]", floats({1, 2, 3, 4})}}));
  here.write("grads", safetensors({{"w", "[2,2]", floats({0, 0, 0, 0})}}));
  here.refuses("\"w\"", "prune in out --sparsity 0.5 --by taylor --grads grads");
}

}  // namespace
}  // namespace test
