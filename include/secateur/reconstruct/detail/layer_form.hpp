#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "secateur/reconstruct/detail/matrices.hpp"
#include "secateur/reconstruct/goal.hpp"

// A weight is held in two layouts. A flat matrix has the tensor's own row-major order, so the
// library's budgets and grids apply to it. A panel has a row for each feature, in the order of the
// factor, and a lane for each output; lanes beyond the last output stay zero.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Features that a budget groups: runs of `size` along the middle axis.
struct feature_runs {
  axis_split along;
  int size = 1;
};

/// Where a weight has its outputs and features.
struct layer_form {
  layer_form(const shape& weight, int axis) : extents(weight) {
    if (weight.rank() < 2 || weight.size() == 0) {
      fail("a weight of shape ", weight, " is no layer: it needs two axes or more, none empty");
    }
    output_axis = resolve_axis(axis, weight);
    if (output_axis != 0 && output_axis != weight.rank() - 1) {
      fail("the outputs of shape ", weight, " must be on its first or last axis, not on axis ",
           axis);
    }
    outputs = weight[output_axis];
    features = weight.size() / outputs;
  }

  [[nodiscard]] bool has_outputs_first() const { return output_axis == 0; }
  [[nodiscard]] int input_axis() const { return has_outputs_first() ? 1 : output_axis - 1; }
  [[nodiscard]] std::int64_t flat_rows() const { return has_outputs_first() ? outputs : features; }
  [[nodiscard]] std::int64_t flat_columns() const { return extents.size() / flat_rows(); }
  [[nodiscard]] std::int64_t lanes() const { return round_up(outputs, most_lanes); }

  /// A flat matrix as [outputs, features].
  [[nodiscard]] matrix_ref by_outputs(const matrix_ref& flat) const {
    return has_outputs_first() ? flat : flat.transposed();
  }
  template <class Space>
  [[nodiscard]] any_view<Space> as_tensor(Space space, const matrix_ref& flat) const {
    return {space, flat.data, dtype::float32, extents};
  }

  /// The same budget with its axis spelled out.
  [[nodiscard]] layer_budget placed(const layer_budget& budget) const {
    if (const auto* rows = std::get_if<per_row>(&budget)) {
      return per_row{rows->share(),
                     rows->has_axis() ? resolve_axis(rows->axis(), extents) : output_axis};
    }
    if (const auto* runs = std::get_if<n_of_m>(&budget)) {
      return n_of_m{runs->n(), runs->m(),
                    resolve_axis(runs->axis().value_or(input_axis()), extents)};
    }
    return budget;
  }

  /// Where one output may trade kept weights for pruned ones under a placed budget: within these
  /// runs, anywhere if their size is 1, or nowhere.
  [[nodiscard]] std::optional<feature_runs> free_trades(const layer_budget& budget) const {
    if (const auto* runs = std::get_if<n_of_m>(&budget)) {
      if (runs->axis() == output_axis || runs->m() == 1) {
        return {};
      }
      axis_split along = split_at(extents, *runs->axis());
      (has_outputs_first() ? along.outer : along.inner) /= outputs;
      return feature_runs{along, runs->m()};
    }
    const auto* rows = std::get_if<per_row>(&budget);
    if (budget.index() == 0 || (rows != nullptr && rows->axis() != output_axis)) {
      return {};
    }
    return single_features();
  }
  [[nodiscard]] feature_runs single_features() const { return {axis_split{1, features, 1}, 1}; }

  [[nodiscard]] unit usual_scales(const any_grid& grid) const {
    if (grid.standard_unit().spans_tensor()) {
      return channels{output_axis};
    }
    return groups{has_tensor_scale(grid) ? 16 : 32, input_axis()};
  }

  shape extents;
  int output_axis = 0;
  std::int64_t outputs = 0;
  std::int64_t features = 0;
};

/// out = in * factor, or in / factor, with one factor for each feature.
template <bool OutputsFirst, bool Divides>
struct scale_feature_cell {
  float_rows in;
  const float* factors;
  float_rows out;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    const float factor = factors[OutputsFirst ? column : row];
    out[row][column] = Divides ? in[row][column] / factor : in[row][column] * factor;
  }
};

inline namespace SECATEUR_BASELINE {

template <class Executor>
auto make_flat(Executor& ex, const layer_form& form) {
  return owned_matrix<typename Executor::space_type>(ex, form.flat_rows(), form.flat_columns(),
                                                     form.flat_columns());
}

/// All zero.
template <class Executor>
auto make_panel(Executor& ex, std::int64_t rows, std::int64_t lanes) {
  owned_matrix<typename Executor::space_type> panel(ex, rows, lanes, spread_stride(lanes));
  set_to_zero(ex, panel);
  return panel;
}

template <class Executor>
void flat_to_panel(Executor& ex, const layer_form& form, const matrix_ref& flat, row_map positions,
                   const matrix_ref& panel) {
  if (form.has_outputs_first()) {
    copy_transposed(ex, flat, row_map{}, panel, positions);
  } else {
    copy_rows(ex, flat, row_map{}, panel, positions);
  }
}

template <class Executor>
void panel_to_flat(Executor& ex, const layer_form& form, const matrix_ref& panel, row_map positions,
                   const matrix_ref& flat) {
  const matrix_ref used = panel.block(0, 0, form.features, form.outputs);
  if (form.has_outputs_first()) {
    copy_transposed(ex, used, positions, flat, row_map{});
  } else {
    copy_rows(ex, used, positions, flat, row_map{});
  }
}

/// Between flat matrices, which may be the same.
template <bool Divides = false, class Executor>
void scale_features(Executor& ex, const layer_form& form, const matrix_ref& in,
                    const float* factors, const matrix_ref& out) {
  if (form.has_outputs_first()) {
    for_cells(ex, in.rows, in.columns, scale_feature_cell<true, Divides>{in, factors, out});
  } else {
    for_cells(ex, in.rows, in.columns, scale_feature_cell<false, Divides>{in, factors, out});
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
