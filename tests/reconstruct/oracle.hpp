#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "support/tensor.hpp"

// The methods as their papers state them, in float64, with explicit inverses and no blocks.

namespace test {

struct matrix {
  matrix(std::int64_t height, std::int64_t width)
      : rows(height), columns(width), values(static_cast<std::size_t>(height * width)) {}
  matrix(std::int64_t height, std::vector<double> all)
      : rows(height), columns(std::ssize(all) / height), values(std::move(all)) {}

  double& operator()(std::int64_t row, std::int64_t column) {
    return values[row * columns + column];
  }
  double operator()(std::int64_t row, std::int64_t column) const {
    return values[row * columns + column];
  }

  std::int64_t rows;
  std::int64_t columns;
  std::vector<double> values;
};

matrix transposed(const matrix& a);
matrix operator*(const matrix& a, const matrix& b);
matrix operator+(const matrix& a, const matrix& b);
matrix operator-(const matrix& a, const matrix& b);
matrix inverse(matrix a);
/// |a - b| / |b|
double distance(const matrix& a, const matrix& b);

/// The indices from 0 to `count` by rising key, and among equals the lowest first.
extents order_by(std::int64_t count, const std::function<double(std::int64_t)>& key);

/// Standard normal, times `scale`, and held exactly by a float.
matrix gaussian(random& source, std::int64_t rows, std::int64_t columns, double scale = 1);
/// [tokens, features], correlated and of very different sizes, as a model's are.
matrix activations(random& source, std::int64_t tokens, std::int64_t features);

/// x'x, with these shares of its mean diagonal and of each entry added to the diagonal.
matrix damped_gram(const matrix& x, double mean_share, double own_share);
/// |(q - w) x'| / |w x'|
double output_error(const matrix& q, const matrix& w, const matrix& x);

/// The weights that lose least under `h`, with zeros wherever `kept` has none.
matrix least_squares(const matrix& w, const matrix& h, const flags& kept);

/// Gives the final value of a weight from its row, its column and its corrected value.
using settlement = std::function<double(std::int64_t, std::int64_t, double)>;

/// Optimal Brain Surgeon, one column at a time, in runs of `run`. `decide(first, w, costs)` is
/// given the place in `order` of each run, and what a unit of error would cost in each of its
/// columns.
matrix surgeon(
    matrix w, const matrix& h, const extents& order, std::int64_t run,
    const std::function<void(std::int64_t, const matrix&, const std::vector<double>&)>& decide,
    const settlement& settle);

/// The same from left to right, where each row keeps `keep` of a run when it gets there.
matrix sparse_gpt(const matrix& w, const matrix& h, std::int64_t keep, std::int64_t run,
                  const settlement& settle);

/// ADMM with a share that grows as a cube over the first three quarters of the steps.
matrix admm(const matrix& w, const matrix& h, double share, int steps, double penalty);

}  // namespace test
