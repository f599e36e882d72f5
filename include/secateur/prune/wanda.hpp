#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "secateur/prune/taylor.hpp"

// Wanda (Sun et al., 2024) scores a weight by its magnitude times the norm of the input feature
// that it multiplies.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// NaN for an infinity too, since one in a norm would hide every weight of its feature.
struct finite_square {
  SECATEUR_HD constexpr double operator()(double value) const {
    return value * 0 == 0 ? value * value : value * 0;
  }
};

struct take_root {
  const double* sums;
  float* norms;

  SECATEUR_HD void operator()(std::int64_t i) const {
    norms[i] = saturate_to_float(square_root{}(sums[i]));
  }
};

/// One value for each index of an axis from `first` on, repeated along all other axes. In a
/// stack, those of each index of axis 0 lie `layer_step` further on.
template <class Space>
tensor_view<const float, Space> repeated_over(const tensor_view<const float, Space>& values,
                                              const shape& extents, int axis,
                                              std::int64_t first = 0, std::int64_t layer_step = 0) {
  std::int64_t steps[max_rank] = {layer_step};
  steps[axis] = 1;
  return {values.space(), values.data() + first, extents, strides(leading{steps, extents.rank()})};
}

struct wanda_access;

}  // namespace detail

/// The sum of the squares of each input feature of a layer over batches, in double. It knows
/// nothing of the weight, so layers with the same input can share one. A value: copies are deep.
template <memory_space Space = host>
class wanda_accumulator {
 public:
  using space_type = Space;

  template <executor Executor, detail::integer Count>
  SECATEUR_INLINE wanda_accumulator(Executor& ex, Count features)
      : features_(shape{features}.size()),
        bytes_(detail::make_buffer<Space>(
            ex, static_cast<std::size_t>(features_) * (sizeof(double) + sizeof(float)))) {
    reset(ex);
  }

  wanda_accumulator(const wanda_accumulator&) = default;
  wanda_accumulator(wanda_accumulator&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  wanda_accumulator& operator=(wanda_accumulator other) noexcept {
    std::swap(features_, other.features_);
    std::swap(batches_, other.batches_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~wanda_accumulator() = default;

  /// Adds one batch of the layer's input, with the features along `axis` and samples along all
  /// others. If it holds a NaN or an infinity, throws `nan_error` with the feature as its index,
  /// and adds nothing.
  template <executor Executor, floating_tensor Input>
  SECATEUR_INLINE void update(Executor& ex, const Input& input, int axis = -1) {
    if constexpr (detail::require_same_space<Executor, wanda_accumulator, Input>()) {
      const auto inputs = detail::make_operands(detail::bound(ex.space(), input));
      const shape& extents = inputs.views[0].shape();
      if (extents[detail::resolve_axis(axis, extents)] != features_) {
        detail::fail("the input has shape ", extents, " but must have ", features_,
                     " features on axis ", axis);
      }
      add_batch(ex, inputs, channels{axis});
    }
  }

  /// Adds the batches that another accumulator with as many features has seen.
  template <executor Executor>
  SECATEUR_INLINE void merge(Executor& ex, const wanda_accumulator& other) {
    if constexpr (detail::require_same_space<Executor, wanda_accumulator>()) {
      if (features_ != other.features_) {
        detail::fail("one accumulator has ", features_, " features but the other has ",
                     other.features_);
      }
      add(ex, given{{{other.sums()}}, {}});
      batches_ += other.batches_;
    }
  }

  /// Continues from the `sums()` and `batches()` of an accumulator with as many features. If they
  /// are refused, nothing changes.
  template <executor Executor, floating_tensor Sums = any_view<Space>>
  SECATEUR_INLINE void restore(Executor& ex, const Sums& saved, std::int64_t batches) {
    const any_view<Space> values = detail::bound(ex.space(), saved);
    detail::require_same_shape("the accumulator", shape{features_}, "what was saved",
                               values.shape());
    if (batches < 0) {
      detail::fail("an accumulator cannot have seen ", batches, " batches");
    }
    wanda_accumulator restored(ex, features_);
    restored.add(ex, given{{{values}}, {}});
    std::vector<double> all(static_cast<std::size_t>(features_));
    detail::backend<Executor>::read_bytes(ex, restored.bytes_.data(), all.size() * sizeof(double),
                                          all.data());
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (all[i] < 0 || std::isinf(all[i])) {
        detail::fail("the sum of the squares of feature ", i, " cannot be ", all[i]);
      }
    }
    restored.batches_ = batches;
    *this = std::move(restored);
  }

  /// Forgets every batch.
  template <executor Executor>
  SECATEUR_INLINE void reset(Executor& ex) {
    if constexpr (detail::require_same_space<Executor, wanda_accumulator>()) {
      detail::backend<Executor>::clear_buffer(ex, bytes_);
      batches_ = 0;
    }
  }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE wanda_accumulator<typename Executor::space_type> to(
      Executor& ex) const {
    return {features_, batches_, detail::copy_to(ex, bytes_)};
  }

  [[nodiscard]] std::int64_t features() const { return features_; }
  [[nodiscard]] std::int64_t batches() const { return batches_; }
  [[nodiscard]] Space space() const { return bytes_.space(); }

  /// The sums so far, one for each feature.
  [[nodiscard]] tensor_view<const double, Space> sums() const {
    return {space(), static_cast<const double*>(bytes_.data()), shape{features_}};
  }
  /// Their square roots, up to the largest float.
  [[nodiscard]] tensor_view<const float, Space> norms() const {
    return {space(), reinterpret_cast<const float*>(sums().data() + features_), shape{features_}};
  }

 private:
  template <memory_space>
  friend class wanda_accumulator;
  friend struct detail::wanda_access;
  using given = detail::mapped_field<detail::operands_of<any_view<Space>>, detail::unchanged>;

  wanda_accumulator(std::int64_t features, std::int64_t batches, detail::buffer<Space> bytes)
      : features_(features), batches_(batches), bytes_(std::move(bytes)) {}

  template <class Executor, class Operands>
  SECATEUR_INLINE void add_batch(Executor& ex, const Operands& inputs, const unit& feature) {
    if (const shape& extents = inputs.views[0].shape(); extents.size() > 0) {
      using field = detail::summed_field<Operands, detail::finite_square>;
      add(ex, field{inputs, tiling(extents, feature), {}});
    }
    ++batches_;
  }

  template <class Executor, class Field>
  SECATEUR_INLINE void add(Executor& ex, const Field& field) {
    auto* const totals = static_cast<double*>(bytes_.data());
    detail::backend<Executor>::add_scores(
        ex, field, any_view<Space>(space(), totals, dtype::float64, shape{features_}));
    detail::backend<Executor>::for_each(
        ex, features_, 4, detail::take_root{totals, reinterpret_cast<float*>(totals + features_)});
  }

  std::int64_t features_;
  std::int64_t batches_ = 0;
  detail::buffer<Space> bytes_;  ///< The sums, and then the norms.
};

template <executor Executor, detail::integer Count>
wanda_accumulator(Executor&, Count) -> wanda_accumulator<typename Executor::space_type>;

namespace detail {

struct wanda_access {
  /// `update` for a stack of layers, whose inputs lie along axis 0. Each has its own features.
  template <class Executor, class Space>
  SECATEUR_INLINE static void update(Executor& ex, wanda_accumulator<Space>& to,
                                     const any_view<Space>& input, std::int64_t layers, int axis) {
    const shape& extents = input.shape();
    if (extents.rank() + axis < 2 || extents[0] != layers ||
        extents[extents.rank() + axis] != to.features() / layers) {
      fail("the input has shape ", extents, " but must have the ", layers,
           " layers of the stack on axis 0, then their rows, and ", to.features() / layers,
           " features on axis ", axis);
    }
    std::vector<std::int64_t> block(extents.begin(), extents.end());
    block[0] = block[extents.rank() + axis] = 1;
    to.add_batch(ex, make_operands(input), blocks{shape(block)});
  }
};

}  // namespace detail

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
    return detail::repeated_over(inputs.norms(), extents, axis);
  }
};

template <floating_tensor Weight, class Space>
wanda(Weight&&, const wanda_accumulator<Space>&, int = 1) -> wanda<detail::view_t<Weight>, Space>;

}  // namespace SECATEUR_NAMESPACE
