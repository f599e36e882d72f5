#pragma once

#include <algorithm>
#include <cstdint>

#include "secateur/reconstruct/detail/damped_gram.hpp"
#include "secateur/reconstruct/detail/mask_choice.hpp"

// Pruning by ADMM (Boža, 2024). Weights are multiplied by their inputs' norms, so that magnitudes
// are Wanda's scores. With target T, free weights V, their sparse copy Z and the dual U, a step is
//
//   Z = mask(V + U),  U += V - Z,  V = T + rho (Z - U - T) (H + rho I)^-1.
//
// Only S = V + U is kept, and so a step is one selection, one pass and one product.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Turns Z into Z - U - T, and S into T + U.
struct admm_cell {
  float_rows target;
  float_rows state;
  float_rows sparse;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    const float next = target[row][column] + (state[row][column] - sparse[row][column]);
    sparse[row][column] -= next;
    state[row][column] = next;
  }
};

inline namespace SECATEUR_BASELINE {

/// Returns the mask, and writes the pruned weights to `out`. The matrices are flat.
template <class Executor, class Space>
mask<Space> prune_by_admm(Executor& ex, linear_algebra<Space>& algebra, const layer_form& form,
                          const gram_inverse<Space>& inverse, const mask_choice<Executor>& choice,
                          int steps, const matrix_ref& weights, const matrix_ref& out) {
  const owned_matrix<Space> target = make_flat(ex, form);
  const owned_matrix<Space> state = make_flat(ex, form);
  scale_features(ex, form, weights, inverse.norms.data(), target);
  copy_rows(ex, target, row_map{}, state, row_map{});
  const auto penalty = static_cast<float>(inverse.penalty);
  const int growing = std::max(steps * 3 / 4, 1);
  mask<Space> kept;
  for (int step = 1;; ++step) {
    const double part = static_cast<double>(step) / growing;
    if (step < growing && choice.has_budget()) {
      kept = choice.choose_part(state, part * part * part, out);
    } else if (step <= growing) {
      kept = choice.choose(state);
    }
    secateur::apply(ex, kept, form.as_tensor(ex.space(), state), form.as_tensor(ex.space(), out));
    if (step > steps) {
      break;
    }
    for_cells(ex, out.rows, out.columns, admm_cell{target, state, out});
    if (form.has_outputs_first()) {
      algebra.multiply(penalty, out, inverse.values, 1, state);
    } else {
      algebra.multiply(penalty, inverse.values, out, 1, state);
    }
  }
  scale_features<true>(ex, form, out, inverse.norms.data(), out);
  return kept;
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
