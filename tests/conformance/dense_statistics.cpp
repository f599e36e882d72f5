// Contiguous tensors that are wide enough for the CPU's kernels to take several tiles at once.

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include <secateur/secateur.hpp>

#include "conformance/oracle.hpp"
#include "conformance/solver.hpp"

namespace test {
namespace {

struct dense_case {
  extents shape;
  unit_choice unit;
};

/// Columns in several groups of lines, short and long runs with tails, more than 64 runs on a line,
/// a last run that is short, and lines that are not evenly spaced.
const dense_case dense_cases[] = {
    {{11, 2131}, {.axis = 1}},       {{9, 250, 9}, {.axis = 1}},
    {{3, 4200}, {.axis = 0}},        {{5, 3, 147}, {.axis = 1}},
    {{2, 8330}, {.block = {1, 64}}}, {{7, 333}, {.block = {4, 100}}},
    {{3, 2100}, {.block = {1, 32}}}, {{4, 11, 70}, {.block = {3, 9, 4}}}};

TEST_CASE("wide sums have the bits of a plain loop in the fixed order") {
  for (int i = 0; i < 72; ++i) {
    CAPTURE(i);
    random source(21000 + i);
    const auto& [shape, unit] = dense_cases[i % 8];
    const auto type = static_cast<sec::dtype>(i / 8 % 3);
    const method by = i < 24 ? method::l1 : i < 48 ? method::l2 : method::taylor;
    const auto any = [&, &shape = shape] {
      return tensor(draw(source, distribution::wide_range, shape, type), shape, type);
    };
    const layer one{any(), any(), unit, any_flags(source, product(shape))};

    // A run of 64 or more has 64 lanes and a tree. A shorter one has a lane for each column.
    const std::int64_t run =
        unit.axis < 0 ? unit.block.back() : product({shape.begin() + unit.axis + 1, shape.end()});
    const unit_map units(shape, unit);
    std::vector<std::vector<double>> lanes(units.count(), std::vector<double>(64));
    const std::vector<double> w = one.weight.values();
    const std::vector<double> g = one.gradient.values();
    for (std::int64_t e = 0; e < std::ssize(w); ++e) {
      const volatile double change = by == method::taylor ? w[e] * g[e] : w[e];
      const volatile double term = by == method::l1 ? std::abs(change) : change * change;
      lanes[units.unit_of[e]][(unit.axis < 0 ? e % shape.back() : e) % run % 64] += term;
    }
    std::vector<double> expected;
    for (std::vector<double>& s : lanes) {
      for (std::size_t lane = 8; run >= 64 && lane < 64; ++lane) {
        s[lane % 8] += s[lane];
      }
      const double sum = run < 64
                             ? std::accumulate(s.begin(), s.end(), 0.0)
                             : ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
      expected.push_back(by == method::l2 ? std::sqrt(sum) : sum);
    }

    const problem masked{by, {one}, sec::sparsity{0.6}, true};
    const std::vector<flags> first = solve(executors()[0].ex, masked);
    CHECK(fault_in(masked, first) == "");
    for (auto& [name, ex] : executors()) {
      INFO(name);
      // A GPU has an order of its own.
      CHECK((!std::is_same_v<space, sec::host> || same_bits(read_scores(ex, by, one), expected)));
      CHECK(solve(ex, masked) == first);
    }
  }
}

TEST_CASE("wide ranges hold on one side of zero, through a mask, and past a lone infinity") {
  for (int i = 0; i < 72; ++i) {
    CAPTURE(i);
    random source(22000 + i);
    const auto& [shape, unit] = dense_cases[i % 8];
    const auto type = static_cast<sec::dtype>(i / 8 % 3);
    std::vector<double> values = draw(source, any_distribution(source), shape, type);
    const double side = source.pick({-1, 0, 1});
    for (double& value : values) {
      value = side == 0 ? value : std::copysign(value, side);
    }
    if (i >= 48) {
      values[source.between(0, std::ssize(values) - 1)] =
          source.pick<double>({HUGE_VAL, -HUGE_VAL, NAN, -NAN});
    }
    const tensor input(values, shape, type);
    values = input.values();
    const bool has_mask = i >= 24 && source.chance(0.7);
    const flags kept = has_mask ? any_flags(source, input.size()) : flags(values.size(), true);
    guarded_mask bits(shape, kept);

    const unit_map units(shape, unit);
    std::vector<sec::value_range> expected(units.count());
    std::int64_t non_finite = 0;
    for (std::size_t e = 0; e < values.size(); ++e) {
      const auto value = static_cast<float>(values[e]);
      sec::value_range& range = expected[units.unit_of[e]];
      if (kept[e] && std::isfinite(value)) {
        range = {std::min(range.low, value), std::max(range.high, value)};
      }
      non_finite += kept[e] && !std::isfinite(value) ? 1 : 0;
    }
    for (auto& [name, ex] : executors()) {
      INFO(name);
      sec::observer watcher{ex, sec::min_max{}, sec::int_grid{}, to_unit(unit), shape};
      if (has_mask) {
        watcher.update(ex, sec::masked{input.view(), bits.view()});
      } else {
        watcher.update(ex, input.view());
      }
      const auto seen = on_host(watcher);
      std::vector<sec::value_range> found(expected.size());
      for (std::int64_t u = 0; u < units.count(); ++u) {
        found[u] = seen.range(host_executor(), u);
      }
      CHECK((found == expected));
      CHECK(watcher.non_finite(ex) == non_finite);
    }
  }
}

}  // namespace
}  // namespace test
