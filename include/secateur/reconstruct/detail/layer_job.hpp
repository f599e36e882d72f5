#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "secateur/mask/channels.hpp"
#include "secateur/quant/fake_quantize.hpp"
#include "secateur/quant/observer.hpp"
#include "secateur/reconstruct/detail/admm.hpp"
#include "secateur/reconstruct/detail/output_loss.hpp"
#include "secateur/reconstruct/detail/refit.hpp"
#include "secateur/reconstruct/detail/sweep.hpp"
#include "secateur/reconstruct/detail/tokens.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// What a solver holds.
template <class Space>
struct solver_state {
  matrix_ref gram;
  std::optional<matrix_ref> cross;
  std::int64_t tokens;
  gram_cache<Space>* cache;
};

inline namespace SECATEUR_BASELINE {

/// The steps of solving one layer. Only the last writes the weight.
template <class Executor>
class layer_job {
 public:
  using space = typename Executor::space_type;

  layer_job(Executor& ex, linear_algebra<space>& algebra, const solver_state<space>& state,
            const any_view<space>& weight, const layer_goal<space>& goal,
            const solver_options& options)
      : ex_(ex),
        algebra_(algebra),
        state_(state),
        weight_(weight),
        goal_(goal),
        options_(options),
        form_(checked_form()),
        choice_(ex, form_, goal),
        offsets_(offsets_in_rows(weight, form_.flat_columns())),
        dense_(ex, weight, offsets_),
        gram_(ex, algebra, state.gram, *state.cache),
        target_(dense_.ref()),
        flat_(make_flat(ex, form_)) {
    require_finite("weight", dense_);
  }

  reconstruction<space> run() {
    layer_report report = first_report();
    outcome plain = zero_and_round();
    if (report.fell_back != fallback::none) {
      return write_plain(std::move(plain), report);
    }
    const bool is_factored = prepare();
    report.damping = gram_.facts().factor.used.mean;
    report.own_damping = gram_.facts().factor.used.own;
    report.failed_factorisations = gram_.facts().factor.failures;
    if (!is_factored) {
      report.fell_back = fallback::would_not_factor;
      return write_plain(std::move(plain), report);
    }
    const double whole = loss_of(aimed_);
    report.error = report.plain_error = relative(loss_of_plain(plain), whole);
    if (options_.method == correction::none || report.plain_error == 0) {
      return write_plain(std::move(plain), report);
    }
    outcome result = correct();
    const double error = relative(loss_of_values(), whole);
    if (error <= report.plain_error) {
      report.error = error;
      return write_corrected(std::move(result), report);
    }
    report.fell_back = fallback::no_better;
    return write_plain(std::move(plain), report);
  }

 private:
  struct outcome {
    std::optional<mask<space>> kept;
    std::optional<quant_params<space>> params;
  };

  [[nodiscard]] layer_form checked_form() const {
    check_options(options_);
    const layer_form form(weight_.shape(), goal_.output_axis);
    if (form.features != state_.gram.rows) {
      fail("a weight of shape ", form.extents, " with its outputs on axis ", form.output_axis,
           " has ", form.features, " features, but the statistic has ", state_.gram.rows);
    }
    if (goal_.params != nullptr && (goal_.grid || goal_.per)) {
      fail("a goal takes either parameters or a grid with its unit, not both");
    }
    if (goal_.per && !goal_.grid) {
      fail("a goal with a unit for scales needs a grid");
    }
    if (goal_.residual) {
      require_same_shape("the residual", goal_.residual->shape(), "outputs by features",
                         shape{form.outputs, form.features});
    }
    return form;
  }

  void require_finite(const char* name, const float_matrix<space>& values) const {
    if (const std::int64_t index = first_non_finite(ex_, values.ref()); index >= 0) {
      detail::raise(nan_error(
          error(concat("the ", name, " at index ", index, " is NaN, or infinite as a float")), 0,
          index));
    }
  }

  [[nodiscard]] bool has_grid() const { return goal_.grid || goal_.params != nullptr; }
  [[nodiscard]] bool has_few_tokens() const {
    return state_.tokens < form_.features - gram_.facts().dead_inputs;
  }
  [[nodiscard]] any_view<space> tensor(const matrix_ref& flat) const {
    return form_.as_tensor(ex_.space(), flat);
  }
  [[nodiscard]] owned_matrix<space> panel() const {
    return make_panel(ex_, form_.features, form_.lanes());
  }
  void to_panel(const matrix_ref& flat, const matrix_ref& out) const {
    flat_to_panel(ex_, form_, flat, gram_.positions(), out);
  }
  void to_flat(const matrix_ref& in, const matrix_ref& flat) const {
    panel_to_flat(ex_, form_, in, gram_.positions(), flat);
  }
  /// Overwrites `flat_`.
  [[nodiscard]] owned_matrix<space> panel_of(const mask_view<space>& bits) const {
    owned_matrix<space> flags = panel();
    secateur::to_tensor(ex_, bits, tensor(flat_));
    to_panel(flat_, flags);
    return flags;
  }

  [[nodiscard]] layer_report first_report() const {
    layer_report report;
    report.tokens = state_.tokens;
    report.dead_inputs = gram_.facts().dead_inputs;
    report.fell_back = gram_.facts().flaw;
    report.few_tokens = report.fell_back == fallback::none && has_few_tokens();
    return report;
  }

  [[nodiscard]] quant_params<space> range_params(const any_view<space>& values,
                                                 const std::optional<mask<space>>& kept) const {
    if (goal_.params != nullptr) {
      static_cast<void>(goal_.params->view(form_.extents));
      return *goal_.params;
    }
    const unit per = goal_.per.value_or(form_.usual_scales(*goal_.grid));
    return kept ? secateur::choose_params(ex_, masked<space>{values, *kept}, *goal_.grid, per)
                : secateur::choose_params(ex_, values, *goal_.grid, per);
  }

  [[nodiscard]] outcome zero_and_round() const {
    outcome plain;
    if (choice_.prunes()) {
      scale_features(ex_, form_, dense_.ref(), gram_.norms(damping_shares{}).data(), flat_);
      plain.kept = choice_.choose(flat_);
    }
    if (has_grid()) {
      plain.params = range_params(weight_, plain.kept);
    }
    return plain;
  }

  /// Factors, aims, and runs ADMM. False if something would not factor.
  [[nodiscard]] bool prepare() {
    const bool by_admm = choice_.prunes() && (options_.method == correction::best ||
                                              options_.method == correction::admm);
    trades_ = options_.method == correction::sweep ? choice_.free_trades() : std::nullopt;
    if (choice_.prunes() && !choice_.has_budget()) {
      fixed_ = mask<space>(ex_, *goal_.within);
    }
    if (!factor()) {
      return false;
    }
    aimed_ = panel();
    sums_ = panel();
    to_panel(dense_.ref(), aimed_);
    if (options_.aim > 0 && (state_.cross || goal_.residual) && !aim()) {
      return false;
    }
    if (by_admm && !removes_features_) {
      const gram_inverse<space>* const inverse = gram_.inverse(options_.admm_penalty);
      if (inverse == nullptr) {
        return false;
      }
      pruned_ = make_flat(ex_, form_);
      fixed_ = prune_by_admm(ex_, algebra_, form_, *inverse, choice_, options_.admm_steps, target_,
                             pruned_);
    } else if (choice_.has_budget() && options_.method == correction::sweep) {
      scale_features(ex_, form_, target_, gram_.pivots().data(), flat_);
      fixed_ = choice_.choose(flat_);
    }
    if (choice_.has_budget() && fixed_ && !trades_ && !removed_features().empty()) {
      if (!factor()) {
        return false;
      }
      to_panel(target_, aimed_);
    }
    values_ = panel();
    errors_ = panel();
    return true;
  }

  /// If the mask prunes some features from every output, and nothing else, which those are.
  [[nodiscard]] std::vector<bool> removed_features() const {
    const mask_view<space> bits(ex_.space(), fixed_->view().data(), fixed_->view().byte_count(),
                                shape{form_.flat_rows(), form_.flat_columns()});
    const std::int64_t kept = secateur::count_kept(ex_, bits);
    if (kept % form_.outputs != 0 || kept == bits.size()) {
      return {};
    }
    const std::vector<std::int64_t> left =
        secateur::kept_channels(ex_, bits, channels{form_.has_outputs_first() ? 1 : 0});
    if (std::ssize(left) * form_.outputs != kept) {
      return {};
    }
    std::vector<bool> is_removed(static_cast<std::size_t>(form_.features), true);
    for (const std::int64_t feature : left) {
      is_removed[static_cast<std::size_t>(feature)] = false;
    }
    return is_removed;
  }

  /// With removed features first in the order, the sweep is their exact least-squares refit.
  [[nodiscard]] bool factor() {
    const std::vector<bool> is_removed = fixed_ ? removed_features() : std::vector<bool>{};
    removes_features_ = !is_removed.empty();
    order_ = order_features(
        trades_.value_or(form_.single_features()),
        options_.activation_order ? std::span(gram_.facts().diagonal) : std::span<const float>{},
        is_removed);
    damping_shares asked{options_.damping, options_.own_damping};
    if (has_few_tokens()) {
      asked = damping_shares{std::max(asked.mean, 0.01), std::max(asked.own, 0.1)};
    }
    return gram_.factor(order_.features, asked);
  }

  /// The dense weights that best give W x + r from the inputs as they now are: W + B (H + D)^-1,
  /// where B is W times the cross term, plus the residual's sums. False if those overflowed.
  [[nodiscard]] bool aim() {
    const layer_form by_outputs(shape{form_.outputs, form_.features}, 0);
    const matrix_ref wanted{flat_.ref().data, form_.outputs, form_.features, form_.features, 1};
    if (goal_.residual) {
      const float_matrix<space> given(ex_, *goal_.residual,
                                      offsets_in_rows(*goal_.residual, form_.features));
      require_finite("residual", given);
      copy_rows(ex_, given.ref(), row_map{}, wanted, row_map{});
    }
    if (state_.cross) {
      algebra_.multiply(1, form_.by_outputs(dense_.ref()), *state_.cross, goal_.residual ? 1 : 0,
                        wanted);
    }
    flat_to_panel(ex_, by_outputs, wanted, gram_.positions(), sums_);
    algebra_.solve(gram_.lower(), false, sums_);
    algebra_.solve(gram_.lower(), true, sums_);
    add_matrices(ex_, aimed_, static_cast<float>(options_.aim) * gram_.facts().scale, sums_,
                 aimed_);
    moved_ = make_flat(ex_, form_);
    target_ = moved_;
    to_flat(aimed_, target_);
    return first_non_finite(ex_, target_) < 0;
  }

  /// Leaves the weights in `values_`.
  [[nodiscard]] outcome correct() {
    outcome result{fixed_, std::nullopt};
    const owned_matrix<space> kept = fixed_ ? panel_of(fixed_->view()) : owned_matrix<space>{};
    const owned_matrix<space> allowed =
        trades_ && goal_.within ? panel_of(*goal_.within) : owned_matrix<space>{};
    sweep_panels panels{aimed_, values_, errors_, sums_, kept, trades_.has_value(), allowed};
    matrix_ref start = target_;

    const bool is_refitted = pruned_.is_allocated() && !removes_features_;
    if (is_refitted) {
      to_panel(pruned_, values_);
      if (options_.refit_steps > 0) {
        refit(ex_, gram_, options_.refit_steps, aimed_, kept, values_, errors_, sums_);
      }
      if (!has_grid()) {
        return result;
      }
    } else if (removes_features_ && has_grid()) {
      sweep_all(panels);
    }
    if (has_grid() && (is_refitted || removes_features_)) {
      // Under the mask, the loss is that against the refit and a constant.
      panels.start = values_;
      to_flat(values_, flat_);
      start = flat_;
    }

    std::optional<panel_scales<Executor>> scales;
    if (has_grid()) {
      result.params = range_params(tensor(start), fixed_);
      scales.emplace(ex_, form_, order_.features, *result.params);
      if (goal_.params == nullptr) {
        search_scales(*scales, panels);
      }
      panels.rounding = scales->rounding();
      panels.groups = scales->groups();
    }
    sweep_all(panels);
    is_loss_known_ = panels.start.data == aimed_.ref().data && size_of(weight_.dtype()) > 2;
    if (trades_) {
      to_flat(kept, flat_);
      result.kept = secateur::to_mask(ex_, tensor(flat_));
    }
    if (has_grid() && options_.polish_passes > 0) {
      is_loss_known_ = false;
      add_matrices(ex_, aimed_, -1, values_, errors_);
      for (int pass = 0; pass < options_.polish_passes; ++pass) {
        polish(ex_, algebra_, gram_, panels, aimed_, errors_);
      }
    }
    return result;
  }

  void search_scales(panel_scales<Executor>& scales, const sweep_panels& panels) const {
    matrix_ref weights = panels.start.data == aimed_.ref().data ? aimed_.ref() : values_.ref();
    if (panels.kept.data != nullptr) {
      for_cells(ex_, weights.rows, weights.columns, product_cell{weights, panels.kept, errors_});
      weights = errors_;
    }
    scales.search(gram_.lower(), weights, options_.scale_candidates);
  }

  void sweep_all(const sweep_panels& panels) const {
    set_to_zero(ex_, sums_);
    sweep(ex_, algebra_, gram_.lower(), order_.blocks, panels, form_.lanes());
  }

  /// Overwrites `sums_`.
  [[nodiscard]] double loss_of(const matrix_ref& change) const {
    gram_.times_upper(change, sums_);
    return output_loss(ex_, gram_, change, sums_);
  }

  [[nodiscard]] double loss_of_values() const {
    if (is_loss_known_) {
      return output_loss(ex_, gram_, errors_, sums_);
    }
    find_stored_errors(ex_, weight_.dtype(), aimed_, values_, errors_);
    return loss_of(errors_);
  }

  [[nodiscard]] double loss_of_plain(const outcome& plain) const {
    matrix_ref weights = dense_.ref();
    if (plain.kept) {
      secateur::apply(ex_, *plain.kept, tensor(weights), tensor(flat_));
      weights = flat_;
    }
    if (plain.params) {
      secateur::fake_quantize(ex_, tensor(weights), *plain.params, tensor(flat_));
      weights = flat_;
    }
    to_panel(weights, values_);
    return loss_of_values();
  }

  static double relative(double loss, double whole) {
    return loss == 0 ? 0 : std::sqrt(loss / whole);
  }

  reconstruction<space> write_plain(outcome plain, const layer_report& report) const {
    reconstruction<space> result{std::move(plain.kept), std::nullopt, report};
    const any_view<space> dense = tensor(dense_.ref());
    if (plain.params && result.kept) {
      result.quantized.emplace(ex_, masked<space>{dense, *result.kept}, std::move(*plain.params));
    } else if (plain.params) {
      result.quantized.emplace(ex_, dense, std::move(*plain.params));
    }
    ex_.wait();
    if (result.quantized) {
      secateur::dequantize(ex_, *result.quantized, weight_);
    } else if (result.kept) {
      secateur::apply(ex_, *result.kept, weight_);
    }
    ex_.wait();
    return result;
  }

  reconstruction<space> write_corrected(outcome corrected, const layer_report& report) const {
    reconstruction<space> result{std::move(corrected.kept), std::nullopt, report};
    to_flat(values_, flat_);
    if (corrected.params) {
      result.quantized.emplace(ex_, tensor(flat_), std::move(*corrected.params));
      ex_.wait();
      secateur::dequantize(ex_, *result.quantized, weight_);
    } else {
      exchange_elements(ex_, weight_.writable_data(), weight_.dtype(), offsets_, flat_);
    }
    ex_.wait();
    return result;
  }

  Executor& ex_;
  linear_algebra<space>& algebra_;
  solver_state<space> state_;
  any_view<space> weight_;
  const layer_goal<space>& goal_;
  solver_options options_;
  layer_form form_;
  mask_choice<Executor> choice_;
  matrix_offsets offsets_;
  float_matrix<space> dense_;
  damped_gram<Executor> gram_;

  sweep_order order_;
  std::optional<feature_runs> trades_;
  /// The mask that the sweep starts from.
  std::optional<mask<space>> fixed_;
  bool removes_features_ = false;
  /// Whether `errors_` and `sums_` are d and L'd for the weights as they will be stored.
  bool is_loss_known_ = false;

  // Flat matrices. The target is the dense weight, or `moved_` if there is an aim.
  matrix_ref target_;
  owned_matrix<space> flat_;
  owned_matrix<space> moved_;
  owned_matrix<space> pruned_;

  // Panels. The first is the target.
  owned_matrix<space> aimed_;
  owned_matrix<space> values_;
  owned_matrix<space> errors_;
  owned_matrix<space> sums_;
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
