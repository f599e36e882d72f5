#include <secateur/io/checkpoint.hpp>

#include "model/network.hpp"
#include "support/files.hpp"

namespace test {
namespace {

struct two_layers : network {
  two_layers() {
    add("a", {1, -2, 3, -4, 8, 7, -6, 5}, {2, 4}, layer_of(sec::layer_kind::linear, 1, "bias"));
    add("bias", {9, 9}, {2});
    add("b", {10, 40, 30, 25}, {2, 2}, layer_of(sec::layer_kind::linear));
  }
};

sec::recipe with_rules(const std::string& rules) {
  return sec::io::parse_recipe(R"({"rules": [)" + rules + "]}");
}

TEST_CASE("a recipe says how to correct, and the plan says so for each tensor") {
  const two_layers net;
  using enum sec::correct_by;
  for (const auto& one : std::map<std::string, sec::correct_by>{{"true", best},
                                                                {"false", none},
                                                                {R"("gptq")", gptq},
                                                                {R"("sparsegpt")", sparsegpt},
                                                                {R"("admm")", admm}}) {
    const sec::recipe given =
        with_rules(R"({"names": "a", "sparsity": 0.75, "correct": )" + one.first + "}");
    const auto plan = sec::plan_for(net.model, sec::io::parse_recipe(sec::io::recipe_json(given)));
    CHECK(plan[0].correct == one.second);
    CHECK(std::get<sec::prune_count>(plan[0].budget).count() == 6);
    CHECK(plan[2].correct == none);
    CHECK(plan[2].budget.index() == 0);
  }
  CHECK_ERROR("must be true, false,", with_rules(R"({"sparsity": 0.5, "correct": "best"})"));
  CHECK_ERROR("must be true, false,", with_rules(R"({"sparsity": 0.5, "correct": 1})"));
  CHECK_ERROR("needs a budget or quantize", with_rules(R"({"exclude": true, "correct": true})"));
  CHECK_ERROR("admm prunes", with_rules(R"({"quantize": {}, "correct": "admm"})"));
}

TEST_CASE("a pruner refuses what it cannot correct, and keeps the results that it is given") {
  executor ex;
  two_layers net;
  const sec::recipe given = with_rules(
      R"({"names": "b", "sparsity": 0.25, "quantize": {"bits": 4, "per": "tensor"}, "correct": true})");
  sec::pruner pruning(ex, net.model, given);
  const sec::any_tensor weight = net.model.at("b").values;
  const sec::any_tensor out = net.own("out", tensor({0, 0, 0, 0}, {2, 2}));
  CHECK_ERROR("\"b\" needs calibration data; use secateur.compress", pruning.step(ex, net.model));
  CHECK_ERROR("secateur.compress", pruning.tighten(ex, net.model));
  CHECK_ERROR("secateur.compress", sec::masks_for(ex, net.model, given));
  CHECK_ERROR("secateur.compress", pruning.forward(ex, "b", weight, out));
  pruning.set_quantizing(false);
  pruning.forward(ex, "b", weight, out);
  CHECK(net.read(ex, "out") == numbers{10, 40, 30, 25});
  CHECK_ERROR("secateur.compress", pruning.convert(ex, net.model));
  pruning.set_quantizing(true);

  pruning.tighten_only(ex, net.model, {"b"});
  CHECK_ERROR("\"b\"", pruning.set_params(ex, "b", sec::quant_params(ex, sec::int_grid{}, 8.0)));
  pruning.set_params(ex, "b", sec::quant_params(ex, sec::int_grid{4}, 8.0));
  pruning.skip_to(1);
  CHECK(pruning.is_finished());
  CHECK_ERROR("cannot skip to step 0", pruning.skip_to(0));

  const folder here;
  sec::io::save_checkpoint(ex, net.model, pruning, here / "run");
  sec::pruner resumed = sec::io::checkpoint(here / "run").resume(ex, net.model);
  CHECK(!resumed.step(ex, net.model));
  resumed.forward(ex, "b", weight, out);
  CHECK(net.read(ex, "out") == numbers{0, 40, 32, 24});
  CHECK(on_host(resumed.convert(ex, net.model).at("b").params()).scales()[0] == 8);
}

TEST_CASE("a round for some tensors needs no others, and leaves their masks and statistics") {
  executor ex;
  two_layers net;
  sec::pruner pruning(ex, net.model, with_rules(R"({"by": "l1", "sparsity": 0.5},
                                         {"names": "b", "by": "wanda", "per_row": 0.5})"));
  sec::model first;
  first.add("a", net.model.at("a").values);
  first.add("bias", net.model.at("bias").values);
  sec::pruner uncalibrated = pruning;
  pruning.accumulate_inputs(ex, "b", tensor({5, 1}, {2}).view());
  for (sec::pruner* const one : {&uncalibrated, &pruning}) {
    const sec::round_report report = one->tighten_only(ex, first, {"a"});
    CHECK(report.weights == 8);
    CHECK(report.pruned == 4);
    CHECK(mask_text(ex, *one, "a") + mask_text(ex, *one, "bias") == "0000111101");
    CHECK(mask_text(ex, *one, "b") == "1111");
  }
  pruning.tighten_only(ex, net.model, {"b"});
  CHECK(mask_text(ex, pruning, "b") == "1010");

  sec::pruner pooled(ex, net.model, with_rules(R"({"global": 0.5})"));
  CHECK_ERROR("must be pruned together", pooled.tighten_only(ex, net.model, {"b"}));
  CHECK_ERROR("\"bias\" no mask", pooled.tighten_only(ex, net.model, {"bias"}));
  CHECK(pooled.tighten_only(ex, net.model, {"b", "a"}).pruned == 6);
}

}  // namespace
}  // namespace test
