#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <functional>

#include <secateur/reconstruct/linear_algebra.hpp>

#include "oracle.hpp"

namespace test {

/// A matrix as floats, with a NaN after each row.
class spaced_floats {
 public:
  explicit spaced_floats(const matrix& values)
      : rows_(values.rows),
        columns_(values.columns),
        floats_(rows_ * (columns_ + 1), std::nanf("")) {
    for (std::int64_t i = 0; i < rows_ * columns_; ++i) {
      floats_[i + i / columns_] = static_cast<float>(values.values[i]);
    }
  }

  sec::matrix_ref ref() { return {floats_.data(), rows_, columns_, columns_ + 1, 1}; }

  [[nodiscard]] matrix values(bool only_lower = false) const {
    matrix result(rows_, columns_);
    for (std::int64_t i = 0; i < rows_ * columns_; ++i) {
      result.values[i] = only_lower && i % columns_ > i / columns_ ? 0 : floats_[i + i / columns_];
    }
    return result;
  }

 private:
  std::int64_t rows_;
  std::int64_t columns_;
  shared_vector<float> floats_;
};

/// Checks all that `linear_algebra` promises, against float64.
inline void check_algebra(sec::linear_algebra<space>& algebra, const std::function<void()>& wait) {
  random source(40);
  for (const std::int64_t n : {1, 7, 130}) {
    const matrix a = gaussian(source, 5, n);
    const matrix b = gaussian(source, n, 3);
    spaced_floats left[] = {spaced_floats(a), spaced_floats(transposed(a))};
    spaced_floats right[] = {spaced_floats(b), spaced_floats(transposed(b))};
    for (int form = 0; form < 4; ++form) {
      const sec::matrix_ref first = form % 2 == 0 ? left[0].ref() : left[1].ref().transposed();
      const sec::matrix_ref second = form < 2 ? right[0].ref() : right[1].ref().transposed();
      spaced_floats c(matrix(5, std::vector<double>(15, std::nan(""))));
      algebra.multiply(3, first, second, 0, c.ref());
      algebra.multiply(-2, first, second, 1, c.ref());
      wait();
      CHECK(distance(c.values(), a * b) < 1e-5);
    }

    const matrix x = gaussian(source, 2 * n + 3, n);
    spaced_floats tokens(x);
    spaced_floats square(matrix(n, n));
    algebra.add_gram(tokens.ref(), square.ref());
    algebra.add_gram(tokens.ref(), square.ref());
    wait();
    const matrix gram = transposed(x) * (x + x);
    CHECK(distance(square.values(true), spaced_floats(gram).values(true)) < 1e-5);

    spaced_floats factored(square.values(true));
    CHECK(algebra.factor(factored.ref()));
    const matrix l = factored.values(true);
    CHECK(distance(l * transposed(l), gram) < 1e-5);
    CHECK(!algebra.factor(spaced_floats(matrix(n, n) - gram).ref()));

    spaced_floats lower(l);
    for (const bool is_transposed : {false, true}) {
      spaced_floats solution(b);
      algebra.solve(lower.ref(), is_transposed, solution.ref());
      wait();
      CHECK(distance((is_transposed ? transposed(l) : l) * solution.values(), b) < 1e-5);
    }
  }
}

}  // namespace test
