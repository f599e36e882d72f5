#include <doctest/doctest.h>

#include <cmath>

#include <secateur/secateur.hpp>

#include "conformance/oracle.hpp"
#include "conformance/solver.hpp"
#include "support/errors.hpp"

namespace test {
namespace {

std::vector<double> sums_of(const sec::taylor_accumulator<space>& held) {
  const sec::taylor_accumulator<> accumulator = on_host(held);
  std::vector<double> sums(accumulator.sums().size());
  for (std::int64_t i = 0; i < std::ssize(sums); ++i) {
    sums[i] = accumulator.sums()[i];
  }
  return sums;
}

TEST_CASE("an accumulator sums batches as float64 does, and merges and prunes by them") {
  for (int i = 0; i < 40; ++i) {
    CAPTURE(i);
    random source(500 + i);
    const extents shape{source.between(1, 40), source.between(1, 70), source.between(1, 4)};
    const auto unit =
        source.pick<unit_choice>({{}, {.axis = 0}, {.axis = 1}, {.block = {2, 3, 1}}});
    const method by = source.pick({method::taylor, method::taylor_of_sum});
    const auto form =
        by == method::taylor ? sec::taylor_form::sum_of_squares : sec::taylor_form::square_of_sum;
    const auto gaussian = [&] {
      const sec::dtype type = any_dtype(source);
      return tensor(draw(source, distribution::gaussian, shape, type), shape, type,
                    any_arrangement(source), source);
    };
    std::vector<layer> batches;
    std::vector<reference_score> expected(unit_map(shape, unit).count());
    for (int batch = 0; batch < 4; ++batch) {
      const auto scores =
          reference_scores(by, batches.emplace_back(layer{gaussian(), gaussian(), unit}));
      for (std::size_t u = 0; u < scores.size(); ++u) {
        expected[u].value += scores[u].value;
        expected[u].tolerance += scores[u].tolerance + 1e-6 * scores[u].value;
      }
    }

    std::vector<double> first;
    for (named_executor& named : executors()) {
      INFO(named.name);
      executor& ex = named.ex;
      sec::taylor_accumulator total{ex, shape, to_unit(unit), form};
      sec::taylor_accumulator part = total;
      for (int batch = 0; batch < 4; ++batch) {
        (batch < 2 ? total : part)
            .update(ex, batches[batch].weight.view(), batches[batch].gradient.view());
      }
      total.merge(ex, part);
      CHECK(total.batches() == 4);
      const std::vector<double> sums = sums_of(total);
      first = first.empty() ? sums : first;
      REQUIRE(same_bits(sums, first));
      CHECK(std::equal(
          sums.begin(), sums.end(), expected.begin(),
          [](double sum, reference_score e) { return std::abs(sum - e.value) <= e.tolerance; }));

      const unit_map units(shape, unit);
      std::vector<double> spread;
      spread.reserve(units.unit_of.size());
      for (const std::int64_t u : units.unit_of) {
        spread.push_back(sums[u]);
      }
      const tensor as_given(spread, shape, sec::dtype::float64);
      const sec::mask bits = sec::allocate(ex, sec::taylor_fo{total}, sec::sparsity{0.4});
      CHECK(fault_in({method::given, {{as_given, as_given, unit}}, sec::sparsity{0.4}},
                     {flags_of(bits)}) == "");
    }
  }
}

TEST_CASE("a batch with a NaN leaves the accumulator as it was") {
  executor ex;
  const tensor weight({1, 2, 3, 4}, {2, 2});
  const tensor bad({1, 1, 1, std::nan("")}, {2, 2});
  for (const unit_choice& unit : {unit_choice{}, unit_choice{.axis = 0}}) {
    sec::taylor_accumulator accumulator{ex, {2, 2}, to_unit(unit)};
    accumulator.update(ex, weight.view(), weight.view());
    const std::vector<double> before = sums_of(accumulator);
    CHECK_ERROR(unit.axis < 0 ? "index 3" : "index 1",
                (accumulator.update(ex, weight.view(), bad.view()), ex.wait()));
    CHECK(sums_of(accumulator) == before);
    // A GPU reports the fault later, when the call has been counted.
    CHECK(accumulator.batches() == (std::is_same_v<space, sec::host> ? 1 : 2));
  }
}

TEST_CASE("an accumulator refuses what does not fit it") {
  executor ex;
  const tensor weight({1, 2, 3, 4}, {2, 2});
  const tensor flat({1, 2, 3, 4}, {4});
  sec::taylor_accumulator accumulator{ex, {2, 2}, sec::channels{0}};
  CHECK_ERROR("has seen no batch", sec::taylor_fo{accumulator});
  CHECK_ERROR("[2, 2] but the weight has shape [4]",
              accumulator.update(ex, flat.view(), flat.view()));
  CHECK_ERROR("gradient", accumulator.update(ex, weight.view(), flat.view()));
  CHECK_ERROR("unit has shape [1, 2]", accumulator.merge(ex, {ex, {2, 2}, sec::channels{1}}));
  CHECK_ERROR(
      "square_of_sum",
      accumulator.merge(ex, {ex, {2, 2}, sec::channels{0}, sec::taylor_form::square_of_sum}));
  accumulator.update(ex, weight.view(), weight.view());
  CHECK(sums_of(accumulator) == std::vector<double>{17, 337});
  accumulator.reset(ex);
  CHECK(sums_of(accumulator) == std::vector<double>{0, 0});
  CHECK(accumulator.batches() == 0);
}

template <class T>
std::vector<double> values_in(const sec::tensor_view<const T>& view) {
  return {view.data(), view.data() + view.size()};
}

TEST_CASE("Wanda's sums are those of float64, and its masks those of a stable sort") {
  for (int i = 0; i < 24; ++i) {
    CAPTURE(i);
    random source(900 + i);
    const auto any = [&](distribution kind, const extents& shape) {
      const sec::dtype type = any_dtype(source);
      return tensor(draw(source, kind, shape, type), shape, type, any_arrangement(source), source);
    };
    const std::int64_t features = source.between(1, 90);
    const distribution kind = source.pick({distribution::gaussian, distribution::heavy_ties});
    std::vector<std::pair<tensor, int>> batches;
    std::vector<double> expected(features);
    for (int batch = 0; batch < 3; ++batch) {
      extents shape{source.between(1, 9), source.between(0, 30), source.between(1, 3)};
      const auto axis = static_cast<int>(source.between(0, 2));
      shape[axis] = features;
      const auto values = batches.emplace_back(any(kind, shape), axis - 3 * (i % 2)).first.values();
      const std::int64_t inner = product(extents(shape.begin() + axis + 1, shape.end()));
      for (std::int64_t e = 0; e < std::ssize(values); ++e) {
        expected[e / inner % features] += values[e] * values[e];
      }
    }
    const int input_axis = i % 3 == 0 ? 0 : 1;
    extents shape(2, source.between(1, 20));
    shape[input_axis] = features;
    const tensor weight = any(kind, shape);
    const sec::per_row goal{source.uniform(), 1 - input_axis};

    std::vector<double> first;
    for (named_executor& named : executors()) {
      INFO(named.name);
      executor& ex = named.ex;
      sec::wanda_accumulator total{ex, features};
      sec::wanda_accumulator part = total;
      for (int batch = 0; batch < 3; ++batch) {
        (batch < 2 ? part : total).update(ex, batches[batch].first.view(), batches[batch].second);
      }
      sec::wanda_accumulator resumed{ex, features};
      resumed.restore(ex, part.sums(), part.batches());
      total.merge(ex, resumed);
      CHECK(total.batches() == 3);
      const sec::wanda_accumulator<> seen = on_host(total);
      const std::vector<double> sums = values_in(seen.sums());
      first = first.empty() ? sums : first;
      REQUIRE(same_bits(sums, first));
      CHECK(std::equal(sums.begin(), sums.end(), expected.begin(), [](double sum, double exact) {
        return std::abs(sum - exact) <= 1e-6 * exact;
      }));

      std::vector<double> products = weight.values();
      for (std::int64_t e = 0; e < weight.size(); ++e) {
        const double sum = sums[input_axis == 0 ? e / shape[1] : e % features];
        products[e] = std::abs(products[e]) * static_cast<float>(std::sqrt(sum));
      }
      const bool wide = weight.dtype() == sec::dtype::float64;
      const tensor as_given(products, shape, wide ? sec::dtype::float64 : sec::dtype::float32);
      const sec::mask bits = sec::allocate(ex, sec::wanda{weight.view(), total, input_axis}, goal);
      CHECK(fault_in({method::given, {{as_given, as_given}}, goal}, {flags_of(bits)}) == "");
    }
  }
}

TEST_CASE("finite inputs give Wanda finite norms, so a zero weight still scores 0") {
  executor ex;
  const tensor input({0x1.8p127, 1, 0x1.8p127, 1}, {2, 2});
  const tensor weight({0, 1}, {1, 2});
  sec::wanda_accumulator accumulator{ex, 2};
  accumulator.update(ex, input.view());
  CHECK(sec::scores(ex, sec::wanda{weight.view(), accumulator})[0] == 0);
}

TEST_CASE("Wanda's accumulator refuses what does not fit it, and stays as it was") {
  executor ex;
  const tensor input({3, 0, 1, 4, 2, 0}, {2, 3});
  const tensor negative({1, -2, 1}, {3});
  sec::wanda_accumulator accumulator{ex, 3};
  CHECK_ERROR("has seen no batch", sec::wanda(input.view(), accumulator));
  accumulator.update(ex, input.view());
  for (const double bad : {std::nan(""), -HUGE_VAL}) {
    const tensor broken({1, 1, 1, 1, 1, bad}, {2, 3});
    CHECK_ERROR("index 2", (accumulator.update(ex, broken.view()), ex.wait()));
  }
  CHECK_ERROR("[2, 3] but must have 3 features on axis 0", accumulator.update(ex, input.view(), 0));
  CHECK_ERROR("3 features but the other has 2", accumulator.merge(ex, {ex, 2}));
  CHECK_ERROR("feature 1 cannot be -2", accumulator.restore(ex, negative.view(), 1));
  CHECK_ERROR("has shape [2, 3]", accumulator.restore(ex, input.view(), 1));
  CHECK_ERROR("along its input axis, 0", sec::wanda(input.view(), accumulator, 0));
  CHECK_ERROR("negative extent", sec::wanda_accumulator(ex, -1));
  const sec::wanda_accumulator<> seen = on_host(accumulator);
  CHECK(values_in(seen.norms()) == std::vector<double>{5, 2, 1});
  accumulator.reset(ex);
  const sec::wanda_accumulator<> emptied = on_host(accumulator);
  CHECK(values_in(emptied.sums()) == std::vector<double>{0, 0, 0});
}

}  // namespace
}  // namespace test
