#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "secateur/reconstruct/detail/damped_gram.hpp"

// Least squares under a fixed mask. Each output has a system of its own, so none is factored: all
// take conjugate-gradient steps together, preconditioned by the diagonal, and share two products.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// One step for each lane. Given no direction yet, it takes `product` as the first residual.
struct conjugate_step {
  std::int64_t rows;
  const std::int32_t* features;
  const float* norms;  ///< By feature.
  float_rows kept;
  float_rows values;
  float_rows residual;
  float_rows direction;
  float_rows half_product;  ///< L' direction
  float_rows product;       ///< L L' direction
  float* sizes;             ///< Of each lane's residual, under the preconditioner.
  bool is_first;

  [[nodiscard]] SECATEUR_INLINE SECATEUR_HD float preconditioner(std::int64_t row) const {
    return 1 / (norms[features[row]] * norms[features[row]]);
  }

  /// 0 for a lane that has converged, or that never had anything to do.
  SECATEUR_INLINE SECATEUR_HD static float ratio(float above, float below) {
    return value_if(below > 0x1p-120F, above / at_least(below, 0x1p-120F));
  }

  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void run(std::int64_t /*item*/, std::int64_t lane) const {
    float length[Lanes] = {};
    for (std::int64_t j = 0; j < rows && !is_first; ++j) {
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        length[l] += half_product[j][lane + l] * half_product[j][lane + l];
      }
    }
    for (int l = 0; l < Lanes; ++l) {
      length[l] = is_first ? -1 : ratio(sizes[lane + l], length[l]);
    }
    float size[Lanes] = {};
    for (std::int64_t j = 0; j < rows; ++j) {
      const float scale = preconditioner(j);
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        const std::int64_t at = lane + l;
        const float left = residual[j][at] - length[l] * product[j][at] * kept[j][at];
        values[j][at] += length[l] * direction[j][at];
        residual[j][at] = left;
        size[l] += left * left * scale;
      }
    }
    float carried[Lanes];
    for (int l = 0; l < Lanes; ++l) {
      carried[l] = is_first ? 0 : ratio(size[l], sizes[lane + l]);
      sizes[lane + l] = size[l];
    }
    for (std::int64_t j = 0; j < rows; ++j) {
      const float scale = preconditioner(j);
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        direction[j][lane + l] =
            residual[j][lane + l] * scale + carried[l] * direction[j][lane + l];
      }
    }
  }
};

inline namespace SECATEUR_BASELINE {

/// Moves the kept `values` towards the least loss against `target`, until the residual is a
/// ten-thousandth of the first. All are panels, and the last two are overwritten.
template <class Executor>
void refit(Executor& ex, const damped_gram<Executor>& gram, int steps, const matrix_ref& target,
           const matrix_ref& kept, const matrix_ref& values, const matrix_ref& product,
           const matrix_ref& half_product) {
  using space = typename Executor::space_type;
  const gram_factor<space>& factor = gram.facts().factor;
  const owned_array<float, space> norms = gram.norms(factor.used);
  const owned_array<float, space> sizes(ex, target.columns);
  const owned_matrix<space> residual = make_panel(ex, target.rows, target.columns);
  const owned_matrix<space> direction = make_panel(ex, target.rows, target.columns);
  add_matrices(ex, target, -1, values, product);
  double enough = 0;
  for (int step = 0; step <= steps; ++step) {
    gram.times_upper(step == 0 ? product : direction.ref(), half_product);
    gram.times_lower(half_product, product);
    for_lanes(ex, 1, target.columns, target.rows * 8,
              conjugate_step{target.rows, factor.features.data(), norms.data(), kept, values,
                             residual, direction, half_product, product, sizes.data(), step == 0});
    double left = 0;
    for (const float size : sizes.read(ex)) {
      left += size;
    }
    enough = step == 0 ? left * 1e-8 : enough;
    if (left <= enough) {
      break;
    }
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
