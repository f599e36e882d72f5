#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include <secateur/model/tune/least_loss.hpp>
#include <secateur/model/tune/permutation.hpp>
#include <secateur/secateur.hpp>

#include "support/errors.hpp"
#include "support/tensor.hpp"

namespace test {
namespace {

using option_table = std::vector<std::vector<sec::layer_option>>;

double least_by_trying(const option_table& layers, std::size_t first, std::int64_t budget) {
  if (budget < 0 || first == layers.size()) {
    return budget < 0 ? HUGE_VAL : 0;
  }
  double least = HUGE_VAL;
  for (const sec::layer_option& one : layers[first]) {
    least = std::min(least, one.loss + least_by_trying(layers, first + 1, budget - one.cost));
  }
  return least;
}

TEST_CASE("least_loss finds what trying every choice does") {
  for (int i = 0; i < 400; ++i) {
    CAPTURE(i);
    random source(19000 + i);
    option_table layers(source.between(0, 6));
    const std::int64_t most = source.pick({5, 1000, 1000000000});
    const double scale = source.pick({1e-9, 1.0, 1e9});
    for (auto& options : layers) {
      options.resize(source.between(1, 4));
      for (sec::layer_option& one : options) {
        one = {source.between(0, most),
               scale * (i % 2 == 0 ? source.normal() : static_cast<double>(source.between(0, 3)))};
      }
    }
    const std::int64_t budget = source.between(0, most * std::ssize(layers));
    const double least = least_by_trying(layers, 0, budget);
    if (least == HUGE_VAL) {
      CHECK_ERROR("the cheapest options cost", sec::least_loss(layers, budget));
      continue;
    }
    const sec::option_choice chosen = sec::least_loss(layers, budget);
    sec::layer_option sum;
    for (std::size_t t = 0; t < layers.size(); ++t) {
      sum.cost += layers[t].at(chosen.options.at(t)).cost;
      sum.loss += layers[t].at(chosen.options.at(t)).loss;
    }
    CHECK((chosen.is_least && sum.cost == chosen.cost && sum.loss == chosen.loss));
    CHECK(sum.cost <= budget);
    CHECK(std::abs(sum.loss - least) <= 1e-12 * scale);
  }
  CHECK_ERROR("layer 0 has no option", sec::least_loss(option_table(1), 1));
  CHECK_ERROR("cannot have cost 1", sec::least_loss(option_table(1, {{1, NAN}}), 1));
}

TEST_CASE("least_loss stays within the budget, and says so, when near ties are too many") {
  random source(19500);
  option_table layers(18);
  for (auto& options : layers) {
    const std::int64_t cost = source.between(1 << 29, 1 << 30);
    options = {{cost, 0}, {0, static_cast<double>(cost)}};
  }
  const std::int64_t budget = std::int64_t{7} << 30;
  const sec::option_choice chosen = sec::least_loss(layers, budget);
  CHECK(!chosen.is_least);
  CHECK(chosen.cost <= budget);
}

TEST_CASE("the best matching is that of trying every one") {
  for (int i = 0; i < 100; ++i) {
    random source(19600 + i);
    const auto size = static_cast<std::size_t>(source.between(1, 6));
    std::vector<double> gains(size * size);
    std::generate(gains.begin(), gains.end(),
                  [&] { return source.between(0, i % 2 == 0 ? 3 : 99); });
    const auto sum_of = [&](const std::vector<std::size_t>& rows) {
      double sum = 0;
      for (std::size_t column = 0; column < size; ++column) {
        sum += gains[rows[column] * size + column];
      }
      return sum;
    };
    std::vector<std::size_t> rows(size);
    std::iota(rows.begin(), rows.end(), 0);
    double most = 0;
    do {
      most = std::max(most, sum_of(rows));
    } while (std::next_permutation(rows.begin(), rows.end()));
    const auto found = sec::detail::best_matching(gains, size);
    CHECK(std::is_permutation(found.begin(), found.end(), rows.begin()));
    CHECK(sum_of(found) == most);
  }
}

/// The share of the magnitudes of [outer, channels, inner] that N:M keeps under an order.
double kept_under(const std::vector<double>& values, const std::vector<std::int64_t>& order,
                  std::size_t inner, std::size_t n, std::size_t m) {
  double kept = 0;
  double all = 0;
  for (std::size_t row = 0; row < values.size() / order.size(); ++row) {
    for (std::size_t first = 0; first < order.size(); first += m) {
      std::vector<double> group;
      for (std::size_t c = first; c < std::min(first + m, order.size()); ++c) {
        group.push_back(
            std::abs(values[(row / inner * order.size() + order[c]) * inner + row % inner]));
      }
      std::sort(group.begin(), group.end(), std::greater{});
      all = std::accumulate(group.begin(), group.end(), all);
      group.resize(std::min(n, group.size()));
      kept = std::accumulate(group.begin(), group.end(), kept);
    }
  }
  return kept / all;
}

TEST_CASE("a permutation keeps what it says, never less than before, whatever the threads") {
  sec::cpu one{{.threads = 1}};
  sec::cpu many{{.threads = 3}};
  for (int i = 0; i < 12; ++i) {
    CAPTURE(i);
    random source(19800 + i);
    const extents shape{source.between(1, 7), i == 0 ? 530 : source.between(1, 40),
                        source.between(1, 3)};
    const int m = i == 0 ? 4 : source.pick({2, 4, 8});
    const sec::n_of_m pattern{i == 0 ? 2 : source.between(0, m), m};
    const tensor scores(draw(source, distribution::gaussian, shape, sec::dtype::float32), shape,
                        any_dtype(source), any_arrangement(source), source);
    const sec::channel_order found = sec::permutation_for(one, scores.view(), pattern, {4});
    std::vector<std::int64_t> same(shape[1]);
    std::iota(same.begin(), same.end(), 0);
    REQUIRE(std::is_permutation(same.begin(), same.end(), found.order.begin(), found.order.end()));
    const auto kept = [&](const auto& order) {
      return doctest::Approx(kept_under(scores.values(), order, shape[2], pattern.n(), m));
    };
    CHECK(found.kept_before == kept(same));
    CHECK(found.kept_after == kept(found.order));
    CHECK(found.kept_after >= found.kept_before);
    CHECK(sec::permutation_for(many, scores.view(), pattern, {4}).order == found.order);
  }
  CHECK_ERROR("index 1 is", sec::permutation_for(one, tensor({1, NAN}, {1, 2}).view(), {1, 2}));
}

TEST_CASE("the search finds an order that loses nothing, where one is hidden") {
  sec::cpu ex{{.threads = 1}};
  random source(19900);
  constexpr std::int64_t channels = 32;
  std::vector<std::int64_t> hidden(channels);
  for (std::int64_t c = 0; c < channels; ++c) {
    hidden[c] = c;
    std::swap(hidden[c], hidden[source.between(0, c)]);
  }
  std::vector<double> values(128 * channels);
  for (std::int64_t first = 0; first < std::ssize(values); first += 4) {
    const std::int64_t a = source.between(0, 3);
    for (const std::int64_t place : {a, (a + source.between(1, 3)) % 4}) {
      values[first / channels * channels + hidden[first % channels + place]] = 1;
    }
  }
  const auto found = sec::permutation_for(ex, tensor(values, {128, channels}).view(), {2, 4});
  CHECK(found.kept_before < 0.85);
  CHECK(found.kept_after == 1);
}

}  // namespace
}  // namespace test
