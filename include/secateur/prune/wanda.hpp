#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include "secateur/prune/taylor.hpp"

// Wanda (Sun et al., 2024) scores a weight by its magnitude times the norm of the input feature
// that it multiplies.

namespace SECATEUR_NAMESPACE {
namespace detail {

struct norm_at {
  const double* sums;

  SECATEUR_HD float operator()(std::int64_t i) const {
    return saturate_to_float(square_root{}(sums[i]));
  }
};

struct by_wanda {
  static constexpr std::string_view name = "wanda";
  static constexpr std::string_view stored_as = name;
  // The weights of one input share a norm, so a row of those would rank as under `level`.
  static constexpr criterion_traits traits{.statistic = statistic_of::inputs,
                                           .units = ranked_units::elements,
                                           .is_signed = false,
                                           .rows_are_outputs = true};

  template <class Space>
  [[nodiscard]] auto measure(const activation_batch<Space>& inputs) const {
    return inputs.sums_of_power(2);
  }

  /// With the norms in the gradient's place it ranks as |w * g| does, and adds no kernel.
  template <class Executor, class Space>
  SECATEUR_INLINE auto operator()(Executor& ex, const criterion_input<Space>& in) const {
    const auto sums = in.statistic().sums().template as<const double>();
    return taylor_fo{in.weight, in.spread(in.computed(ex, sums.shape(), norm_at{sums.data()}))};
  }
};

}  // namespace detail

/// The sum of the squares of each input feature of a layer over batches, in double. It knows
/// nothing of the weight, so layers with the same input can share one. A value: copies are deep.
template <memory_space Space = host>
class wanda_accumulator {
 public:
  using space_type = Space;

  template <executor Executor, detail::integer Count>
  SECATEUR_INLINE wanda_accumulator(Executor& ex, Count features)
      : seen_(ex, shape{features}),
        norms_(detail::make_buffer<Space>(ex, static_cast<std::size_t>(features) * sizeof(float))) {
    detail::backend<Executor>::clear_buffer(ex, norms_);
  }

  wanda_accumulator(const wanda_accumulator&) = default;
  wanda_accumulator(wanda_accumulator&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  wanda_accumulator& operator=(wanda_accumulator other) noexcept {
    std::swap(seen_, other.seen_);
    std::swap(norms_, other.norms_);
    return *this;
  }
  ~wanda_accumulator() = default;

  /// Adds one batch of the layer's input, with the features along `axis` and samples along all
  /// others. If it holds a NaN or an infinity, throws `nan_error` with the feature as its index,
  /// and adds nothing.
  template <executor Executor, floating_tensor Input>
  SECATEUR_INLINE void update(Executor& ex, const Input& input, int axis = -1) {
    if constexpr (detail::require_same_space<Executor, wanda_accumulator, Input>()) {
      const auto values = detail::bound(ex.space(), input);
      const shape& extents = values.shape();
      if (extents[detail::resolve_axis(axis, extents)] != features()) {
        detail::fail("the input has shape ", extents, " but must have ", features(),
                     " features on axis ", axis);
      }
      seen_.add(ex, summed_score{detail::finite_power{2}, channels{axis}, values});
      take_roots(ex);
    }
  }

  /// Adds the batches that another accumulator with as many features has seen.
  template <executor Executor>
  SECATEUR_INLINE void merge(Executor& ex, const wanda_accumulator& other) {
    if constexpr (detail::require_same_space<Executor, wanda_accumulator>()) {
      if (features() != other.features()) {
        detail::fail("one accumulator has ", features(), " features but the other has ",
                     other.features());
      }
      seen_.merge(ex, other.seen_);
      take_roots(ex);
    }
  }

  /// Continues from the `sums()` and `batches()` of an accumulator with as many features. If they
  /// are refused, nothing changes.
  template <executor Executor, floating_tensor Sums = any_view<Space>>
  SECATEUR_INLINE void restore(Executor& ex, const Sums& saved, std::int64_t batches) {
    const any_view<Space> values = detail::bound(ex.space(), saved);
    detail::require_same_shape("the accumulator", seen_.shape(), "what was saved", values.shape());
    wanda_accumulator restored(ex, features());
    restored.seen_.restore(ex, values, batches);
    detail::require_possible(ex, restored.seen_, false);
    restored.take_roots(ex);
    ex.wait();
    *this = std::move(restored);
  }

  /// Forgets every batch.
  template <executor Executor>
  SECATEUR_INLINE void reset(Executor& ex) {
    if constexpr (detail::require_same_space<Executor, wanda_accumulator>()) {
      detail::backend<Executor>::clear_buffer(ex, norms_);
      seen_.reset(ex);
    }
  }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE wanda_accumulator<typename Executor::space_type> to(
      Executor& ex) const {
    return {seen_.to(ex), detail::copy_to(ex, norms_)};
  }

  [[nodiscard]] std::int64_t features() const { return seen_.shape().size(); }
  [[nodiscard]] std::int64_t batches() const { return seen_.batches(); }
  [[nodiscard]] Space space() const { return seen_.space(); }

  /// The sums so far, one for each feature.
  [[nodiscard]] tensor_view<const double, Space> sums() const {
    return seen_.sums().template as<const double>();
  }
  /// Their square roots, up to the largest float.
  [[nodiscard]] tensor_view<const float, Space> norms() const {
    return {space(), static_cast<const float*>(norms_.data()), seen_.shape()};
  }

 private:
  template <memory_space>
  friend class wanda_accumulator;

  wanda_accumulator(statistic<Space> seen, detail::buffer<Space> norms)
      : seen_(std::move(seen)), norms_(std::move(norms)) {}

  template <class Executor>
  SECATEUR_INLINE void take_roots(Executor& ex) {
    using step = detail::store_result<float, detail::norm_at>;
    detail::backend<Executor>::for_each(
        ex, features(), 4,
        step{detail::norm_at{sums().data()}, static_cast<float*>(norms_.data())});
  }

  friend detail::sums_layout layout_of(const wanda_accumulator& own) {
    return {detail::concat(own.features()), "number of features"};
  }

  statistic<Space> seen_;
  detail::buffer<Space> norms_;
};

template <executor Executor, detail::integer Count>
wanda_accumulator(Executor&, Count) -> wanda_accumulator<typename Executor::space_type>;

/// |w| times the norm of its input feature, rounded to float unless the weight is double. The
/// accumulator must outlive the criterion.
///
/// The method ranks the weights of each output: `per_row{s}` or `n_of_m{n, m}`. A weight that is
/// stored as [in, out] has `input_axis` 0, and takes `per_row{s, 1}` or `n_of_m{n, m, 0}`.
template <detail::operand Weight, memory_space Space = typename Weight::space_type>
class wanda : public detail::mapped_criterion<detail::taylor_magnitude, Weight,
                                              tensor_view<const float, Space>> {
 public:
  static constexpr int statistic = 1;

  wanda(const Weight& weight, const wanda_accumulator<Space>& inputs, int input_axis = 1)
      : wanda::mapped_criterion(tiling(weight.shape(), elements{}), {}, weight,
                                norms_for(weight.shape(), inputs, input_axis)) {}
  wanda(const Weight&, const wanda_accumulator<Space>&&, int = 1) = delete;  // give it a name

 private:
  static tensor_view<const float, Space> norms_for(const secateur::shape& extents,
                                                   const wanda_accumulator<Space>& inputs,
                                                   int input_axis) {
    const int axis = detail::resolve_axis(input_axis, extents);
    if (inputs.batches() == 0) {
      detail::fail("wanda: the accumulator has seen no batch; call update first");
    }
    if (extents[axis] != inputs.features()) {
      detail::fail("wanda: the weight has shape ", extents, " but the accumulator's ",
                   inputs.features(), " features must lie along its input axis, ", input_axis);
    }
    std::int64_t steps[max_rank] = {};
    steps[axis] = 1;
    return {inputs.space(), inputs.norms().data(), extents,
            strides(detail::leading{steps, extents.rank()})};
  }
};

template <floating_tensor Weight, class Space>
wanda(Weight&&, const wanda_accumulator<Space>&, int = 1) -> wanda<detail::view_t<Weight>, Space>;

}  // namespace SECATEUR_NAMESPACE
