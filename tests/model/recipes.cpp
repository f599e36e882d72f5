#include <fnmatch.h>

#include <secateur/io/recipe_writer.hpp>

#include "model/network.hpp"

namespace test {
namespace {

struct small_net : network {
  small_net() {
    using enum sec::layer_kind;
    add("conv.weight", numbers(24, 1), {6, 2, 2}, layer_of(convolution, 1, "conv.bias"));
    add("conv.bias", numbers(6, 1), {6});
    add("norm.weight", numbers(6, 1), {6});
    add("fc.weight", numbers(24, 1), {4, 6}, layer_of(linear));
    add("head.weight", numbers(8, 1), {2, 4}, layer_of(linear));
    model.add("steps", sec::tensor_view{&steps, {1, 1}});
  }

  /// For each tensor its rule, "+" if it only follows, or "-".
  [[nodiscard]] std::string rules(const std::string& json) const {
    std::string text;
    for (const sec::tensor_plan& one : sec::plan_for(model, sec::io::parse_recipe(json))) {
      text += !one.pruned_in && !one.scaled_in ? "-"
              : one.rule                       ? std::to_string(*one.rule + 1)
                                               : "+";
    }
    return text;
  }
  [[nodiscard]] std::string with(const std::string& list, const std::string& more = "") const {
    return rules(R"({"rules": [)" + list + "]" + more + "}");
  }

  int steps = 0;
};

TEST_CASE("rules select by name, glob and kind, and the last that matches wins") {
  const small_net net;
  CHECK(net.with(R"({"sparsity": 0.5})") == "1--11-");
  CHECK(net.with(R"({"names": "*.weight", "by": "l1", "sparsity": 0.5})") == "1+-11-");
  CHECK(net.with(R"({"names": ["norm.weight", "[e-g]?.*"], "sparsity": 0.5})") == "--11--");
  CHECK(net.with(R"({"names": "h*", "kinds": ["linear", "embedding"], "quantize": {}})") ==
        "----1-");
  CHECK(net.with(R"({"sparsity": 0.5}, {"kinds": "linear", "exclude": true},
                    {"names": "head.weight", "pattern": "2:4"})") == "1---3-");
  CHECK(net.with(R"({"kinds": "embedding", "sparsity": 0.5})",
                 R"(, "layers": [{"names": "fc.weight", "kind": "embedding"}])") == "---1--");
  CHECK(net.with(R"({"kinds": "convolution", "by": "l2", "sparsity": 0.5})",
                 R"(, "couplings": [{"names": ["conv.weight", "norm.*"]}])") == "1++---");
}

TEST_CASE("globs match as fnmatch's do") {
  random source(7);
  for (int i = 0; i < 20000; ++i) {
    std::string glob;
    std::string name;
    for (auto length = source.between(0, 5); length > 0; --length) {
      glob += source.pick({"a", "b", ".", "*", "*", "?", "[ab]", "[!a]", "[^b]", "[a-c]", "[]a]"});
      name += source.pick({"a", "b", "c", ".", "ab", "", "]"});
    }
    REQUIRE_MESSAGE(sec::matches_glob(glob, name) == (fnmatch(glob.c_str(), name.c_str(), 0) == 0),
                    glob, " ", name);
  }
}

TEST_CASE("an index finds what trying every name does, also once it has sorted their tails") {
  random source(8);
  const auto text = [&](std::initializer_list<const char*> parts) {
    std::string made;
    for (auto length = source.between(0, 4); length > 0; --length) {
      made += source.pick(parts);
    }
    return made;
  };
  std::vector<std::string> names(40);
  std::generate(names.begin(), names.end(), [&] { return text({"a", "b", ".", "[a]", "*"}); });
  sec::name_index index({names.begin(), names.end()});
  for (int i = 0; i < 3000; ++i) {
    const std::string glob = text({"a", "b", ".", "*", "*", "?", "[a]", "[!a]", "[", "]"});
    std::vector<std::size_t> expected;
    for (std::size_t n = 0; n < names.size(); ++n) {
      if (sec::matches_glob(glob, names[n])) {
        expected.push_back(n);
      }
    }
    REQUIRE_MESSAGE(index.matching(glob) == expected, glob);
  }
}

TEST_CASE("a rule that is wrong is an error that names it and the cause") {
  const small_net net;
  const std::pair<const char*, const char*> cases[] = {
      {R"({"sparsity": 0.5}, {"sparsty": 1})", "rule 2: the key \"sparsty\" is unknown"},
      {R"({"quantize": {"bit": 4}})", "rule 1: quantize: the key \"bit\" is unknown"},
      {R"({"quantize": {"format": "nvfp4", "bits": 4}})", "the key \"bits\" is unknown"},
      {R"({"quantize": {"bits": 40}})", "bits is 40"},
      {R"({"sparsity": 0.5, "sparsity": 0.6})", "\"sparsity\" is given twice"},
      {R"({"sparsity": 50})", "\"sparsity\" is 50 but must be a share"},
      {R"({"sparsity": 0.5, "global": 0.5})", "only one of"},
      {R"({"sparsity": 0.5, "axis": 1})", "the key \"axis\" is unknown"},
      {R"({"sparsity": 0.5, "min_kept": 1.5})", "must be a whole number"},
      {R"({"sparsity": 0.5, "names": []})", "\"names\" is empty"},
      {R"({"sparsity": 0.5, "names": ["fc.weight", "fc"]})", "rule 1: \"fc\" matches no tensor"},
      {R"({"sparsity": 0.5, "names": "*.bias"})", "\"conv.bias\" has shape [6]"},
      {R"({"sparsity": 0.5, "names": "steps"})", "is not floating"},
      {R"({"sparsity": 0.5, "kinds": "embedding"})", "rule 1: it matches no floating tensor"},
      {R"({"sparsity": 0.5, "kinds": "conv"})", "must be one of other, linear, convolution"},
      {R"({"sparsity": 0.5, "by": "magic"})", "there is no criterion \"magic\""},
      {R"({"sparsity": 0.5, "unit": "channel"})", "level ranks single elements"},
      {R"({"sparsity": 0.5, "by": "l1", "unit": "block:2x"})", R"("unit" is "block:2x")"},
      {R"({"sparsity": 0.5, "by": "fpgm", "unit": "group:2"})", "fpgm ranks channels"},
      {R"({"sparsity": 0.5, "by": "l1", "unit": "channel:2"})",
       "\"fc.weight\": shape [4, 6] has no"},
      {R"({"sparsity": 0.5, "multiple_of": 2})", "multiple_of is for a rule that prunes channels"},
      {R"({"sparsity": 0.5, "by": "l1", "multiple_of": 4})", "\"head.weight\" has 2 channels"},
      {R"({"sparsity": 0.9, "max_sparsity": 0.5})", "22 of the 24 units of tensor \"conv.weight\""},
      {R"({"prune_count": 9})", "of tensor \"head.weight\", but the most possible is 8"},
      {R"({"pattern": "2:4", "by": "l1"})", "cannot rank whole channels"},
      {R"({"pattern": "2:4", "min_kept": 1})", "go with sparsity, prune_count or global"},
      {R"({"quantize": {"per": "channel:7"}})", "\"conv.weight\": shape [6, 2, 2] has no axis 7"},
      {R"({"quantize": {"observer": "moving_average", "rate": 7}})", "rule 1: moving_average{7}"},
      {R"({"quantize": {"observer": "percentile", "percent": 0.999}})", "not a share; write 99.9"},
      {R"({"quantize": {"observer": "percentile", "percent": 1}})", "not a share; write 100"},
      {R"({"quantize_activations": {"observer": "percentile", "percent": 0.01}})", "such as 99.99"},
      {R"({"sparsity": 0.5, "may_empty": true})", "may_empty goes with a global budget"},
      {R"({"sparsity": 0.5, "names": null})", "\"names\" is empty"},
      {R"({"pattern": "5:4"})", "must be N:M"},
      {R"({"exclude": true, "sparsity": 0.5})", "an exclusion takes no budget"},
      {R"({"names": "fc.weight"})", "it does nothing"},
      {R"({"quantize_activations": {"format": "mxfp4"}})", "one scale for the whole tensor"},
      {"{\"sparsity\": 0.5},\n,", "line 2"},
      {"[[[[[[[[[[[[[[[[[[", "nested more than 16 deep"},
      {"", "it has no \"rules\""}};
  for (const auto& one : cases) {
    CHECK_ERROR(one.second, net.with(one.first));
  }
  const std::string l1 = R"({"by": "l1", "sparsity": 0.5})";
  const auto coupled = [](const std::string& names) {
    return R"(, "couplings": [{"names": [)" + names + "]}]";
  };
  CHECK_ERROR("it has 4 and that has 6", net.with(l1, coupled(R"("conv.weight", "fc.weight")")));
  CHECK_ERROR("coupling 1: \"x\" matches no tensor", net.with(l1, coupled(R"("x")")));
  const std::string norm = coupled(R"("conv.weight", "norm.weight")");
  CHECK_ERROR("must prune its output channels", net.with(R"({"sparsity": 0.5})", norm));
  CHECK_ERROR("rule 2 excludes it", net.with(l1 + R"(, {"names": "n*", "exclude": true})", norm));
  CHECK_ERROR("rule 1 excludes it", net.with(R"({"names": "n*", "exclude": true}, )" + l1, norm));
  CHECK_ERROR("no rule prunes any tensor of its coupling", net.with(R"({"quantize": {}})", norm));
  CHECK_ERROR("prune in different ways",
              net.with(l1 + R"(, {"names": "norm.weight", "by": "l1", "sparsity": 0.1})", norm));
  CHECK_ERROR("cannot have 4 groups",
              net.with(l1, R"(, "layers": [{"names": "conv.w*", "groups": 4}])"));
  CHECK_ERROR("schedule: the curve agp needs", net.with(l1, R"(, "schedule": {"curve": "agp"})"));
  CHECK_ERROR("begin 5, end 5",
              net.with(l1, R"(, "schedule": {"curve": "agp", "begin": 5, "end": 5})"));
  CHECK_ERROR("the key \"shedule\" is unknown", net.with(l1, R"(, "shedule": {})"));
  CHECK_ERROR("UTF-16", net.rules(std::string("\xff\xfe{\0}\0", 6)));
}

TEST_CASE("a recipe as people save it reads as the clean one does, and its JSON gives it back") {
  const auto normal = [](const std::string& text) {
    return sec::io::recipe_json(sec::io::parse_recipe(text));
  };
  CHECK(normal("\xef\xbb\xbf// mine\r\n{\"rules\": {\"names\": \"w\", /* ! */ \"global\": \"12.3 "
               "%\"}}\r\n") == normal(R"({"rules": [{"names": ["w"], "global": 0.123}]})"));

  const auto full = nlohmann::json::parse(R"({"rules": [
    {"kinds": ["linear"], "by": "l2", "unit": "block:4x2", "global": 0.1, "count": "weights",
     "pool": "p", "min_sparsity": 0.01, "max_sparsity": 0.3, "min_kept": 2, "may_empty": true},
    {"by": "level", "per_row": 0.7},
    {"by": "fpgm", "unit": "channel:-1", "prune_count": 3, "multiple_of": 8},
    {"by": "taylor", "unit": "group:4:0", "per_row": 0.7, "axis": 1},
    {"by": "level", "pattern": "1:8", "axis": 0},
    {"names": ["a", "b"], "exclude": true},
    {"quantize": {"bits": 5, "symmetric": false, "signed": false, "narrow": true, "per": "tensor",
                  "formula": "division", "scale_dtype": "bfloat16", "observer": "mse", "bins": 64},
     "quantize_activations": {"format": "fp8_e5m2", "scale_dtype": "float16", "observer": "minmax",
                              "running": false}}],
    "schedule": {"curve": "lottery", "begin": 2, "end": 9, "every": 3, "initial": 0.05},
    "couplings": [{"names": ["a", "c*"]}],
    "layers": [{"names": ["up"], "kind": "transposed_convolution", "groups": 2},
               {"names": ["e"], "axes": {"output": 2, "input": 1, "batch": 0}}]})");
  CHECK(nlohmann::json::parse(normal(full.dump())) == full);
}

TEST_CASE("a recipe reads the same under any line ending, comment or trailing comma") {
  const auto saved = [](const std::string& start, const std::string& line_end) {
    std::string text = start;
    for (const char* line : {"{", R"("rules": [)", "\t{", R"("names": "a#//*",)",
                             R"("sparsity": "50%",)", "},", "],", "}"}) {
      text += line + line_end;
    }
    return text;
  };
  const std::string clean = sec::io::recipe_json(
      sec::io::parse_recipe(R"({"rules": [{"names": ["a#//*"], "sparsity": 0.5}]})"));
  for (const char* start : {"", "\xef\xbb\xbf"}) {
    for (const char* line_end : {"\n", "\r\n", "\r", " // \"\r\n", " # }\r", "/* , */\n"}) {
      std::string text = saved(start, line_end);
      CHECK(sec::io::recipe_json(sec::io::parse_recipe(text)) == clean);
      text.replace(text.find("50%"), 2, "500");
      CHECK_ERROR(R"(line 5: rule 1: "sparsity" is "500%")", sec::io::parse_recipe(text));
    }
  }
}

TEST_CASE("a recipe that cannot be read as its author meant is refused with the cause and line") {
  const std::pair<const char*, const char*> cases[] = {
      {R"("sparsity": 50%)", R"(a percentage goes in quotes, as "50%")"},
      {R"("sparsity": 50)", R"("sparsity" is 50 but must be a share)"},
      {R"("sparsity": "0,5")", R"("sparsity" is "0,5" but must be a share)"},
      {R"("sparsity": 0,5)", "expected a key in double quotes, but found 5"},
      {R"("sparsity": .5)", "expected a value, but found .5"},
      {R"("sparsity": NaN)", "expected a value, but found NaN"},
      {R"("sparsity": 1e999)", "the number 1e999 is out of range"},
      {R"("exclude": True)", "expected a value, but found True"},
      {R"("exclude": "yes")", R"("exclude" is "yes" but must be)"},
      {"sparsity: 0.5", "expected a key in double quotes, but found sparsity"},
      {"'sparsity': 0.5", "only the straight double quote"},
      {"\u201csparsity\u201d: 0.5", "only the straight double quote"},
      {"\"sparsity\":\u00a0 0.5", "it starts with a no-break space"},
      {R"("sparsity": 0.5 "by": "l1")", "expected ',' or '}'"},
      {R"("sparsity": 0.5, "sparsity": 0.6)", "is given twice"},
      {R"("Sparsity": 0.5)", R"(the key "Sparsity" is unknown)"},
      {R"("sparsity": 0.5, "by": "L1")", R"(there is no criterion "L1")"},
      {R"("names": "layers\.0")", "a backslash is written"},
      {R"("names": "fc)", "lacks its closing"},
      {"\"names\": \"caf\xe9\"", R"(the byte \xe9 is not UTF-8)"},
      {"/* half", "a comment starts and never ends"}};
  for (const auto& one : cases) {
    const std::string text = std::string("{\"rules\": [\r\n{\r\n") + one.first + "\r\n}]}";
    CHECK_ERROR(one.second, sec::io::parse_recipe(text));
    CHECK_ERROR("line 3: ", sec::io::parse_recipe(text));
  }
  for (const char* start : {"\xff\xfe", "\xfe\xff", ""}) {
    CHECK_ERROR("save it as UTF-8", sec::io::parse_recipe(start + std::string("{\0}\0", 4)));
  }
  CHECK_ERROR("line 1: expected a value, but the text ends", sec::io::parse_recipe(""));
  CHECK_ERROR("the limit of a recipe is",
              sec::io::parse_recipe(std::string(sec::io::max_recipe_bytes + 1, ' ')));
}

TEST_CASE("multiples and groups whose common multiple overflows are refused") {
  const std::int64_t wide = (std::int64_t{1} << 58) - 1;
  std::vector<sec::tensor_plan> tensors;
  sec::recipe given;
  for (const std::string name : {"a", "b"}) {
    sec::tensor_plan& one = tensors.emplace_back();
    one.name = name;
    one.shape = one.local_shape = sec::shape{wide, 1};
    one.owner = tensors.size() - 1;
    given.rules.push_back(rule_of(sec::sparsity{0.5}, "l1", {name}));
    given.rules.back().multiple_of = wide - std::ssize(tensors);
  }
  given.couplings.push_back({{"a", "b"}});
  CHECK_ERROR("multiple", sec::detail::plan(given, tensors));
}

TEST_CASE("rules with the same global budget rank together unless their pools differ") {
  executor ex;
  for (const std::string pool : {"", "own"}) {
    network net;
    net.add("a", {1, 2, 9}, {1, 3});
    net.add("b", {3, 4, 9}, {1, 3});
    const sec::recipe given = sec::io::parse_recipe(
        R"({"rules": [{"global": 0.3}, {"names": "b", "global": 0.3, "pool": ")" + pool + "\"}]}");
    sec::pruner(ex, net.model, given).step(ex, net.model);
    CHECK(net.read(ex, "a") == numbers{0, pool.empty() ? 0.0 : 2.0, 9});
  }
}

TEST_CASE("rounding to a multiple does not empty a tensor") {
  executor ex;
  network net;
  net.add("w", {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, {10, 1});
  sec::rule most = rule_of(sec::sparsity{0.9}, "l1");
  most.multiple_of = 4;
  const sec::budget_report report =
      sec::pruner(ex, net.model, recipe_of(most)).next_round(ex, net.model).budgets.at(0);
  CHECK((report.target == 9 && report.reached == 6));
}

TEST_CASE("masking 300 small tensors is one dispatch") {
  int dispatches = 0;
  sec::cpu ex{{.threads = 2, .pool = [&](int count, sec::cpu_task task) {
                 for (++dispatches; count-- > 0;) {
                   task(count);
                 }
               }}};
  network net;
  for (int t = 0; t < 300; ++t) {
    net.add(std::to_string(t), numbers(512, 1), {16, 32});
  }
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::sparsity{0.5})));
  pruning.tighten(ex, net.model);
  dispatches = 0;
  pruning.apply(ex, net.model);
  CHECK(dispatches == 1);
  CHECK((net.read(ex, "299")[255] == 0 && net.read(ex, "299")[256] == 1));
}

TEST_CASE("after ten rounds the mask of 128 x 128 weights is still 2,048 bytes") {
  executor ex;
  network net;
  net.add("w", numbers(std::size_t{128} * 128, 1), {128, 128});
  sec::pruner pruning(
      ex, net.model,
      recipe_of(rule_of(sec::sparsity{0.9}), sec::schedule::rounds(sec::curve::agp, 10)));
  const std::uint8_t* const address = pruning.mask_of(ex, "w").view().data();
  CHECK(sec::run_rounds(ex, pruning, net.model, {}).rounds.size() == 10);
  CHECK(pruning.mask_of(ex, "w").view().byte_count() == 2048);
  CHECK(pruning.mask_of(ex, "w").view().data() == address);
}

}  // namespace
}  // namespace test
