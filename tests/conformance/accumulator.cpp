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

}  // namespace
}  // namespace test
