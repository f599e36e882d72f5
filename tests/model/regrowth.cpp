#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include <secateur/io/checkpoint.hpp>

#include "model/network.hpp"
#include "model/on_ranks.hpp"
#include "support/files.hpp"

namespace test {
namespace {

sec::recipe regrowing(const std::string& budget, const std::string& how) {
  return sec::io::parse_recipe(R"({"rules": [{)" + budget + R"(, "regrow": {)" + how + "}}]}");
}

/// Small whole numbers, so that there are ties and sums are exact.
numbers whole_numbers(random& source, std::int64_t count) {
  numbers values(count);
  std::generate(values.begin(), values.end(),
                [&] { return static_cast<double>(source.between(-20, 20)); });
  return values;
}

/// One weight, with a gradient and a momentum.
struct growing : network {
  explicit growing(const extents& shape, std::uint64_t seed = 0,
                   sec::dtype type = sec::dtype::float32)
      : size(product(shape)) {
    random source(seed);
    const auto make = [&] {
      return tensor(whole_numbers(source, size), shape, type, any_arrangement(source), source);
    };
    using enum sec::layer_kind;
    sec::model_tensor& made =
        add("w", make(), layer_of(shape.size() > 2 ? stacked_linear : linear));
    made.gradient = own("gradient", make());
    made.state.emplace("momentum", own("momentum", make()));
  }

  /// What an optimizer step leaves, with nothing masked.
  void train(executor& ex, std::uint64_t seed) {
    random source(seed);
    for (const char* const name : {"w", "gradient", "momentum"}) {
      write(ex, name, whole_numbers(source, size));
    }
  }

  std::int64_t size;
};

/// RigL by sorting, with the lower index first among equals. Each run of `span` elements ends with
/// the count that it had.
flags rigl_oracle(const flags& before, const numbers& weights, const numbers& gradient,
                  double share, std::size_t span) {
  std::vector<std::size_t> kept;
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (before[i]) {
      kept.push_back(i);
    }
  }
  std::sort(kept.begin(), kept.end(), [&](auto a, auto b) {
    return std::pair(std::abs(weights[a]), a) < std::pair(std::abs(weights[b]), b);
  });
  kept.resize(static_cast<std::size_t>(std::nearbyint(share * static_cast<double>(kept.size()))));
  flags after = before;
  for (const std::size_t i : kept) {
    after[i] = false;
  }
  for (std::size_t first = 0; first < before.size(); first += span) {
    std::vector<std::size_t> open;
    std::size_t missing = 0;
    for (std::size_t i = first; i < first + span; ++i) {
      if (!after[i]) {
        open.push_back(i);
        missing += before[i] ? 1 : 0;
      }
    }
    const auto score = [&](auto i) {
      return std::pair(std::max(std::abs(gradient[i]), before[i] ? 0.5 : 0), i);
    };
    std::sort(open.begin(), open.end(), [&](auto a, auto b) { return score(a) < score(b); });
    for (std::size_t i = open.size() - missing; i < open.size(); ++i) {
      after[open[i]] = true;
    }
  }
  return after;
}

TEST_CASE("RigL drops the smallest weights and regrows by gradient, within the budget's form") {
  struct form {
    const char* budget;
    extents shape;
    std::size_t span;
  };
  const form forms[] = {{R"("sparsity": 0.7)", {9, 23}, 207},
                        {R"("global": 0.5)", {3, 4, 9}, 108},
                        {R"("sparsity": 0.6)", {3, 5, 9}, 45},
                        {R"("per_row": 0.75)", {7, 20}, 20},
                        {R"("pattern": "2:4")", {5, 16}, 4}};
  executor ex;
  std::uint64_t seed = 17000;
  for (const form& one : forms) {
    CAPTURE(one.budget);
    random source(++seed);
    growing net(one.shape, seed, any_dtype(source));
    sec::pruner pruning(ex, net.model,
                        regrowing(one.budget, R"("every": 2, "end": 8, "share": 0.6)"));
    const std::int64_t pruned = pruning.step(ex, net.model).value().pruned;
    const auto* const address = pruning.mask_of(ex, "w").view().data();
    for (int step = 2; step <= 10; ++step) {
      CAPTURE(step);
      net.train(ex, 100 * seed + step);
      const flags before = flags_of(pruning.mask_of(ex, "w"));
      numbers weights = net.read(ex, "w");
      numbers momentum = net.read(ex, "momentum");
      const bool is_due = step % 2 == 0 && step < 8;
      const double share = is_due ? 0.3 * (1 + std::cos(std::numbers::pi * step / 8)) : 0;
      const flags after = rigl_oracle(before, weights, net.read(ex, "gradient"), share, one.span);
      CHECK(pruning.is_change_due() == is_due);
      CHECK(pruning.needs_gradients() == is_due);
      if (step == 4) {
        CHECK(pruning.keep_gradients(ex, net.model));
        pruning.apply_to_gradients(ex, net.model);
        CHECK(pruning.keep_gradients(ex, net.model));
      }

      const auto report = pruning.step(ex, net.model);
      std::int64_t regrown = 0;
      for (std::size_t i = 0; i < before.size(); ++i) {
        regrown += after[i] && !before[i] ? 1 : 0;
        weights[i] = before[i] && after[i] ? weights[i] : 0;
        momentum[i] = before[i] && after[i] ? momentum[i] : 0;
      }
      CHECK((flags_of(pruning.mask_of(ex, "w")) == after));
      CHECK(net.read(ex, "w") == weights);
      CHECK(net.read(ex, "momentum") == momentum);
      REQUIRE(report.has_value() == is_due);
      CHECK((!report || (report->regrown == regrown && report->pruned == pruned)));
    }
    CHECK(pruning.mask_of(ex, "w").view().data() == address);
  }
}

TEST_CASE("SET regrows evenly at a constant count, by its seed and with no gradient") {
  executor ex;
  const auto run = [&](int seed) {
    growing net({4, 16});
    net.model.at("w").gradient.reset();
    sec::pruner pruning(
        ex, net.model,
        regrowing(R"("sparsity": 0.75, "seed": )" + std::to_string(seed),
                  R"("by": "set", "every": 1, "end": 999, "share": 1, "decays": false)"));
    std::vector<int> times(64);
    for (int step = 0; step < 200; ++step) {
      pruning.step(ex, net.model);
      const flags kept = flags_of(pruning.mask_of(ex, "w"));
      REQUIRE(std::count(kept.begin(), kept.end(), true) == 16);
      std::transform(times.begin(), times.end(), kept.begin(), times.begin(), std::plus<int>{});
    }
    return times;
  };
  const std::vector<int> times = run(1);
  CHECK(*std::min_element(times.begin(), times.end()) > 25);  // 50, with a deviation of 6
  CHECK(*std::max_element(times.begin(), times.end()) < 75);
  CHECK(run(1) == times);
  CHECK(run(2) != times);
}

TEST_CASE("regrowth refuses gradients that tell nothing, and then changes nothing") {
  executor ex;
  growing net({2, 4, 4});
  const sec::recipe given = regrowing(R"("sparsity": 0.5)", R"("every": 2, "end": 99)");
  sec::pruner pruning(ex, net.model, given);
  pruning.step(ex, net.model);
  const std::string before = mask_text(ex, pruning, "w");
  CHECK(!pruning.keep_gradients(ex, net.model));
  CHECK_ERROR("\"w\" is to regrow at step 2, but no pruned", pruning.step(ex, net.model));
  net.write(ex, "gradient", numbers(32, NAN));
  CHECK_ERROR("\"w\"", pruning.step(ex, net.model));
  CHECK_ERROR("\"w\"", pruning.keep_gradients(ex, net.model));
  CHECK(pruning.steps() == 1);
  CHECK(mask_text(ex, pruning, "w") == before);

  // The second expert saw no token.
  numbers gradient(32);
  for (std::size_t i = 0; i < 16; ++i) {
    gradient[i] = before[i] == '0' ? 1 : 0;
  }
  net.write(ex, "gradient", gradient);
  net.write(ex, "w",
            numbers{1, 1, 1, 1, 1, 1, 1, 1, 9, 9, 9, 9, 9, 9, 9, 9, 1, 1, 1, 1, 1, 1, 1, 1});
  CHECK(pruning.step(ex, net.model).value().regrown > 0);
  CHECK(mask_text(ex, pruning, "w").substr(16) == before.substr(16));

  sec::pruner foreign(ex, net.model, regrowing(R"("pattern": "1:4")", R"("every": 2, "end": 99)"));
  foreign.set_mask(ex, "w", pruning.mask_of(ex, "w"));
  foreign.skip_to(1);
  net.train(ex, 1);
  CHECK_ERROR("cannot regrow at a constant count", foreign.step(ex, net.model));

  const auto plan = [&](const char* budget, const char* how) {
    return sec::plan_for(net.model, regrowing(budget, how));
  };
  CHECK_ERROR("would never regrow", plan(R"("sparsity": 0.5)", R"("end": 100)"));
  CHECK_ERROR("\"end\" is missing", plan(R"("sparsity": 0.5)", ""));
  CHECK_ERROR("every >= 1", plan(R"("sparsity": 0.5)", R"("end": 9, "every": 0)"));
  CHECK_ERROR("single elements", plan(R"("sparsity": 0.5, "by": "l1")", R"("end": 999)"));
  CHECK_ERROR("keeps a statistic", plan(R"("sparsity": 0.5, "by": "taylor")", R"("end": 999)"));
}

TEST_CASE("backward leaves the gradient whole for the step that regrows by it") {
  executor ex;
  growing net({2, 4});
  sec::pruner pruning(ex, net.model,
                      regrowing(R"("sparsity": 0.5, "quantize": {})", R"("every": 3, "end": 99)"));
  const sec::model_tensor& own = net.model.at("w");
  for (const int zeros : {4, 0}) {
    pruning.step(ex, net.model);
    net.write(ex, "gradient", numbers(8, 1));
    net.write(ex, "w", numbers(8, 0));
    pruning.backward(ex, "w", own.values, own.gradient.value(), own.gradient.value());
    const numbers passed = net.read(ex, "gradient");
    CHECK(std::count(passed.begin(), passed.end(), 0) == zeros);
  }
}

TEST_CASE("regrowth resumes bit for bit, also between keeping the gradients and the step") {
  executor ex;
  for (const std::string by : {"rigl", "set"}) {
    const folder here;
    growing net({6, 11});
    sec::pruner pruning(
        ex, net.model,
        regrowing(R"("sparsity": 0.8)", R"("every": 2, "end": 9, "by": ")" + by + '"'));
    for (int step = 1; step < 8; ++step) {
      net.train(ex, step);
      pruning.keep_gradients(ex, net.model);
      pruning.apply_to_gradients(ex, net.model);
      sec::io::save_checkpoint(ex, net.model, pruning, here / "run");
      growing fresh({6, 11}, 1);
      sec::pruner resumed = sec::io::checkpoint(here / "run").resume(ex, fresh.model);
      pruning.step(ex, net.model);
      resumed.step(ex, fresh.model);
      CHECK(mask_text(ex, resumed, "w") == mask_text(ex, pruning, "w"));
      CHECK(same_bits(fresh.read(ex, "momentum"), net.read(ex, "momentum")));
    }
  }
}

TEST_CASE("shards, and replicas with different gradients, regrow as one process does") {
  for (int i = 0; i < 6; ++i) {
    on_ranks(3, [i](const sec::communicator& ranks) {
      CAPTURE(i);
      executor ex;
      const sec::recipe given = regrowing(
          R"("by": "random", "sparsity": 0.7)",
          std::string(R"("every": 2, "end": 9, "by": )") + (i < 3 ? R"("rigl")" : R"("set")"));
      growing all({7, 9});
      growing copy({7, 9});
      sec::model part = copy.model;
      const int axis = i % 3 - 1;
      if (axis >= 0) {
        const std::int64_t ends[] = {0, 3, 3, all.model.at("w").values.extent(axis)};
        const auto cut = [&](sec::any_tensor& view) {
          extents shape{7, 9};
          shape[axis] = ends[ranks.rank() + 1] - ends[ranks.rank()];
          view = sec::any_tensor(view.location(),
                                 view.writable_data() + 4 * ends[ranks.rank()] * view.stride(axis),
                                 view.type(), shape, view.strides());
        };
        sec::model_tensor& own = part.at("w");
        own.shard = sec::shard{axis, ends[ranks.rank()], ends[3]};
        cut(own.values);
        cut(own.gradient.value());
        cut(own.state.at("momentum"));
      }
      sec::pruner alone(ex, all.model, given);
      sec::pruner shared(ex, part, given, sec::distribution{ranks});
      for (int step = 1; step < 7; ++step) {
        all.train(ex, step);
        copy.train(ex, step);
        if (axis < 0) {
          numbers own = copy.read(ex, "gradient");
          for (std::size_t k = 0; k < own.size(); ++k) {
            own[k] += (ranks.rank() - 1) * static_cast<double>(k);
          }
          copy.write(ex, "gradient", own);
        }
        if (i == 0 && step == 2) {
          CHECK_ERROR("those of the ranks differ", shared.step(ex, part));
        }
        if (axis < 0 || step == 4) {
          shared.keep_gradients(ex, part);
          shared.apply_to_gradients(ex, part);
        }
        const sec::round_report none;
        CHECK(shared.step(ex, part).value_or(none).regrown ==
              alone.step(ex, all.model).value_or(none).regrown);
        if (auto whole = shared.gathered(ex)) {
          CHECK(mask_text(ex, *whole, "w") == mask_text(ex, alone, "w"));
        }
      }
    });
  }
}

}  // namespace
}  // namespace test
