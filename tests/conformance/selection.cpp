#include <doctest/doctest.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "conformance/hot_paths.hpp"
#include "conformance/random_layers.hpp"
#include "support/errors.hpp"

namespace test {
namespace {

method any_method(random& source) {
  return source.chance(0.3) ? method::level : static_cast<method>(source.between(1, 8));
}

int any_axis(random& source, const layer& one) {
  const std::int64_t rank = std::ssize(one.weight.shape());
  return static_cast<int>(source.between(-rank, rank - 1));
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
