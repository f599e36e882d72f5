#include "model/network.hpp"
#include "model/on_ranks.hpp"

namespace test {
namespace {

TEST_CASE("a pruner ranks each output's weights by Wanda, wherever the kind puts them") {
  executor ex;
  network net;
  net.add("plain", {4, 3, 2, 1, 1, 2, 30, 4}, {2, 4}, layer_of(sec::layer_kind::linear));
  net.add("transposed", {4, 1, 3, 2, 2, 30, 1, 4}, {4, 2},
          layer_of(sec::layer_kind::transposed_linear));
  const tensor small({1, 0, 1, 0}, {4});
  const tensor large({0, 3, 0, 6, 0, 4, 0, 8}, {2, 1, 4});  // the norms are 1, 5, 1 and 10
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::per_row{0.5}, "wanda")));
  sec::pruner replica = pruning;
  CHECK_ERROR("\"plain\" is ranked by wanda, but", pruning.next_round(ex, net.model));
  for (const char* const name : {"plain", "transposed"}) {
    pruning.accumulate_inputs(ex, name, small.view());
    replica.accumulate_inputs(ex, name, large.view());
  }
  pruning.merge(ex, replica);
  pruning.next_round(ex, net.model);
  CHECK(mask_text(ex, pruning, "plain") == "01010011");
  CHECK(mask_text(ex, pruning, "transposed") == "00100111");
  CHECK_ERROR("seen none of its inputs", pruning.tighten(ex, net.model));
}

TEST_CASE("ranks add Wanda's inputs, also for a weight that is cut along them") {
  on_ranks(2, [](const sec::communicator& ranks) {
    executor ex;
    const bool is_first = ranks.rank() == 0;
    const tensor input(is_first ? numbers{3, 9, 0, 1} : numbers{4, 0, 7, 0}, {1, 4});
    sec::wanda_accumulator local{ex, 4};
    local.update(ex, input.view());
    const auto total = on_host(sec::reduce(ex, ranks, sec::reduce(ex, ranks, local)));
    CHECK(total.batches() == 2);
    CHECK(numbers(total.norms().data(), total.norms().data() + 4) == numbers{5, 9, 7, 1});
    CHECK_ERROR("same number of features",
                sec::reduce(ex, ranks, sec::wanda_accumulator(ex, 3 + ranks.rank())));

    network net;
    net.add("w", {1, 1}, {1, 2}).shard = sec::shard{1, is_first ? 0 : 2, 4};
    sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::sparsity{0.5}, "wanda")),
                        sec::distribution{ranks});
    const tensor broken({1, 1, is_first ? 1 : HUGE_VAL, 1}, {4});
    CHECK_ERROR("on rank 1: the input of tensor \"w\"",
                pruning.accumulate_inputs(ex, "w", broken.view()));
    pruning.accumulate_inputs(ex, "w", input.view());
    pruning.next_round(ex, net.model);
    CHECK(mask_text(ex, pruning, "w") == (is_first ? "01" : "10"));
  });
}

}  // namespace
}  // namespace test
