#include <doctest/doctest.h>

#include <cmath>
#include <type_traits>

#include "conformance/random_layers.hpp"
#include "support/errors.hpp"

namespace test {
namespace {

TEST_CASE("large tensors are pruned by columns, in strips of every width" *
          doctest::skip(!std::is_same_v<space, sec::host>)) {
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

}  // namespace
}  // namespace test
