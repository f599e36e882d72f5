#pragma once

#include <bit>
#include <cstdint>
#include <utility>

#include "secateur/quant/entropy.hpp"
#include "secateur/quant/observer_state.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Fails unless another observer, or parameters, have the observer's grid and units.
template <class Observer, class Other>
void require_compatible(const char* what, const Observer& own, const Other& other) {
  if (other.grid() != own.grid()) {
    fail("the observer's ", own.grid(), " grid is not the ", other.grid(), " grid of the other ",
         what, "; every field must agree");
  }
  if (!unit_layout(own.unit(), own.units().shape())
           .matches({other.unit(), other.units().shape()})) {
    fail("the observer has units of shape ", own.units().block(), " in a grid ", own.units().grid(),
         " but the other ", what, " has ", other.units().block(), " in ", other.units().grid());
  }
}

template <class Policy>
void check_policy(const Policy& policy, const unit& by) {
  if constexpr (requires { policy.check(); }) {
    policy.check();
  }
  if constexpr (searches<Policy>) {
    const int bins = policy.bins;
    if (bins < 16 || bins > 16384 || !std::has_single_bit(static_cast<unsigned>(bins))) {
      fail("bins is ", bins, " but must be a power of two from 16 to 16384");
    }
    if (!searches_values<Policy> && !by.spans_tensor()) {
      fail(
          "this observer needs a histogram, which only whole_tensor and channels have; "
          "for groups and blocks use min_max, percentile or mse");
    }
  }
}

struct observer_access;

/// The unit when none is given.
inline unit only_unit(const any_grid& grid) {
  if (!grid.standard_unit().spans_tensor()) {
    fail(grid, " has a scale for each group, so give a unit, such as standard_unit(), and a shape");
  }
  return whole_tensor{};
}

}  // namespace detail

template <class Policy, memory_space Space>
class qat_state;

/// Watches batches and chooses quantization parameters by an `observer_policy`. Its memory is fixed
/// when it is made, and it keeps no pointer to a batch. A value: copies are deep.
///
/// Values are read as floats. Those that are not finite are skipped and counted, and those that a
/// mask prunes are ignored. Batches may have any shape with the same units, as for `quant_params`.
template <class Policy, memory_space Space = host>
class observer {
  static_assert(detail::explain_policy<Policy>());

 public:
  using space_type = Space;

  /// `extents` says how many units there are. For activations, `channels{-1}` and `{C}` will do.
  template <executor Executor>
  SECATEUR_INLINE observer(Executor& ex, Policy policy, const any_grid& grid,
                           const secateur::unit& by, const shape& extents)
      : policy_(std::move(policy)),
        grid_(grid),
        layout_(by, extents),
        bytes_(detail::make_buffer<Space>(ex, checked_bytes())) {
    reset(ex);
  }

  /// One scale for the whole of tensors of any shape. An error for MX and NVFP4.
  template <executor Executor>
  SECATEUR_INLINE observer(Executor& ex, Policy policy, const any_grid& grid)
      : observer(ex, std::move(policy), grid, detail::only_unit(grid), {}) {}

  observer(const observer&) = default;
  observer(observer&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  observer& operator=(observer other) noexcept {
    std::swap(policy_, other.policy_);
    std::swap(grid_, other.grid_);
    std::swap(layout_, other.layout_);
    std::swap(batches_, other.batches_);
    std::swap(frozen_, other.frozen_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~observer() = default;

  /// Adds one batch, which may be empty. A frozen observer only checks its shape.
  template <executor Executor, maybe_masked Batch>
  SECATEUR_INLINE void update(Executor& ex, const Batch& batch) {
    if constexpr (detail::require_same_space<Executor, observer, Batch>()) {
      const auto input = detail::as_input(ex.space(), batch);
      const tiling units = layout_.over(input.values.shape());
      if (!frozen_ && input.values.size() > 0) {
        detail::observe(ex, policy_, grid_, held(ex), input, units);
      }
      batches_ += frozen_ ? 0 : 1;
    }
  }

  /// `update` and then `params(ex, out)`. If either fails, neither has happened.
  template <executor Executor, maybe_masked Batch>
  SECATEUR_INLINE void update(Executor& ex, const Batch& batch, quant_params<Space>& out) {
    fit(ex, out, [&] { update(ex, batch); });
  }

  /// Adds what another observer of the same grid and units has seen, even if this one is frozen.
  /// Histograms add exactly; ranges, those of a moving average included, are joined.
  template <executor Executor>
  SECATEUR_INLINE void merge(Executor& ex, const observer& other) {
    if constexpr (detail::require_same_space<Executor, observer>()) {
      using ops = detail::backend<Executor>;
      const detail::statistics own = held(ex);
      const detail::statistics more = other.held(ex);
      detail::require_compatible("observer", *this, other);
      if (own.bins != more.bins) {
        detail::fail("cannot merge a histogram of ", more.bins, " bins into one of ", own.bins);
      }
      ops::for_each(ex, own.units, 4 + own.bins, detail::merge_unit{own, more});
      ops::for_each(ex, 1, 1, detail::add_count{own.non_finite(), more.non_finite()});
      batches_ += other.batches_;
    }
  }

  /// Forgets every batch. A frozen observer stays frozen.
  template <executor Executor>
  SECATEUR_INLINE void reset(Executor& ex) {
    if constexpr (detail::require_same_space<Executor, observer>()) {
      detail::backend<Executor>::clear_buffer(ex, bytes_);
      detail::backend<Executor>::for_each(ex, layout_.count(), 2, detail::clear_ranges{held(ex)});
      batches_ = 0;
    }
  }

  void freeze(bool frozen = true) { frozen_ = frozen; }

  /// The parameters for all that was seen. A unit that had no value but zero gets the smallest
  /// scale. An error before the first `update`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE quant_params<Space> params(Executor& ex) const {
    auto result = detail::params_access::unwritten(ex, grid_, layout_);
    params(ex, result);
    return result;
  }

  /// As above, into parameters of the same grid and units, which keep their address.
  template <executor Executor>
  SECATEUR_INLINE void params(Executor& ex, quant_params<Space>& out) const {
    fit(ex, out, [] {});
  }

  /// The range of one unit's values, or under a `range_policy` the range that it holds.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE value_range range(Executor& ex, std::int64_t index = 0) const {
    if (index < 0 || index >= layout_.count()) {
      detail::fail("the observer has ", layout_.count(), " units, and so no unit ", index);
    }
    return detail::read_value(ex, held(ex).ranges() + index);
  }

  /// How many infinities and NaNs were skipped.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE std::int64_t non_finite(Executor& ex) const {
    return detail::read_value(ex, held(ex).non_finite());
  }

  /// Its views are valid until the observer is assigned to or destroyed.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE observer_state<Space> state(Executor& ex) const {
    observer_state<Space> result = detail::views_of(held(ex), space());
    result.batches = batches_;
    result.non_finite = non_finite(ex);
    result.frozen = frozen_;
    return result;
  }

  /// Checks a saved state and copies it in. If it is refused, nothing changes.
  template <executor Executor>
  SECATEUR_INLINE void restore(Executor& ex, const observer_state<Space>& saved) {
    if constexpr (detail::require_same_space<Executor, observer>()) {
      detail::restore_statistics(ex, saved, held(ex));
      batches_ = saved.batches;
      frozen_ = saved.frozen;
    }
  }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE observer<Policy, typename Executor::space_type> to(
      Executor& ex) const {
    return {*this, detail::copy_to(ex, bytes_)};
  }

  [[nodiscard]] const Policy& policy() const { return policy_; }
  [[nodiscard]] const any_grid& grid() const { return grid_; }
  [[nodiscard]] const secateur::unit& unit() const { return layout_.by; }
  [[nodiscard]] const tiling& units() const { return layout_.units; }
  [[nodiscard]] std::int64_t batches() const { return batches_; }
  [[nodiscard]] bool is_frozen() const { return frozen_; }
  [[nodiscard]] Space space() const { return bytes_.space(); }

 private:
  template <class, memory_space>
  friend class observer;
  friend class qat_state<Policy, Space>;
  friend struct detail::observer_access;

  template <class From>
  observer(const observer<Policy, From>& other, detail::buffer<Space> bytes)
      : policy_(other.policy_),
        grid_(other.grid_),
        layout_(other.layout_),
        batches_(other.batches_),
        frozen_(other.frozen_),
        bytes_(std::move(bytes)) {}

  /// Starts from the ranges of some parameters. A histogram cannot be told from them.
  template <class Executor>
  SECATEUR_INLINE void assume(Executor& ex, const quant_params<Space>& params) {
    if (const detail::statistics own = held(ex); own.bins == 0) {
      detail::backend<Executor>::require_reachable(ex, params.tensor_scale());
      detail::backend<Executor>::for_each(
          ex, own.units, 4, detail::assume_range{own, detail::params_access::table(params)});
    }
  }

  template <class Executor, class Prepare>
  SECATEUR_INLINE void fit(Executor& ex, quant_params<Space>& out, const Prepare& prepare) const {
    if constexpr (detail::require_same_space<Executor, observer>()) {
      detail::require_compatible("set of parameters", *this, out);
      detail::backend<Executor>::require_reachable(ex, out.tensor_scale());
      detail::fit_table(ex, policy_, held(ex), detail::params_access::table(out), [&] {
        prepare();
        if (batches_ == 0) {
          detail::fail("the observer has seen nothing, so it has no parameters; call update first");
        }
      });
    }
  }

  template <class Executor>
  [[nodiscard]] SECATEUR_INLINE detail::statistics held(Executor& ex) const {
    detail::backend<Executor>::require_reachable(ex, bytes_);
    return statistics_at(bytes_.data());
  }

  [[nodiscard]] detail::statistics statistics_at(const void* data) const {
    detail::statistics result{const_cast<void*>(data), layout_.count(), 0, false};
    if constexpr (detail::searches<Policy>) {
      result.chooses = !layout_.by.spans_tensor();
      result.bins = result.chooses ? 0 : policy_.bins;
    }
    return result;
  }

  [[nodiscard]] std::size_t checked_bytes() const {
    detail::check_policy(policy_, layout_.by);
    if (layout_.count() > std::int64_t{1} << 44) {
      detail::fail("an observer has at most 2^44 units, not ", layout_.count());
    }
    return statistics_at(nullptr).bytes();
  }

  Policy policy_;
  any_grid grid_;
  detail::unit_layout layout_;
  std::int64_t batches_ = 0;
  bool frozen_ = false;
  detail::buffer<Space> bytes_;
};

template <executor Executor, class Policy>
observer(Executor&, Policy, const any_grid&) -> observer<Policy, typename Executor::space_type>;
template <executor Executor, class Policy>
observer(Executor&, Policy, const any_grid&, const unit&, const shape&)
    -> observer<Policy, typename Executor::space_type>;

inline namespace SECATEUR_BASELINE {

/// The parameters that an observer would choose from this one tensor.
template <executor Executor, maybe_masked In, class Policy = min_max>
[[nodiscard]] auto choose_params(Executor& ex, const In& in, const any_grid& grid, const unit& by,
                                 Policy policy = {}) {
  const auto input = detail::bound(ex.space(), in);
  observer watcher{ex, std::move(policy), grid, by, input.shape()};
  watcher.update(ex, input);
  return watcher.params(ex);
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
