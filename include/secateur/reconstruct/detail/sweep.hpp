#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "secateur/reconstruct/detail/damped_gram.hpp"
#include "secateur/reconstruct/detail/panel_scales.hpp"

// GPTQ (Frantar et al., 2023) and SparseGPT (Frantar and Alistarh, 2023), with no inverse. For
// errors d = w - q the loss is |L'd|^2, and entry j of L'd holds only the errors from position j
// on. So going down from the last position, the best value for each is
//
//   w[j] + (the sum over i > j of L[i][j] d[i]) / L[j][j],
//
// which is then zeroed or rounded. This gives the papers' weights, for a third of their factoring.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The panels of a sweep.
struct sweep_panels {
  float_rows start;   ///< w. It may be `values`.
  float_rows values;  ///< q
  float_rows errors;  ///< d
  float_rows sums;    ///< What the blocks before have added; afterwards L'd.
  float_rows kept;    ///< 1 or 0. Null keeps all.
  /// Whether each output chooses again which weights to keep, when it reaches them. It keeps as
  /// many as before in each run of a budget, or else in each block, so counts stay exact.
  bool trades = false;
  float_rows allowed;  ///< 0 for what no trade may keep. Null allows all.
  lane_rounding rounding{};
  const std::int32_t* groups = nullptr;  ///< Null rounds nothing.

  [[nodiscard]] sweep_panels from(std::int64_t row) const {
    return {start.from(row),   values.from(row), errors.from(row),
            sums.from(row),    kept.from(row),   trades,
            allowed.from(row), rounding,         groups == nullptr ? nullptr : groups + row};
  }
};

/// Sweeps one block, whose first position is row 0 of all that is given.
struct sweep_one_block {
  /// Without runs, all that is left of the block trades again after this many positions. SparseGPT
  /// chooses once, and then zeroes weights that have grown to make up for the others.
  static constexpr int between_trades = 16;

  sweep_panels panels;
  float_rows lower;
  int size;
  int run_length;  ///< Of a budget's runs, or 0.

  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void run(std::int64_t /*item*/, std::int64_t lane) const {
    const int step = run_length > 0 ? run_length : between_trades;
    for (int last = size; last > 0; last -= step) {
      if (panels.trades) {
        const int first = run_length > 0 ? last - step : 0;
        score<Lanes>(first, last, lane);
        keep_best<Lanes>(first, last, lane);
      }
      for (int j = last - 1; j >= at_least(last - step, 0); --j) {
        settle<Lanes>(j, lane);
      }
    }
  }

  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void add_up(int j, std::int64_t lane, float (&out)[Lanes]) const {
    float sums[Lanes];
    SECATEUR_INDEPENDENT
    for (int l = 0; l < Lanes; ++l) {
      sums[l] = panels.sums[j][lane + l];
    }
    for (int i = size - 1; i > j; --i) {
      const float share = lower[i][j];
      const float* const errors = panels.errors[i] + lane;
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        sums[l] += share * errors[l];
      }
    }
    SECATEUR_INDEPENDENT
    for (int l = 0; l < Lanes; ++l) {
      out[l] = sums[l];
    }
  }

  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void settle(int j, std::int64_t lane) const {
    float sums[Lanes];
    add_up(j, lane, sums);
    const float pivot = lower[j][j];
    const float inverse = 1 / pivot;
    float values[Lanes];
    SECATEUR_INDEPENDENT
    for (int l = 0; l < Lanes; ++l) {
      values[l] = panels.start[j][lane + l] + sums[l] * inverse;
    }
    if (panels.kept.data != nullptr) {
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        values[l] = value_if(panels.kept[j][lane + l] != 0, values[l]);
      }
    }
    if (panels.groups != nullptr) {
      panels.rounding.round(panels.groups[j], lane, values);
    }
    SECATEUR_INDEPENDENT
    for (int l = 0; l < Lanes; ++l) {
      const float error = panels.start[j][lane + l] - values[l];
      panels.errors[j][lane + l] = error;
      panels.values[j][lane + l] = values[l];
      panels.sums[j][lane + l] = sums[l] + pivot * error;
    }
  }

  /// Runs ahead as if all were kept, which gives the weights as corrected so far. What zeroing each
  /// would cost goes to `values`, or -1 if it may not be kept.
  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void score(int first, int last, std::int64_t lane) const {
    for (int j = last - 1; j >= first; --j) {
      float sums[Lanes];
      add_up(j, lane, sums);
      const float pivot = lower[j][j];
      const float inverse = 1 / pivot;
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        panels.errors[j][lane + l] = -sums[l] * inverse;
        panels.values[j][lane + l] = magnitude{}(panels.start[j][lane + l] * pivot + sums[l]);
      }
      if (panels.allowed.data != nullptr) {
        SECATEUR_INDEPENDENT
        for (int l = 0; l < Lanes; ++l) {
          const float score = panels.values[j][lane + l];
          panels.values[j][lane + l] = panels.allowed[j][lane + l] != 0 ? score : -1.0F;
        }
      }
    }
  }

  /// Scores rank by their bits, and then by position, so that even with a NaN no two are equal.
  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void keep_best(int first, int last, std::int64_t lane) const {
    std::int32_t quota[Lanes] = {};
    for (int j = first; j < last; ++j) {
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        quota[l] += panels.kept[j][lane + l] != 0 ? 1 : 0;
      }
    }
    for (int j = first; j < last; ++j) {
      std::int32_t own[Lanes];
      std::int32_t above[Lanes];
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        own[l] = bit_cast<std::int32_t>(panels.values[j][lane + l]);
        above[l] = 0;
      }
      for (int i = first; i < last; ++i) {
        const std::int32_t tie = i < j ? 1 : 0;
        SECATEUR_INDEPENDENT
        for (int l = 0; l < Lanes; ++l) {
          above[l] += bit_cast<std::int32_t>(panels.values[i][lane + l]) > own[l] - tie ? 1 : 0;
        }
      }
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        panels.kept[j][lane + l] = value_if(above[l] < quota[l], 1.0F);
      }
    }
  }
};

inline namespace SECATEUR_BASELINE {

/// Halving the blocks leaves nearly all the work to a few large products. `sums` starts as zero.
template <class Executor, class Space>
void sweep(Executor& ex, linear_algebra<Space>& algebra, const matrix_ref& lower,
           std::span<const sweep_block> blocks, const sweep_panels& panels, std::int64_t lanes) {
  const std::int64_t first = blocks.front().first;
  const std::int64_t last = blocks.back().last;
  if (blocks.size() == 1) {
    const auto size = static_cast<int>(last - first);
    for_lanes(ex, 1, lanes, std::int64_t{size} * 8,
              sweep_one_block{panels.from(first), lower.block(first, first, size, size), size,
                              blocks[0].run});
    return;
  }
  const std::size_t half = blocks.size() / 2;
  const std::int64_t middle = blocks[half].first;
  sweep(ex, algebra, lower, blocks.subspan(half), panels, lanes);
  algebra.multiply(1, lower.block(middle, first, last - middle, middle - first).transposed(),
                   matrix_ref{panels.errors[middle], last - middle, lanes, panels.errors.stride, 1},
                   1, matrix_ref{panels.sums[first], middle - first, lanes, panels.sums.stride, 1});
  sweep(ex, algebra, lower, blocks.first(half), panels, lanes);
}

/// One pass of coordinate descent, which never raises the loss: each weight becomes the best that
/// it can be, given all others. That is a sweep with H + D in the place of L. `errors` holds
/// target - values before and after.
template <class Executor, class Space>
void polish(Executor& ex, linear_algebra<Space>& algebra, const damped_gram<Executor>& gram,
            const sweep_panels& panels, const matrix_ref& target, const matrix_ref& errors) {
  const std::int64_t n = target.rows;
  const std::int64_t lanes = target.columns;
  const std::int64_t most = std::min<std::int64_t>(n, sweep_order::block_size);
  const owned_matrix<Space> rows(ex, most, n, spread_stride(n));
  for (std::int64_t last = n; last > 0; last -= most) {
    const std::int64_t first = std::max<std::int64_t>(last - most, 0);
    const auto size = static_cast<int>(last - first);
    const matrix_ref coupling = rows.ref().block(0, 0, size, n);
    sweep_panels block = panels.from(first);
    block.start = block.values;
    block.trades = false;
    gram.write_rows(first, coupling);
    algebra.multiply(1, coupling, errors, 0,
                     matrix_ref{block.sums.data, size, lanes, block.sums.stride, 1});
    for_lanes(ex, 1, lanes, std::int64_t{size} * 8,
              sweep_one_block{block, coupling.block(0, first, size, size), size, 0});
    for_cells(ex, size, lanes,
              add_cell{target.block(first, 0, size, lanes), -1, block.values, block.errors});
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
