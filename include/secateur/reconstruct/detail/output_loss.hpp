#pragma once

#include <algorithm>
#include <cstdint>

#include "secateur/reconstruct/detail/damped_gram.hpp"

// The squared error that a change d in the weights makes in the outputs: |L'd|^2 less d'Dd.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// out = target - values, with the values as a weight of type T would store them.
template <class T>
struct stored_error_cell {
  float_rows target;
  float_rows values;
  float_rows out;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    constexpr auto most = static_cast<float>(largest_finite(dtype_of<T>));
    out[row][column] =
        target[row][column] - static_cast<float>(T(clamped(values[row][column], -most, most)));
  }
};

struct loss_of_rows {
  static constexpr std::int64_t stretch = 32;

  std::int64_t rows;
  std::int64_t lanes;
  float_rows change;
  float_rows product;
  const float* damping;
  double* out;

  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void run(std::int64_t item, std::int64_t lane) const {
    double sums[Lanes] = {};  // the squares of floats may overflow one
    for (std::int64_t j = item * stretch; j < at_most((item + 1) * stretch, rows); ++j) {
      const double added = damping[j];
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        const double damped = product[j][lane + l];
        const double moved = change[j][lane + l];
        sums[l] += damped * damped - added * moved * moved;
      }
    }
    for (int l = 0; l < Lanes; ++l) {
      out[item * lanes + lane + l] = sums[l];
    }
  }
};

inline namespace SECATEUR_BASELINE {

template <class Executor>
void find_stored_errors(Executor& ex, dtype type, const matrix_ref& target,
                        const matrix_ref& values, const matrix_ref& out) {
  if (type == dtype::float16) {
    for_cells(ex, out.rows, out.columns, stored_error_cell<half>{target, values, out});
  } else if (type == dtype::bfloat16) {
    for_cells(ex, out.rows, out.columns, stored_error_cell<bfloat16>{target, values, out});
  } else {
    add_matrices(ex, target, -1, values, out);
  }
}

/// From the panels d and L'd. A NaN stays one.
template <class Executor>
double output_loss(Executor& ex, const damped_gram<Executor>& gram, const matrix_ref& change,
                   const matrix_ref& product) {
  const std::int64_t items = ceil_div(change.rows, loss_of_rows::stretch);
  const owned_array<double, typename Executor::space_type> parts(ex, items * change.columns);
  for_lanes(ex, items, change.columns, 2 * loss_of_rows::stretch,
            loss_of_rows{change.rows, change.columns, change, product,
                         gram.facts().factor.added.data(), parts.data()});
  double total = 0;
  for (const double part : parts.read(ex)) {
    total += part;
  }
  return at_least(total, 0.0);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
