#include <doctest/doctest.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "conformance/hot_paths.hpp"
#include "conformance/oracle.hpp"
#include "conformance/solver.hpp"
#include "support/errors.hpp"

namespace test {
namespace {

bool has_units(method by) { return by != method::level && by != method::own; }

unit_choice any_unit(random& source, method by, const extents& shape, bool allow_channels) {
  if (!has_units(by) || shape.empty()) {
    return {};
  }
  if (by == method::fpgm || (allow_channels && source.chance(0.5))) {
    return {.axis = static_cast<int>(source.between(0, std::ssize(shape) - 1))};
  }
  unit_choice unit;
  for (std::size_t axis = source.chance(0.2) ? shape.size() : 0; axis < shape.size(); ++axis) {
    unit.block.push_back(source.pick<std::int64_t>({1, 1, 1, 2, 3, 4, 16, 70, shape[axis] + 1}));
  }
  return unit;
}

layer make_layer(random& source, const extents& shape, const unit_choice& unit, sec::dtype type,
                 distribution kind) {
  const sec::dtype gradient_type = source.chance(0.8) ? type : any_dtype(source);
  const distribution gradient_kind =
      source.pick({distribution::gaussian, distribution::heavy_ties});
  layer made{tensor(draw(source, kind, shape, type), shape, type, any_arrangement(source), source),
             tensor(draw(source, gradient_kind, shape, gradient_type), shape, gradient_type,
                    any_arrangement(source), source),
             unit, any_flags(source, product(shape))};
  // A gradient that is zero wherever the mask keeps anything would be refused.
  const std::vector<double> gradient = made.gradient.values();
  for (std::int64_t i = 0, seen = 0; i < made.gradient.size() && seen < 3; ++i) {
    if ((made.kept[i] || i == 0) && gradient[i] == 0) {
      made.gradient.set(i, 1);
    }
    seen += made.kept[i] ? 1 : 0;
  }
  return made;
}

layer any_layer(random& source, method by, std::int64_t size, sec::dtype type, bool needs_axis) {
  extents shape;
  unit_choice unit;
  do {
    shape = any_extents(source, size);
    unit = any_unit(source, by, shape, !needs_axis);
  } while ((shape.empty() && (needs_axis || by == method::fpgm)) ||
           (by == method::fpgm && shape[unit.axis] > 150));
  return make_layer(source, shape, unit, type, any_distribution(source));
}

method any_method(random& source) {
  return source.chance(0.3) ? method::level : static_cast<method>(source.between(1, 8));
}

double any_share(random& source) {
  return source.chance(0.6) ? source.uniform() : source.pick({0.0, 0.001, 0.5, 0.9, 0.999, 1.0});
}

int any_axis(random& source, const layer& one) {
  const std::int64_t rank = std::ssize(one.weight.shape());
  return static_cast<int>(source.between(-rank, rank - 1));
}

/// Every executor must give the same masks, and the oracle must accept them.
void check(const problem& task) {
  const std::string shape =
      task.layers.empty() ? "" : to_string(task.layers[0].weight.view().shape());
  INFO("method ", static_cast<int>(task.by), ", tighten ", task.tighten, ", shape ", shape);
  const std::vector<flags> first = solve(executors()[0].ex, task);
  REQUIRE(fault_in(task, first) == "");
  for (named_executor& one : executors()) {
    INFO(one.name);
    REQUIRE(solve(one.ex, task) == first);
  }
}

template <class MakeBudget>
void check_random(std::uint64_t seed, int cases, bool needs_axis, const MakeBudget& make_budget) {
  for (int i = 0; i < cases; ++i) {
    CAPTURE(i);
    random source(seed + i);
    method by = any_method(source);
    by = needs_axis && by == method::fpgm ? method::level : by;
    const auto size = source.pick<std::int64_t>({10, 300, 3000, 3000, 20000});
    const layer one = any_layer(source, by, size, any_dtype(source), needs_axis);
    check({by, {one}, make_budget(source, one), source.chance(0.4)});
  }
}

TEST_CASE("sparsity prunes the lowest scores, ties in index order") {
  check_random(1000, 400, false,
               [](random& source, const layer&) { return sec::sparsity{any_share(source)}; });
}

TEST_CASE("prune_count prunes exactly that many") {
  check_random(2000, 100, false, [](random& source, const layer& one) {
    return sec::prune_count{source.between(0, unit_map(one.weight.shape(), one.unit).count())};
  });
}

TEST_CASE("per_row prunes each row alone, on any axis") {
  check_random(3000, 300, true, [](random& source, const layer& one) {
    return sec::per_row{any_share(source), any_axis(source, one)};
  });
}

TEST_CASE("n_of_m keeps N of every M, on any axis") {
  check_random(4000, 400, true, [](random& source, const layer& one) {
    const std::int64_t m =
        source.chance(0.5) ? source.between(1, 64) : source.pick({2, 4, 8, 16, 64});
    const int half = source.pick({2, 2, 4});
    return source.chance(0.4)
               ? sec::n_of_m{half, 2 * half, source.chance(0.5) ? -1 : any_axis(source, one)}
               : sec::n_of_m{source.between(0, m), m, any_axis(source, one)};
  });
}

TEST_CASE("global ranks tensors of mixed shapes, dtypes and units together") {
  for (int i = 0; i < 150; ++i) {
    CAPTURE(i);
    random source(5000 + i);
    problem task{any_method(source), {}, sec::global{any_share(source)}, source.chance(0.4)};
    const sec::dtype usual = any_dtype(source);
    const double odd_share = source.pick({0.0, 0.5});
    for (std::int64_t left = source.between(0, 9); left > 0; --left) {
      task.layers.push_back(any_layer(source, task.by, source.pick<std::int64_t>({5, 200, 4000}),
                                      source.chance(odd_share) ? any_dtype(source) : usual, false));
    }
    check(task);
  }
}

TEST_CASE("large tensors of every distribution take the sampled path") {
  for (int i = 0; i < 30; ++i) {
    CAPTURE(i);
    random source(6000 + i);
    const auto kind = static_cast<distribution>(i % 10);
    const extents shape = i < 27 ? extents{37, 4001} : extents{2, 140001};
    problem task{method::level,
                 {make_layer(source, shape, {}, static_cast<sec::dtype>(i % 4), kind)},
                 sec::sparsity{source.pick({0.1, 0.5, 0.9})},
                 i % 3 == 0};
    check(task);
    task.goal = sec::per_row{source.uniform()};
    check(task);
  }
}

TEST_CASE("a sample that misses changes the path but not the mask") {
  random source(7000);
  const layer one = make_layer(source, {50000}, {}, sec::dtype::float32, distribution::gaussian);
  for (named_executor& named : executors()) {
    INFO(named.name);
    const std::int64_t fallbacks = fallbacks_in(named.ex, [&] {
      for (const double share : {0.2, 0.4, 0.6, 0.8}) {
        const problem task{method::level, {one}, sec::sparsity{share}};
        CHECK(fault_in(task, solve(named.ex, task)) == "");
      }
    });
    CHECK((fallbacks > 0) == named.name.ends_with("fallback"));
  }
}

TEST_CASE("a NaN is reported by tensor and first index, unless it is pruned already") {
  for (int i = 0; i < 60; ++i) {
    CAPTURE(i);
    random source(8000 + i);
    const extents shape{source.between(1, 60), 4 * source.between(1, 60)};
    problem task{source.pick({method::level, method::taylor, method::own}),
                 {make_layer(source, shape, {}, any_dtype(source), distribution::gaussian)},
                 source.pick<budget>({sec::sparsity{any_share(source)}, sec::per_row{0.5},
                                      sec::per_row{0.5, 1}, sec::n_of_m{2, 4}, sec::n_of_m{3, 5, 0},
                                      sec::global{0.5}})};
    if (std::holds_alternative<sec::global>(task.goal)) {
      task.layers.push_back(task.layers[0]);
    }
    layer& bad = task.layers.back();
    const std::int64_t index =
        source.pick({std::int64_t{0}, source.between(0, product(shape) - 1)});
    for (const std::int64_t place : {index, product(shape) - 1}) {
      bad.weight.set(place, std::copysign(std::nan(""), source.normal()));
      bad.kept[place] = false;
    }
    for (named_executor& one : executors()) {
      CHECK_ERROR("index " + std::to_string(index) + " of tensor " +
                      std::to_string(task.layers.size() - 1) + " is NaN",
                  solve(one.ex, task));
    }
    task.tighten = true;
    check(task);
  }
}

/// Contiguous and aligned, with zeros of both signs and the ends of the dtype's range among the
/// values. Some floats have only the bits of a bfloat16.
layer dense_layer(random& source, const extents& shape, sec::dtype type, distribution kind,
                  const unit_choice& unit = {}) {
  const bool is_coarse = type == sec::dtype::float32 && source.chance(0.3);
  const sec::dtype drawn = is_coarse ? sec::dtype::bfloat16 : type;
  const tensor weight(tensor(draw(source, kind, shape, drawn), shape, drawn).values(), shape, type);
  const tensor gradient(draw(source, distribution::gaussian, shape, type), shape, type);
  layer made{weight, gradient, unit, any_flags(source, product(shape))};
  const double largest = sec::detail::largest_finite(drawn);
  for (std::int64_t left = unit.axis < 0 ? source.pick({0, 3, 40}) : 0; left > 0; --left) {
    made.weight.set(source.between(0, product(shape) - 1),
                    source.pick({0.0, -0.0, largest, -largest, HUGE_VAL, -HUGE_VAL}));
  }
  return made;
}

/// Each dtype with each distribution, for `allocate` and for `tighten`.
template <class MakeShape, class MakeBudget>
void check_dense(std::uint64_t seed, const std::string& kernel, const MakeShape& make_shape,
                 const MakeBudget& make_budget) {
  for (int i = 0; i < 60; ++i) {
    CAPTURE(i);
    random source(seed + i);
    const sec::dtype type = dense_dtype(i);
    const must_launch hot({kernel + "<" + std::to_string(sec::size_of(type)) + ">"});
    const layer one =
        dense_layer(source, make_shape(source), type, static_cast<distribution>(i % 10));
    check({method::level, {one}, make_budget(source), i >= 30});
  }
}

TEST_CASE("dense tensors are swept right, with or without a tail") {
  check_dense(
      13000, "hot_sweep",
      [](random& source) {
        return extents{source.pick({256, 319, 2048, 8200, 8263, 32768, 33001})};
      },
      [](random& source) { return sec::sparsity{any_share(source)}; });
}

TEST_CASE("dense rows are pruned right, from one warp's length to the longest") {
  check_dense(
      14000, "hot_rows",
      [](random& source) {
        const auto length = source.pick<std::int64_t>({72, 264, 768, 2048, 2056, 6000});
        return source.chance(0.05) ? extents{2, 32768} : extents{source.between(2, 5), length};
      },
      [](random& source) { return sec::per_row{any_share(source)}; });
}

TEST_CASE("dense tensors get the right 2 of 4") {
  check_dense(
      15000, "hot_two_of_four",
      [](random& source) {
        return extents{2 * source.between(1, 9), source.pick({68, 1000, 2052})};
      },
      [](random& /*source*/) { return sec::n_of_m{2, 4}; });
}

TEST_CASE("large tensors are pruned by columns, in strips of every width") {
  const extents shapes[] = {{580, 2112}, {515, 2050}, {3000, 130}, {3, 30000}, {40000, 3}};
  for (int i = 0; i < 10; ++i) {
    CAPTURE(i);
    random source(21000 + i);
    const layer one = dense_layer(source, shapes[i % 5], dense_dtype(i), any_distribution(source));
    check({method::level, {one}, sec::per_row{source.uniform(), 1}, i >= 7});
  }
}

TEST_CASE("columns are pruned right, whatever is left of a square or a word") {
  for (int i = 0; i < 40; ++i) {
    CAPTURE(i);
    random source(22000 + i);
    const extents shape{source.pick({2, 31, 32, 65, 300, 513}), source.pick({2, 33, 64, 127, 192})};
    const layer one = dense_layer(source, shape, any_dtype(source), any_distribution(source));
    check({source.pick({method::level, method::level, method::given}),
           {one},
           sec::per_row{any_share(source), 1},
           source.chance(0.3)});
  }
}

TEST_CASE("n_of_m is right down wide matrices, with a last group that is short") {
  for (int i = 0; i < 60; ++i) {
    CAPTURE(i);
    random source(23000 + i);
    const auto m = source.pick<std::int64_t>({4, 4, 8, 8, 2, 3, 9, 64});
    const std::int64_t columns = m < 5 && i % 6 == 0 ? 16450 : source.pick({256, 321, 640, 1100});
    const extents shape{m + source.between(0, m > 9 ? 4 : 2 * m), columns};
    const layer one = dense_layer(source, shape, any_dtype(source), any_distribution(source));
    check({source.pick({method::level, method::level, method::given}),
           {one},
           sec::n_of_m{source.chance(0.5) ? m / 2 : source.between(0, m), m, 0},
           source.chance(0.3)});
  }
}

TEST_CASE("every N of 4 and of 8 is right along rows") {
  random source(24000);
  for (const std::int64_t m : {4, 8}) {
    for (std::int64_t n = 0; n <= m; ++n) {
      for (const distribution kind : {distribution::gaussian, distribution::heavy_ties}) {
        check({source.pick({method::level, method::given}),
               {dense_layer(source, {3, 200}, any_dtype(source), kind)},
               sec::n_of_m{n, m},
               source.chance(0.3)});
      }
    }
  }
}

TEST_CASE("global sweeps dense tensors of several dtypes among others") {
  const must_launch hot({"hot_sweep<2>", "hot_sweep<4>"});
  for (int i = 0; i < 24; ++i) {
    CAPTURE(i);
    random source(16000 + i);
    problem task{method::level, {}, sec::global{any_share(source)}, source.chance(0.4)};
    const auto kind =
        source.pick({distribution::gaussian, distribution::heavy_ties, distribution::constant});
    for (int t = 0; t < 5; ++t) {
      const sec::dtype type = dense_dtype(source.chance(0.8) ? i : t);
      task.layers.push_back(dense_layer(source, {source.pick({7, 640, 1001, 4099})}, type, kind));
    }
    check(task);
  }
}

TEST_CASE(
    "a NaN in a dense tensor is found in any lane and with any payload, unless it is pruned") {
  const must_launch hot({"hot_sweep<2>", "hot_sweep<4>", "hot_rows<2>", "hot_rows<4>",
                         "hot_two_of_four<2>", "hot_two_of_four<4>"});
  const budget goals[] = {sec::sparsity{0.5}, sec::per_row{0.5}, sec::n_of_m{2, 4}};
  for (int i = 0; i < 72; ++i) {
    CAPTURE(i);
    random source(17000 + i);
    const sec::dtype type = dense_dtype(i);
    problem task{method::level,
                 {dense_layer(source, {3, 2056}, type, distribution::gaussian)},
                 goals[i / 3 % 3]};
    layer& bad = task.layers[0];
    const std::int64_t index = 8 * source.between(0, 3 * 257 - 1) + i / 9;
    const auto least = static_cast<std::uint32_t>(sec::detail::infinity_key(type)) + 1;
    const std::uint32_t bits = source.pick({least, ~0U});
    const int width = sec::size_of(type);
    std::memcpy(bad.weight.view().writable_data() + index * width, &bits, width);
    for (named_executor& one : executors()) {
      CHECK_ERROR("index " + std::to_string(index) + " of tensor 0 is NaN", solve(one.ex, task));
    }
    bad.kept[index] = false;
    task.tighten = true;
    check(task);
  }
}

TEST_CASE("a NaN is found down the columns of a dense tensor, unless it is pruned") {
  const budget goals[] = {sec::per_row{0.5, 1}, sec::n_of_m{2, 4, 0}, sec::n_of_m{4, 8, 0},
                          sec::n_of_m{2, 5, 0}};
  for (int i = 0; i < 24; ++i) {
    CAPTURE(i);
    random source(25000 + i);
    const extents shape{41, source.pick({256, 300})};
    problem task{method::level,
                 {dense_layer(source, shape, dense_dtype(i), distribution::gaussian)},
                 goals[i % 4]};
    const std::int64_t index = source.between(0, product(shape) - 1);
    task.layers[0].weight.set(index, std::nan(""));
    for (named_executor& one : executors()) {
      CHECK_ERROR("index " + std::to_string(index) + " of tensor 0 is NaN", solve(one.ex, task));
    }
    task.layers[0].kept[index] = false;
    task.tighten = true;
    check(task);
  }
}

TEST_CASE("a few long rows are pruned right, on any axis") {
  const must_launch shared({"select_across_blocks"});
  for (int i = 0; i < 20; ++i) {
    CAPTURE(i);
    random source(18000 + i);
    const auto length = source.pick<std::int64_t>({4097, 6144});
    const std::int64_t rows = source.between(2, 5);
    const int axis = i % 2;
    const layer one = make_layer(source, axis == 0 ? extents{rows, length} : extents{length, rows},
                                 {}, any_dtype(source), static_cast<distribution>(i / 2));
    check({source.pick({method::level, method::own}),
           {one},
           sec::per_row{any_share(source), axis},
           source.chance(0.4)});
  }
}

TEST_CASE("gradients that are all zero are refused, unless nothing goes") {
  const extents shape{4, 300};
  const tensor ones(std::vector<double>(1200, 1), shape);
  const layer blank{ones, tensor(std::vector<double>(1200), shape), {}, flags(1200, true)};
  layer informed = blank;
  informed.gradient.set(1199, 1);
  for (named_executor& one : executors()) {
    CHECK_ERROR("that rank tensor 1 are all zero",
                solve(one.ex, {method::taylor, {informed, blank}, sec::global{0.75}, true}));
  }
  check({method::taylor, {informed}, sec::sparsity{0.5}});
  check({method::taylor, {blank}, sec::sparsity{0}});
}

TEST_CASE("infinities rank at the two ends") {
  random source(9000);
  constexpr double infinity = std::numeric_limits<double>::infinity();
  for (const method by : {method::level, method::given}) {
    for (const double share : {0.1, 0.5, 0.9}) {
      layer one = make_layer(source, {30, 100}, {}, any_dtype(source), distribution::gaussian);
      for (std::int64_t i = 0; i < one.weight.size(); i += 2) {
        one.weight.set(i, source.chance(0.5) ? infinity : -infinity);
      }
      check({by, {one}, sec::sparsity{share}});
      check({by, {one}, sec::per_row{share}, true});
    }
  }
}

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

TEST_CASE("the oracle rejects masks that are wrong") {
  const tensor weight({1, 1, 2, 3}, {4});
  problem task{
      method::level, {{weight, weight, {}, {true, true, true, false}}}, sec::sparsity{0.25}};
  CHECK(fault_in(task, {{false, true, true, true}}) == "");
  CHECK(fault_in(task, {{true, false, true, true}}) != "");
  CHECK(fault_in(task, {{true, true, false, true}}) != "");
  CHECK(fault_in(task, {{false, false, true, true}}) != "");
  task.tighten = true;
  CHECK(fault_in(task, {{true, true, true, false}}) == "");
  CHECK(fault_in(task, {{false, true, true, true}}) != "");
}

}  // namespace
}  // namespace test
