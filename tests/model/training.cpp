#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "model/network.hpp"

namespace test {
namespace {

TEST_CASE("each curve has its formula's sparsity in each round, and ends at the target") {
  executor ex;
  const std::map<sec::curve, std::vector<std::int64_t>> expected{
      {sec::curve::one_shot, {800}},
      {sec::curve::linear, {200, 400, 600, 800}},
      {sec::curve::agp, {463, 700, 788, 800}},
      {sec::curve::lottery, {331, 553, 701, 800}}};
  for (const auto& [shape, counts] : expected) {
    network net;
    random source(1);
    net.add("w", draw(source, distribution::gaussian, {10, 100}, sec::dtype::float32), {10, 100});
    sec::pruner pruning(ex, net.model,
                        recipe_of(rule_of(sec::sparsity{0.8001}), sec::schedule::rounds(shape, 4)));
    std::vector<std::int64_t> found;
    while (!pruning.is_finished()) {
      found.push_back(pruning.next_round(ex, net.model).pruned);
    }
    CHECK(found == counts);
    CHECK_ERROR("no round is left", pruning.next_round(ex, net.model));
  }
}

TEST_CASE("a schedule by step prunes on its steps, and always on the last") {
  executor ex;
  const auto rounds = [&](const sec::schedule& timing, const sec::any_budget& budget) {
    network net;
    net.add("w", {1, 2, 3, 4, 5, 6, 7, 8}, {1, 8});
    sec::pruner pruning(ex, net.model, recipe_of(rule_of(budget), timing));
    std::map<std::int64_t, std::int64_t> found;
    for (int step = 0; step < 12; ++step) {
      if (const auto report = pruning.step(ex, net.model)) {
        found[report->step] = report->pruned;
      }
    }
    return found;
  };
  using at = std::map<std::int64_t, std::int64_t>;
  CHECK(rounds({sec::curve::agp, 0, 10, 100}, sec::sparsity{0.5}) == at{{10, 4}});
  CHECK(rounds({sec::curve::linear, 2, 10, 3}, sec::prune_count{8}) == at{{5, 3}, {8, 6}, {10, 8}});
  CHECK(rounds({sec::curve::linear, 0, 2, 1, 0.5}, sec::per_row{1}) == at{{1, 6}, {2, 8}});
  CHECK(rounds(sec::schedule::rounds(sec::curve::linear, 2), sec::n_of_m{2, 4}) ==
        at{{1, 2}, {2, 4}});
}

TEST_CASE("pruned weights, gradients and momentum are exactly 0, wherever they have moved") {
  executor ex;
  network net;
  net.add("w", {-1, 2}, {1, 2});
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::sparsity{0.5})));
  pruning.next_round(ex, net.model);

  network moved;
  sec::model_tensor& w = moved.add("w", tensor({std::nan(""), 3}, {1, 2}, sec::dtype::bfloat16));
  w.gradient = moved.own("g", tensor({-4, 4}, {1, 2}, sec::dtype::float64));
  w.state.emplace("momentum", moved.own("m", tensor({1, 1}, {1, 2})));
  w.state.emplace("step", moved.own("t", tensor({7}, {})));
  pruning.apply_to_gradients(ex, moved.model);
  CHECK(same_bits(moved.read(ex, "g"), {0, 4}));
  CHECK(moved.read(ex, "m") == numbers{1, 1});
  pruning.step(ex, moved.model);
  CHECK(same_bits(moved.read(ex, "w"), {0, 3}));
  CHECK(moved.read(ex, "m") == numbers{0, 1});
  CHECK(moved.read(ex, "t") == numbers{7});

  network wrong;
  CHECK_ERROR("the model has no tensor \"w\"", pruning.apply(ex, wrong.model));
  wrong.add("w", {1, 2}, {2, 1});
  CHECK_ERROR("[1, 2] but tensor \"w\" has shape [2, 1]", pruning.apply(ex, wrong.model));
}

TEST_CASE("many tensors of any dtype and layout are masked together as each is alone") {
  random source(31);
  for (named_executor& named : executors()) {
    network net;
    std::map<std::string, numbers> expected;
    for (int t = 0; t < 12; ++t) {
      const extents shape{source.between(1, 9), source.between(1, t == 0 ? 3000 : 300)};
      const sec::dtype type = any_dtype(source);
      net.add(std::to_string(t), tensor(draw(source, distribution::gaussian, shape, type), shape,
                                        type, any_arrangement(source), source));
    }
    sec::pruner pruning(named.ex, net.model, recipe_of(rule_of(sec::global{0.5})));
    pruning.tighten(named.ex, net.model);
    for (const auto& [name, values] : net.memory) {
      const flags kept = flags_of(pruning.mask_of(named.ex, name));
      numbers& masked = expected[name] = values.values();
      std::transform(masked.begin(), masked.end(), kept.begin(), masked.begin(),
                     [](double value, bool keep) { return keep ? value : 0; });
    }
    pruning.apply(named.ex, net.model);
    for (const auto& [name, values] : expected) {
      CHECK(same_bits(net.read(named.ex, name), values));
    }
  }
}

TEST_CASE("scores are never stale") {
  executor ex;
  network net;
  net.add("w", {1, 2}, {1, 2});
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::prune_count{1})));
  net.write(ex, "w", {1, 0});
  pruning.next_round(ex, net.model);
  CHECK(mask_text(ex, pruning, "w") == "10");
}

TEST_CASE("a NaN names its tensor, and the round changes nothing") {
  for (const char* by : {"level", "l1"}) {
    executor ex;
    network net;
    net.add("fine", {1, 2, 3, 4}, {4, 1});
    net.add("bad", {std::nan(""), 1, 2, 3}, {4, 1});
    sec::rule all = rule_of(sec::sparsity{0.5}, by);
    all.multiple_of = all.by.name() == "l1" ? 2 : 1;
    sec::pruner pruning(ex, net.model, recipe_of(all));
    CHECK_ERROR("index 0 of tensor \"bad\" is NaN", pruning.step(ex, net.model));
    CHECK(mask_text(ex, pruning, "fine") == "1111");
    CHECK(net.read(ex, "fine") == numbers{1, 2, 3, 4});
    CHECK(pruning.steps() == 0);
  }
}

TEST_CASE("Taylor sums cover the batches since the last round, and a bad batch adds to none") {
  executor ex;
  network net;
  for (const std::string name : {"a", "b"}) {
    net.add(name, {1, 1, 1, 1}, {1, 4});
  }
  sec::pruner pruning(ex, net.model,
                      recipe_of(rule_of(sec::sparsity{0.75}, "taylor"),
                                sec::schedule::rounds(sec::curve::linear, 3)));
  CHECK_ERROR("tensor \"a\" has no gradient", pruning.step(ex, net.model));
  CHECK_ERROR("nothing to accumulate", pruning.accumulate(ex, net.model));
  const auto set_gradients = [&](const numbers& a, const numbers& b) {
    ex.wait();
    net.model.at("a").gradient = net.own("da", tensor(a, {1, 4}));
    net.model.at("b").gradient = net.own("db", tensor(b, {1, 4}));
  };
  for (const numbers& batch : {numbers{1, 9, 2, 0}, numbers{4, 0, 2, 3}}) {
    set_gradients(batch, batch);
    pruning.accumulate(ex, net.model);
  }
  set_gradients({0, 0, 99, 0}, {0, std::nan(""), 0, 0});
  CHECK_ERROR("index 1 of tensor \"b\"", pruning.accumulate(ex, net.model));
  pruning.step(ex, net.model);
  CHECK(mask_text(ex, pruning, "a") == "1101");

  set_gradients({2, 1, 9, 3}, {1, 2, 9, 3});
  pruning.accumulate(ex, net.model);
  pruning.step(ex, net.model);
  CHECK(mask_text(ex, pruning, "a") == "1001");
  set_gradients({2, 0, 0, 1}, {0, 2, 0, 1});  // with no sums, this gradient decides
  pruning.step(ex, net.model);
  CHECK(mask_text(ex, pruning, "a") == "1000");
  CHECK(mask_text(ex, pruning, "b") == "0100");
}

TEST_CASE("Taylor sums read pruned elements as 0, whatever is stored") {
  for (const bool by_channels : {false, true}) {
    executor ex;
    network net;
    net.add("w", {std::nan(""), 1, 2, 2}, {2, 2}).gradient =
        net.own("g", tensor({1, 1, 1, 1}, {2, 2}));
    sec::rule half = rule_of(sec::sparsity{0.5}, "taylor");
    half.unit = by_channels ? sec::rule_unit{sec::output_channels{}} : sec::rule_unit{};
    sec::pruner pruning(ex, net.model, recipe_of(half));
    const tensor keep({0, 1, 1, 1}, {2, 2});
    pruning.set_mask(ex, "w", sec::to_mask(ex, keep.view()));
    pruning.accumulate(ex, net.model);
    pruning.next_round(ex, net.model);
    CHECK(net.read(ex, "w") == numbers{0, 0, 2, 2});
  }
}

TEST_CASE("a rule can carry the caller's own criterion") {
  executor ex;
  network net;
  net.add("w", {4, 3, 2, 1}, {2, 2}).gradient = net.own("g", tensor({-1, 5, -7, 2}, {2, 2}));
  const sec::any_criterion own = sec::make_criterion<executor>(
      "gradient",
      [](const sec::criterion_input<space>& in) { return sec::given_scores{in.gradient()}; });
  sec::rule all = rule_of(sec::sparsity{0.5}, own);
  sec::pruner(ex, net.model, recipe_of(all)).next_round(ex, net.model);
  CHECK(net.read(ex, "w") == numbers{0, 3, 0, 1});
  all.unit = sec::output_channels{};
  CHECK_ERROR("has units of shape [1, 1] in [2, 2], but the rule's are [1, 2]",
              sec::pruner(ex, net.model, recipe_of(all)).next_round(ex, net.model));
}

TEST_CASE("rewinding restores survivors, unmasked tensors and optimizer state, as often as asked") {
  for (const bool on_the_host : {false, true}) {
    executor ex;
    network net;
    random source(3);
    shared_vector<std::int64_t> batches{10};
    std::uint8_t generator[] = {1, 2, 3};
    net.add("w", tensor({5, 6, 7, 8}, {2, 2}, sec::dtype::float32, arrangement::scrambled, source))
        .state.emplace("momentum", net.own("m", tensor({1, 1, 1, 1}, {2, 2})));
    net.add("b", {9}, {1});
    net.model.add("batches", view_of(batches));
    net.model.add("generator", sec::tensor_view{generator, {2}, {2}}).pinned_to_host = true;
    sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::sparsity{0.5})));
    CHECK_ERROR("call set_rewind_point first", pruning.rewind(ex, net.model));
    pruning.set_rewind_point(ex, net.model, sec::snapshot_options{on_the_host});
    net.model.at("w").state.emplace("later", net.own("v", tensor({0, 0, 0, 0}, {2, 2})));
    for (int round = 0; round < 2; ++round) {
      for (const char* name : {"w", "m", "v"}) {
        net.write(ex, name, {1, 2, 3, 4});
      }
      net.write(ex, "b", {0.5});
      batches[0] = generator[0] = generator[2] = 77;
      pruning.step(ex, net.model);
      pruning.rewind(ex, net.model);
      CHECK(net.read(ex, "w") == numbers{0, 0, 7, 8});
      CHECK(net.read(ex, "m") == numbers{0, 0, 1, 1});
      CHECK(net.read(ex, "v") == numbers{0, 0, 0, 0});
      CHECK(net.read(ex, "b") == numbers{9});
      CHECK((batches[0] == 10 && generator[0] == 1 && generator[2] == 3));
    }
    net.write(ex, "w", {1, 2, 3, 4});
    net.add("new", {1}, {1});
    CHECK_ERROR("the rewind point has no tensor \"new\"", pruning.rewind(ex, net.model));
    CHECK(net.read(ex, "w") == numbers{1, 2, 3, 4});
  }
}

TEST_CASE("re-initialising draws new survivors from the saved distribution, by its seed") {
  executor ex;
  network net;
  numbers original(400);
  std::iota(original.begin(), original.end(), 1);
  net.add("w", original, {20, 20});
  net.add("b", {1, 2, 3}, {3});
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::sparsity{0.5})));
  pruning.set_rewind_point(ex, net.model, sec::snapshot_options{true});
  pruning.next_round(ex, net.model);
  const auto drawn = [&](std::uint64_t seed) {
    pruning.reinitialize(ex, net.model, seed);
    return net.read(ex, "w");
  };
  const numbers first = drawn(0);
  CHECK(std::count(first.begin(), first.begin() + 200, 0) == 200);
  CHECK(std::set(first.begin(), first.end()).size() > 130);
  // The survivors were 201 to 400. The standard error of this mean is 8.
  CHECK(std::abs(std::accumulate(first.begin(), first.end(), 0.0) / 200 - 200.5) < 32);
  CHECK(drawn(1) != first);
  pruning.rewind(ex, net.model);
  pruning.set_rewind_point(ex, net.model);
  const numbers late = drawn(0);  // from a point that has zeros
  CHECK(std::count(late.begin(), late.end(), 0) == 200);
  CHECK(drawn(0) == drawn(0));
  CHECK(net.read(ex, "b") == numbers{1, 2, 3});
}

TEST_CASE("driven rounds call back in order, and return the best with its state") {
  for (const bool keep_all : {false, true}) {
    executor ex;
    network net;
    net.add("w", {1, 2, 3, 4}, {1, 4});
    sec::pruner pruning(
        ex, net.model,
        recipe_of(rule_of(sec::sparsity{0.75}), sec::schedule::rounds(sec::curve::linear, 3)));
    pruning.set_rewind_point(ex, net.model);
    std::string calls;
    std::vector<numbers> starts;
    sec::round_callbacks callbacks;
    callbacks.collect_gradients = [&] { calls += 'g'; };
    callbacks.fine_tune = [&](const sec::round_report& /*round*/) {
      calls += 'f';
      starts.push_back(net.read(ex, "w"));
      net.model.at("w").values = net.own("w", tensor({8, 7, 6, 5}, {1, 4}));
    };
    callbacks.evaluate = [&](const sec::round_report& round) {
      calls += 'e';
      return numbers{0.5, 0.9, std::nan("")}[round.step - 1];
    };
    sec::run_result result =
        sec::run_rounds(ex, pruning, net.model, callbacks, sec::round_options{true, keep_all});
    CHECK(calls == "gfegfegfe");
    CHECK(starts == std::vector<numbers>{{0, 2, 3, 4}, {0, 2, 3, 0}, {0, 2, 0, 0}});
    CHECK(result.best == 1U);
    CHECK(result.rounds.at(0).state.has_value() == keep_all);
    CHECK(result.rounds.at(2).state.has_value() == keep_all);
    sec::round_state& best = result.rounds.at(1).state.value();
    best.tensors.restore(ex, net.model);
    CHECK(net.read(ex, "w") == numbers{0, 7, 6, 0});
    CHECK(mask_text(ex, best.pruner, "w") == "0110");
  }
}

TEST_CASE("pruned weights stay 0 under QAT in either order, and converting changes nothing") {
  using enum sec::layer_kind;
  for (const bool prune_first : {true, false}) {
    executor ex;
    network net;
    net.add("w", {0.1, -3, 2, 0.2, 5, 0.3, -0.4, 7}, {2, 4, 1, 1},
            layer_of(transposed_convolution));
    const sec::any_tensor w = net.model.at("w").values;
    const sec::any_tensor out = net.own("out", tensor(numbers(8, 1), {2, 4, 1, 1}));
    sec::rule both = rule_of(sec::sparsity{0.5});
    both.quantize = sec::quantization{sec::int_grid{4, false}};
    sec::pruner pruning(ex, net.model, recipe_of(both));
    if (!prune_first) {
      pruning.forward(ex, "w", w, out);
    }
    pruning.tighten(ex, net.model);
    const auto packed = pruning.convert(ex, net.model);
    CHECK(pruning.weight_qat(ex, "w").has_params() == !prune_first);
    CHECK(packed.at("w").params().scales().size() == 4);
    pruning.evaluate(ex, "w", w, out);
    const numbers evaluated = net.read(ex, "out");
    sec::dequantize(ex, packed.at("w"), out.view(ex.space()));
    CHECK(net.read(ex, "out") == evaluated);

    pruning.forward(ex, "w", w, out);
    const numbers trained = net.read(ex, "out");
    net.write(ex, "out", numbers(8, 1));
    pruning.backward(ex, "w", w, out, out);
    CHECK(net.read(ex, "out") == numbers{0, 1, 1, 0, 1, 0, 0, 1});
    for (const int pruned : {0, 3, 5, 6}) {
      CHECK(same_bits({evaluated[pruned], trained[pruned]}, {0, 0}));
    }
    CHECK(std::abs(trained[7] - 7) < 1e-5);
    auto& state = pruning.weight_qat(ex, "w");
    pruning.set_rewind_point(ex, net.model);
    pruning.set_observing(false);
    pruning.rewind(ex, net.model);
    CHECK((&state == &pruning.weight_qat(ex, "w") && !state.is_observing()));
    CHECK_ERROR("no quantization of activations", pruning.activation_qat(ex, "w"));
  }
}

}  // namespace
}  // namespace test
