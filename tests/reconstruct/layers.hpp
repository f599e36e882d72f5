#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include <secateur/reconstruct.hpp>
#ifdef SECATEUR_TEST_GPU
#include <secateur/adapters/cublas.hpp>
#else
#include <secateur/adapters/cblas.hpp>
#endif

#include "oracle.hpp"
#include "support/errors.hpp"
#include "support/executors.hpp"

// The cases of this folder are built once for the CPU and once for the GPU.

namespace test {

using goal = sec::layer_goal<space>;
using batch = sec::input_batch<space>;

inline tensor tensor_of(const matrix& values) {
  return {values.values, {values.rows, values.columns}};
}

/// What a solver wrote and returned.
struct solved {
  matrix weights;  ///< In the weight's own row-major order.
  flags kept;
  sec::reconstruction<space> result;

  [[nodiscard]] const sec::layer_report& report() const { return result.report; }
  [[nodiscard]] std::int64_t pruned() const { return std::count(kept.begin(), kept.end(), false); }
};

/// An executor with its linear algebra. By default it is the one that splits even small work.
struct workshop {
  explicit workshop(executor& given = executors()[executors().size() - 2].ex) : ex(given) {}

  sec::input_statistic<space> statistic_of(const matrix& inputs) {
    sec::input_statistic seen{ex, inputs.columns};
    const tensor x = tensor_of(inputs);
    seen.update(ex, algebra, batch{x.view()});
    ex.wait();
    return seen;
  }

  solved solve(sec::layer_solver<space>& solver, tensor& weight, const goal& wanted,
               const sec::solver_options& options = {}) {
    sec::reconstruction<space> result = solver.solve(ex, algebra, weight.view(), wanted, options);
    flags kept = result.kept ? flags_of(*result.kept) : flags{};
    return {matrix(weight.shape()[0], weight.values()), std::move(kept), std::move(result)};
  }
  solved solve(sec::layer_solver<space>& solver, const matrix& weights, const goal& wanted,
               const sec::solver_options& options = {}) {
    tensor weight = tensor_of(weights);
    return solve(solver, weight, wanted, options);
  }
  solved solve(const matrix& inputs, const matrix& weights, const goal& wanted,
               const sec::solver_options& options = {}) {
    sec::layer_solver solver{statistic_of(inputs)};
    return solve(solver, weights, wanted, options);
  }

  executor& ex;
#ifdef SECATEUR_TEST_GPU
  sec::cublas_algebra algebra{ex.space(), ex.stream()};
#else
  sec::cblas_algebra algebra;
#endif
};

inline matrix matrix_of(const sec::any_view<>& view) {
  matrix values(view.extent(0), view.size() / view.extent(0));
  for (std::int64_t i = 0; i < view.size(); ++i) {
    values.values[i] = view[i];
  }
  return values;
}

inline matrix lower_triangle(matrix square) {
  for (std::int64_t i = 0; i < square.rows; ++i) {
    std::fill_n(&square(i, i) + 1, square.columns - i - 1, 0);
  }
  return square;
}

/// The share of elements that differ by more than float32 explains. Near a tie it may round or rank
/// the other way than float64, and the rest of that output then differs.
inline double share_apart(const matrix& a, const matrix& b) {
  double apart = 0;
  for (std::size_t i = 0; i < a.values.size(); ++i) {
    apart += std::abs(a.values[i] - b.values[i]) > 1e-3 ? 1 : 0;
  }
  return apart / static_cast<double>(a.values.size());
}

/// Passes calls on, counts them, and can fail.
struct watched_algebra final : sec::linear_algebra<space> {
  explicit watched_algebra(sec::linear_algebra<space>& given) : inner(given) {}

  void multiply(float alpha, const sec::matrix_ref& a, const sec::matrix_ref& b, float beta,
                const sec::matrix_ref& c) override {
    count_call();
    inner.multiply(alpha, a, b, beta, c);
  }
  bool factor(const sec::matrix_ref& a) override {
    count_call();
    ++factorisations;
    return inner.factor(a);
  }
  void solve(const sec::matrix_ref& l, bool transposed, const sec::matrix_ref& b) override {
    count_call();
    inner.solve(l, transposed, b);
  }
  void count_call() {
    if (++calls == failing_call) {
      throw sec::error("interrupted");
    }
  }

  sec::linear_algebra<space>& inner;
  int calls = 0;
  int failing_call = 0;
  int factorisations = 0;
};

}  // namespace test
