#include <algorithm>
#include <cmath>
#include <numeric>

#include <secateur/io/recipe_writer.hpp>
#include <secateur/model/tune/outliers.hpp>

#include "model/network.hpp"

namespace test {
namespace {

/// What each tensor loses in one round, of a recipe that has been written and read again.
std::vector<std::int64_t> losses_under(executor& ex, const network& net, const std::string& rule,
                                       const std::string& more = "") {
  const sec::recipe given = sec::io::parse_recipe(R"({"rules": [{)" + rule + "}]" + more + "}");
  sec::pruner pruning(ex, net.model, sec::io::parse_recipe(sec::io::recipe_json(given)));
  while (!pruning.is_finished()) {
    pruning.next_round(ex, net.model);
  }
  std::vector<std::int64_t> counts;
  for (const sec::tensor_plan& one : pruning.plan()) {
    counts.push_back(sec::count_pruned(ex, pruning.mask_of(ex, one.name)));
    if (const auto* const stated = std::get_if<sec::prune_count>(&one.budget)) {
      CHECK(stated->count() == counts.back());
    }
  }
  return counts;
}

/// As the RigL paper's code does it: layers that would be more than dense leave, one by one.
numbers erk_oracle(const std::vector<extents>& shapes, double kept) {
  std::vector<bool> is_dense(shapes.size());
  for (;;) {
    double left = kept;
    double sums = 0;
    numbers result;
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      result.push_back(std::accumulate(shapes[i].begin(), shapes[i].end(), 0.0));
      left -= is_dense[i] ? static_cast<double>(product(shapes[i])) : 0;
      sums += is_dense[i] ? 0 : result[i];
    }
    bool is_settled = true;
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      const auto size = static_cast<double>(product(shapes[i]));
      result[i] = is_dense[i] ? size : result[i] * left / sums;
      if (result[i] > size) {
        is_dense[i] = true;
        is_settled = false;
      }
    }
    if (is_settled) {
      return result;
    }
  }
}

TEST_CASE("ERK gives the paper's densities to within a weight, and the exact total") {
  executor ex;
  for (int i = 0; i < 20; ++i) {
    CAPTURE(i);
    random source(18000 + i);
    network net;
    std::vector<extents> shapes;
    std::int64_t total = 0;
    for (auto t = source.between(1, 6); t > 0; --t) {
      extents shape{source.between(2, 24), source.between(2, 24)};
      shape.resize(source.pick({2, 4}), 3);
      shapes.push_back(!shapes.empty() && source.chance(0.3) ? shapes.back() : shape);
      net.add(std::to_string(t), numbers(product(shapes.back()), 1), shapes.back());
      total += product(shapes.back());
    }
    const std::int64_t percent = source.between(0, 80);
    const auto target =
        std::nearbyint(static_cast<double>(percent) / 100 * static_cast<double>(total));
    const auto counts =
        losses_under(ex, net, R"("shares": "erk", "sparsity": )" + std::to_string(percent) + "e-2",
                     i % 2 == 0 ? "" : R"(, "schedule": {"curve": "agp", "rounds": 3})");
    CHECK(std::accumulate(counts.begin(), counts.end(), 0.0) == target);
    const numbers kept = erk_oracle(shapes, static_cast<double>(total) - target);
    for (std::size_t t = 0; t < shapes.size(); ++t) {
      CHECK(std::abs(static_cast<double>(product(shapes[t]) - counts[t]) - kept[t]) < 1);
    }
  }
}

TEST_CASE("shares keep to limits, rows and experts") {
  executor ex;
  network net;
  net.add("a", numbers(400, 1), {20, 20});
  net.add("b", numbers(400, 1), {4, 100});
  net.add("c", numbers(200, 1), {2, 10, 10}, layer_of(sec::layer_kind::stacked_linear));
  using counts = std::vector<std::int64_t>;
  // The extents add up to 40, 104 and twice 20.
  CHECK(losses_under(ex, net, R"("shares": "erk", "sparsity": 0.632)") == counts{320, 192, 120});
  CHECK(losses_under(ex, net, R"("shares": "erk", "sparsity": 0.632, "max_sparsity": 0.71)") ==
        counts{284, 218, 130});
  // In whole rows, "a" and "c" tie for the last step.
  const counts by_rows = losses_under(ex, net, R"("shares": "erk", "per_row": 0.6)");
  CHECK((by_rows == counts{300, 180, 120} || by_rows == counts{320, 180, 100}));
  CHECK_ERROR("the most possible is 500",
              losses_under(ex, net, R"("shares": "erk", "sparsity": 0.6, "max_sparsity": 0.5)"));
  CHECK_ERROR("go with sparsity or per_row",
              losses_under(ex, net, R"("shares": "erk", "global": 0.6)"));
  CHECK_ERROR("single elements",
              losses_under(ex, net, R"("shares": "erk", "sparsity": 0.6, "by": "l1")"));
  CHECK_ERROR("spread goes with", losses_under(ex, net, R"("sparsity": 0.6, "spread": 0.1)"));

  // Densities of 0.3, 0.5 and 0.4.
  const std::string seen = R"(, "outliers": {"a": 0.01, "b": 0.05, "c": 0.03})";
  const std::string owl = R"("shares": "owl", "spread": 0.1, "sparsity": )";
  CHECK(losses_under(ex, net, owl + "0.6", seen) == counts{280, 200, 120});
  CHECK(losses_under(ex, net, owl + "0.6", R"(, "outliers": {"a": 0, "b": 0, "c": 0})") ==
        counts{240, 240, 120});
  CHECK_ERROR("leave tensor \"a\" no weight", losses_under(ex, net, owl + "0.95", seen));
  CHECK_ERROR("outliers, which lack tensor \"a\"", losses_under(ex, net, owl + "0.6"));
  CHECK_ERROR("which the model lacks",
              losses_under(ex, net, owl + "0.6", R"(, "outliers": {"d": 0})"));
  CHECK_ERROR("not in [0, 1]", losses_under(ex, net, owl + "0.6", R"(, "outliers": {"a": 2})"));
}

TEST_CASE("outliers are Wanda scores above a multiple of their block's mean") {
  executor ex;
  random source(18100);
  network net;
  const std::vector<std::string> names{"layers.1.q", "layers.1.v", "layers.10.q", "last"};
  const numbers input = draw(source, distribution::gaussian, {50}, sec::dtype::float32);
  std::vector<numbers> scores;
  for (const std::string& name : names) {
    const bool is_transposed = name == "last";
    const numbers values = draw(source, distribution::gaussian, {50, 50}, sec::dtype::float32);
    net.add(name, values, {50, 50},
            layer_of(is_transposed ? sec::layer_kind::transposed_linear : sec::layer_kind::linear));
    numbers& own = scores.emplace_back();
    for (std::size_t i = 0; i < values.size(); ++i) {
      own.push_back(std::abs(values[i] * input[is_transposed ? i / 50 : i % 50]));
    }
  }
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::sparsity{0}, "wanda")));
  CHECK_ERROR("has seen no batch", sec::outliers_of(ex, pruning, net.model));
  for (const std::string& name : names) {
    pruning.accumulate_inputs(ex, name, tensor(input, {50}).view());
  }
  const auto share_of = [](const numbers& all, double multiple) {
    const auto size = static_cast<double>(all.size());
    const double bar = multiple * std::accumulate(all.begin(), all.end(), 0.0) / size;
    return static_cast<double>(
               std::count_if(all.begin(), all.end(), [&](double one) { return one > bar; })) /
           size;
  };
  CHECK(sec::outliers_of(ex, pruning, net.model, {3, false}).at(names[0]) ==
        share_of(scores[0], 3));
  scores[0].insert(scores[0].end(), scores[1].begin(), scores[1].end());
  scores[1] = scores[0];
  const auto found = sec::outliers_of(ex, pruning, net.model);
  for (std::size_t t = 0; t < names.size(); ++t) {
    CHECK(found.at(names[t]) == share_of(scores[t], 5));
  }
}

}  // namespace
}  // namespace test
