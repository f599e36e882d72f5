#include <doctest/doctest.h>

#include <cmath>
#include <limits>

#include "conformance/hot_paths.hpp"
#include "conformance/random_layers.hpp"

namespace test {
namespace {

void check_scores(random& source, method by, const layer& one) {
  INFO("method ", static_cast<int>(by), ", shape ", to_string(one.weight.view().shape()));
  const std::vector<double> first = read_scores(executors()[0].ex, by, one);
  const std::vector<reference_score> expected = reference_scores(by, one);
  REQUIRE(first.size() == expected.size());
  for (std::size_t u = 0; u < first.size(); ++u) {
    if (first[u] != expected[u].value) {
      REQUIRE(std::abs(first[u] - expected[u].value) <= expected[u].tolerance);
    }
  }
  const auto rearranged = [&](const tensor& old) {
    return tensor(old.values(), old.shape(), old.dtype(), any_arrangement(source), source);
  };
  const layer other{rearranged(one.weight), rearranged(one.gradient), one.unit};
  for (named_executor& named : executors()) {
    INFO(named.name);
    REQUIRE(same_bits(read_scores(named.ex, by, other), first));
  }
}

TEST_CASE(
    "scores are within tolerance of float64, and the same bits on every executor and layout") {
  for (int i = 0; i < 300; ++i) {
    CAPTURE(i);
    random source(10000 + i);
    const auto by = static_cast<method>(i % 9);
    check_scores(source, by,
                 any_layer(source, by, source.pick<std::int64_t>({100, 5000, 40000}),
                           any_dtype(source), false));
  }
}

TEST_CASE("dense channels sum to the bits of strided ones, through a mask too") {
  const method methods[] = {method::l1, method::l2, method::taylor, method::taylor_of_sum,
                            method::own_summed};
  for (int i = 0; i < 30; ++i) {
    CAPTURE(i);
    random source(19000 + i);
    const must_launch hot({for_dense_dtypes("hot_fold")[i % 3]});
    const extents shape{source.between(2, 5), source.pick({72, 1000, 8200})};
    const layer one =
        dense_layer(source, shape, dense_dtype(i), any_distribution(source), {.axis = 0});
    check_scores(source, methods[i % 5], one);
    check({methods[i % 5], {one}, sec::sparsity{0.5}, true});
  }
}

TEST_CASE("few large units are summed in pieces, in the same order on any threads") {
  const std::pair<extents, unit_choice> cases[] = {{{2, 150001}, {.axis = 0}},
                                                   {{70001, 3}, {.axis = 1}},
                                                   {{1100, 2, 130}, {.axis = 1}},
                                                   {{5, 300, 200}, {.block = {5, 299, 199}}},
                                                   {{3, 500, 140}, {.block = {2, 499, 7}}}};
  random source(11000);
  for (const auto& [shape, unit] : cases) {
    check_scores(source, method::taylor,
                 make_layer(source, shape, unit, sec::dtype::float32, distribution::gaussian));
  }
}

TEST_CASE("FPGM stays accurate on long near-duplicate, tiny and huge filters") {
  random source(12000);
  for (const distribution kind : {distribution::near_duplicates, distribution::denormal,
                                  distribution::wide_range, distribution::gaussian}) {
    check_scores(source, method::fpgm,
                 make_layer(source, {70, 2100}, {.axis = 0}, sec::dtype::float32, kind));
  }
}

TEST_CASE("FPGM stays accurate among clusters that are far apart, over several tiles of filters") {
  random source(20000);
  for (const std::int64_t length : {24, 72, 99}) {
    std::vector<double> values;
    for (std::int64_t i = 0; i < 131 * length; ++i) {
      const bool is_copy = i >= 2 * length && i / length % 5 == 0;
      values.push_back(i < 2 * length
                           ? 1000 * source.normal()
                           : values[i % (2 * length)] + (is_copy ? 0 : 1e-4 * source.normal()));
    }
    const tensor weight(values, {131, length});
    const layer one{weight, weight, {.axis = 0}, any_flags(source, weight.size())};
    check_scores(source, method::fpgm, one);
    check({method::fpgm, {one}, sec::sparsity{0.5}, true});
  }
}

TEST_CASE("no finite float overflows a summed score") {
  constexpr double most = std::numeric_limits<float>::max();
  const tensor huge({most, -most, most, -most, most, most}, {3, 2});
  for (const method by :
       {method::l1, method::l2, method::fpgm, method::taylor, method::taylor_of_sum}) {
    for (const double score : read_scores(executors().back().ex, by, {huge, huge, {.axis = 0}})) {
      CHECK(std::isfinite(score));
      CHECK(score > most);
    }
  }
}

}  // namespace
}  // namespace test
