#pragma once

#include <utility>

#include "secateur/mask/apply.hpp"
#include "secateur/quant/fake_quantize.hpp"
#include "secateur/quant/observer.hpp"

namespace SECATEUR_NAMESPACE {

/// What quantization-aware training keeps for one weight or one stream of activations: an observer,
/// the parameters in use, and two switches. A value: copies are deep.
///
/// Only `forward`, while observing, and the setters change the parameters. `convert(ex, w,
/// state.params())` therefore exports the grid that was trained on, and training can go on.
template <class Policy, memory_space Space = host>
class qat_state {
 public:
  using space_type = Space;
  using observer_type = secateur::observer<Policy, Space>;

  /// Starts with both switches on, and no parameters. The arguments are an observer's.
  template <executor Executor>
  SECATEUR_INLINE qat_state(Executor& ex, Policy policy, const any_grid& grid, const unit& by,
                            const shape& extents = {})
      : observer_(ex, std::move(policy), grid, by, extents),
        params_(detail::params_access::unwritten(ex, grid, {by, extents})) {}
  template <executor Executor>
  SECATEUR_INLINE qat_state(Executor& ex, Policy policy, const any_grid& grid)
      : qat_state(ex, std::move(policy), grid, detail::only_unit(grid)) {}

  /// Resumes on the grid of these parameters, such as those of a `quantized_tensor`. Observing is
  /// off, so the grid stays until it is turned on. Ranges then go on from those of the parameters,
  /// but a histogram starts empty.
  template <executor Executor>
  SECATEUR_INLINE qat_state(Executor& ex, Policy policy, quant_params<Space> params)
      : observer_(ex, std::move(policy), params.grid(), params.unit(), params.units().shape()),
        params_(std::move(params)),
        has_params_(true) {
    observer_.assume(ex, params_);
    set_observing(false);
  }

  qat_state(const qat_state&) = default;
  qat_state(qat_state&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  qat_state& operator=(qat_state other) noexcept {
    std::swap(observer_, other.observer_);
    std::swap(params_, other.params_);
    std::swap(has_params_, other.has_params_);
    std::swap(quantizing_, other.quantizing_);
    return *this;
  }
  ~qat_state() = default;

  /// A training step. While observing, it first takes in the batch and refreshes the parameters.
  /// It then does what `evaluate` does.
  template <executor Executor, maybe_masked In, floating_tensor Out>
  SECATEUR_INLINE void forward(Executor& ex, const In& in, Out&& out) {
    if constexpr (detail::require_same_space<Executor, qat_state, In, Out>()) {
      if (is_observing()) {
        detail::output_for(detail::as_input(ex.space(), in).values, detail::bound(ex.space(), out));
        observer_.update(ex, in, params_);
        has_params_ = true;
      }
      evaluate(ex, in, out);
    }
  }

  /// While quantizing, `fake_quantize` with the parameters as they stand; otherwise a copy, with
  /// pruned elements as +0. It never moves a range.
  template <executor Executor, maybe_masked In, floating_tensor Out>
  SECATEUR_INLINE void evaluate(Executor& ex, const In& in, Out&& out) const {
    if (quantizing_) {
      secateur::fake_quantize(ex, in, params(), out);
    } else {
      detail::copy_kept(ex, detail::as_input(ex.space(), in), detail::bound(ex.space(), out));
    }
  }

  /// The gradient of the input of the latest `forward`. If another `forward` may come first, as for
  /// a shared layer, keep a copy of `params()` and call `fake_quantize_backward`.
  template <executor Executor, maybe_masked In, floating_tensor Gradient, floating_tensor Out>
  SECATEUR_INLINE void backward(Executor& ex, const In& in, const Gradient& gradient,
                                Out&& out) const {
    if (quantizing_) {
      secateur::fake_quantize_backward(ex, in, gradient, params(), out);
    } else {
      const detail::masked_input<Space> input = detail::as_input(ex.space(), in);
      const any_view<Space> incoming = detail::bound(ex.space(), gradient);
      detail::require_like(input.values, "the gradient", incoming);
      detail::copy_kept(ex, detail::masked_input<Space>{incoming, input.kept},
                        detail::bound(ex.space(), out));
    }
  }

  /// Off is the observer's `freeze`. Turn it off to learn the scales.
  void set_observing(bool on) { observer_.freeze(!on); }
  void set_quantizing(bool on) { quantizing_ = on; }
  [[nodiscard]] bool is_observing() const { return !observer_.is_frozen(); }
  [[nodiscard]] bool is_quantizing() const { return quantizing_; }

  /// To save, restore, merge or reset. The parameters follow at the next `forward` or `refresh`.
  [[nodiscard]] observer_type& observer() { return observer_; }
  [[nodiscard]] const observer_type& observer() const { return observer_; }

  /// Takes the observer's parameters now.
  template <executor Executor>
  SECATEUR_INLINE void refresh(Executor& ex) {
    observer_.params(ex, params_);
    has_params_ = true;
  }

  /// Takes parameters of the same grid and units, such as saved ones. The switches stay.
  void set_params(quant_params<Space> params) {
    detail::require_compatible("set of parameters", observer_, params);
    params_ = std::move(params);
    has_params_ = true;
  }

  /// `quant_params::set_learned`, on the parameters in use. An error unless `has_params()`.
  template <executor Executor, floating_tensor Scales>
  SECATEUR_INLINE void set_learned(Executor& ex, const Scales& scales) {
    set_learned(ex, scales, params().zero_points());
  }
  template <executor Executor, floating_tensor Scales, flag_tensor ZeroPoints>
  SECATEUR_INLINE void set_learned(Executor& ex, const Scales& scales,
                                   const ZeroPoints& zero_points) {
    static_cast<void>(params());
    params_.set_learned(ex, scales, zero_points);
  }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE qat_state<Policy, typename Executor::space_type> to(
      Executor& ex) const {
    return {observer_.to(ex), params_.to(ex), *this};
  }

  [[nodiscard]] Space space() const { return observer_.space(); }
  [[nodiscard]] bool has_params() const { return has_params_; }
  /// An error unless `has_params()`.
  [[nodiscard]] const quant_params<Space>& params() const {
    if (!has_params_) {
      detail::fail(
          "the QAT state has observed nothing, so it has no parameters; call forward first");
    }
    return params_;
  }

 private:
  template <class, memory_space>
  friend class qat_state;

  template <class From>
  qat_state(observer_type watcher, quant_params<Space> params, const qat_state<Policy, From>& other)
      : observer_(std::move(watcher)),
        params_(std::move(params)),
        has_params_(other.has_params_),
        quantizing_(other.quantizing_) {}

  observer_type observer_;
  quant_params<Space> params_;
  bool has_params_ = false;
  bool quantizing_ = true;
};

template <executor Executor, class Policy>
qat_state(Executor&, Policy, const any_grid&) -> qat_state<Policy, typename Executor::space_type>;
template <executor Executor, class Policy>
qat_state(Executor&, Policy, const any_grid&, const unit&, const shape& = {})
    -> qat_state<Policy, typename Executor::space_type>;

}  // namespace SECATEUR_NAMESPACE
