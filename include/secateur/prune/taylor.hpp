#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>
#include <variant>

#include "secateur/core/buffer.hpp"
#include "secateur/core/executor.hpp"
#include "secateur/prune/criteria.hpp"

namespace SECATEUR_NAMESPACE {

/// How one batch's products w * g become the score of a unit. For single elements both agree.
enum class taylor_form : std::uint8_t {
  sum_of_squares,  ///< The sum of (w * g)^2 over the unit.
  square_of_sum,   ///< The square of the sum of w * g over the unit.
};

namespace detail {

/// The first-order change in the loss when a weight is removed (Molchanov et al., 2019).
struct taylor_change {
  template <class Real>
  SECATEUR_HD constexpr Real operator()(Real weight, Real gradient) const {
    return weight * gradient;
  }
};

/// Ranks as the square does, over twice the range of exponents.
struct taylor_magnitude {
  template <class Real>
  SECATEUR_HD constexpr Real operator()(Real weight, Real gradient) const {
    return magnitude{}(taylor_change{}(weight, gradient));
  }
};

struct taylor_term {
  SECATEUR_HD constexpr double operator()(double weight, double gradient) const {
    return square{}(taylor_change{}(weight, gradient));
  }
};

template <class Operands>
using taylor_field = std::variant<mapped_field<Operands, taylor_magnitude, square>,
                                  summed_field<Operands, taylor_term>,
                                  summed_field<Operands, taylor_change, square>>;

template <class Operands>
taylor_field<Operands> make_taylor_field(const Operands& inputs, const tiling& units,
                                         taylor_form form) {
  if (units.is_by_elements()) {
    return mapped_field<Operands, taylor_magnitude, square>{inputs, {}};
  }
  if (form == taylor_form::sum_of_squares) {
    return summed_field<Operands, taylor_term>{inputs, units, {}};
  }
  return summed_field<Operands, taylor_change, square>{inputs, units, {}};
}

struct accumulator_access;

}  // namespace detail

/// Taylor-FO scores summed over batches: one float for each element, or one double for each larger
/// unit. It needs no optimizer and keeps no pointer to the weights. A value: copies are deep.
template <memory_space Space = host>
class taylor_accumulator {
 public:
  using space_type = Space;

  template <executor Executor>
  SECATEUR_INLINE taylor_accumulator(Executor& ex, const secateur::shape& weight,
                                     const unit& by = elements{},
                                     taylor_form form = taylor_form::sum_of_squares)
      : taylor_accumulator(ex, tiling(weight, by), form) {}

  taylor_accumulator(const taylor_accumulator&) = default;
  taylor_accumulator(taylor_accumulator&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  taylor_accumulator& operator=(taylor_accumulator other) noexcept {
    std::swap(units_, other.units_);
    std::swap(form_, other.form_);
    std::swap(batches_, other.batches_);
    std::swap(sums_, other.sums_);
    return *this;
  }
  ~taylor_accumulator() = default;

  /// Adds one batch. If any of its scores is NaN, throws `nan_error` and adds nothing.
  template <executor Executor, floating_tensor Weight, floating_tensor Gradient>
  SECATEUR_INLINE void update(Executor& ex, const Weight& weight, const Gradient& gradient) {
    if constexpr (detail::require_same_space<Executor, taylor_accumulator, Weight, Gradient>()) {
      const auto values = detail::bound(ex.space(), weight);
      detail::require_same_shape("the accumulator", shape(), "the weight", values.shape());
      const auto inputs = detail::make_operands(values, detail::bound(ex.space(), gradient));
      detail::backend<Executor>::add_scores(ex, detail::make_taylor_field(inputs, units_, form_),
                                            writable_sums());
      ++batches_;
    }
  }

  /// Adds the batches that another accumulator of the same shape, unit and form has seen.
  template <executor Executor>
  SECATEUR_INLINE void merge(Executor& ex, const taylor_accumulator& other) {
    if constexpr (detail::require_same_space<Executor, taylor_accumulator>()) {
      detail::require_same_shape("one accumulator", shape(), "the other", other.shape());
      detail::require_same_shape("one accumulator's unit", units_.block(), "the other's",
                                 other.units_.block());
      if (form_ != other.form_ && !units_.is_by_elements()) {
        detail::fail("cannot merge a sum_of_squares accumulator with a square_of_sum one");
      }
      add(ex, other.sums());
      batches_ += other.batches_;
    }
  }

  /// Continues from the `sums()` and `batches()` of an accumulator with the same units. If they are
  /// refused, nothing changes.
  template <executor Executor, floating_tensor Sums = any_view<Space>>
  SECATEUR_INLINE void restore(Executor& ex, const Sums& saved, std::int64_t batches) {
    const any_view<Space> sums = detail::bound(ex.space(), saved);
    detail::require_one_per_unit(sums.shape(), units_, "saved sums");
    if (batches < 0) {
      detail::fail("an accumulator cannot have seen ", batches, " batches");
    }
    taylor_accumulator restored(ex, units_, form_);
    restored.add(ex, sums);
    ex.wait();
    restored.batches_ = batches;
    *this = std::move(restored);
  }

  /// Forgets every batch.
  template <executor Executor>
  SECATEUR_INLINE void reset(Executor& ex) {
    if constexpr (detail::require_same_space<Executor, taylor_accumulator>()) {
      detail::backend<Executor>::clear_buffer(ex, sums_);
      batches_ = 0;
    }
  }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE taylor_accumulator<typename Executor::space_type> to(
      Executor& ex) const {
    return {*this, detail::copy_to(ex, sums_)};
  }

  [[nodiscard]] const secateur::shape& shape() const { return units_.shape(); }
  [[nodiscard]] const tiling& units() const { return units_; }
  [[nodiscard]] Space space() const { return sums_.space(); }
  [[nodiscard]] taylor_form form() const { return form_; }
  [[nodiscard]] std::int64_t batches() const { return batches_; }

  /// The scores so far, read-only, in the shape of `units().grid()`.
  [[nodiscard]] any_view<Space> sums() const {
    return {sums_.space(), sums_.data(), sum_type(), units_.grid()};
  }

 private:
  friend struct detail::accumulator_access;
  template <memory_space>
  friend class taylor_accumulator;

  template <class From>
  taylor_accumulator(const taylor_accumulator<From>& other, detail::buffer<Space> sums)
      : units_(other.units_),
        form_(other.form_),
        batches_(other.batches_),
        sums_(std::move(sums)) {}

  template <executor Executor>
  SECATEUR_INLINE taylor_accumulator(Executor& ex, const tiling& units, taylor_form form)
      : units_(units),
        form_(form),
        sums_(detail::make_buffer<Space>(
            ex, static_cast<std::size_t>(units_.grid().size() * size_of(sum_type())))) {
    reset(ex);
  }

  template <class Executor>
  SECATEUR_INLINE void add(Executor& ex, const any_view<Space>& sums) {
    using field = detail::mapped_field<detail::operands_of<any_view<Space>>, detail::unchanged>;
    detail::backend<Executor>::add_scores(ex, field{{{sums}}, {}}, writable_sums());
  }

  [[nodiscard]] dtype sum_type() const {
    return units_.is_by_elements() ? dtype::float32 : dtype::float64;
  }
  any_view<Space> writable_sums() {
    return {sums_.space(), sums_.data(), sum_type(), units_.grid()};
  }

  tiling units_;
  taylor_form form_;
  std::int64_t batches_ = 0;
  detail::buffer<Space> sums_;
};

template <executor Executor>
taylor_accumulator(Executor&, const shape&, const unit& = {}, taylor_form = {})
    -> taylor_accumulator<typename Executor::space_type>;

namespace detail {

struct accumulator_access {
  /// `update`, with the elements that `bits` has as pruned read as 0.
  template <class Executor, class Space>
  SECATEUR_INLINE static void update(Executor& ex, taylor_accumulator<Space>& to,
                                     const any_view<Space>& weight, const any_view<Space>& gradient,
                                     const selection_bits& bits) {
    const auto field = make_taylor_field(make_operands(weight, gradient), to.units_, to.form_);
    backend<Executor>::add_scores(ex, field, to.writable_sums(), bits);
    ++to.batches_;
  }
};

}  // namespace detail

/// First-order Taylor importance from one gradient. A single element scores the square of
/// |w * g|, with that product rounded to float unless an input is double.
template <class Weight, class Gradient = Weight>
class taylor_fo
    : public detail::criterion_base<typename detail::leading_space<Weight, Gradient>::type,
                                    detail::taylor_field<detail::operands_of<Weight, Gradient>>> {
 public:
  static constexpr int statistic = 1;

  // The guide below deduces the views, where this would deduce foreign types.
  taylor_fo(const std::type_identity_t<Weight>& weight,
            const std::type_identity_t<Gradient>& gradient, const unit& by = elements{},
            taylor_form form = taylor_form::sum_of_squares)
      : taylor_fo::criterion_base(tiling(weight.shape(), by),
                                  detail::make_taylor_field(detail::make_operands(weight, gradient),
                                                            tiling(weight.shape(), by), form)) {}
};

/// First-order Taylor importance from an accumulator, which must outlive the criterion.
template <class Space>
class taylor_fo<taylor_accumulator<Space>>
    : public detail::mapped_criterion<detail::unchanged, any_view<Space>> {
 public:
  static constexpr int statistic = 0;

  explicit taylor_fo(const taylor_accumulator<Space>& accumulator)
      : taylor_fo::mapped_criterion(accumulator.units(), {}, accumulator.sums()) {
    if (accumulator.batches() == 0) {
      detail::fail("taylor_fo: the accumulator has seen no batch; call update first");
    }
  }
  explicit taylor_fo(const taylor_accumulator<Space>&&) = delete;  // give it a name
};

template <floating_tensor Weight, floating_tensor Gradient>
taylor_fo(Weight&&, Gradient&&, const unit& = {}, taylor_form = {})
    -> taylor_fo<detail::view_t<Weight>, detail::view_t<Gradient>>;
template <class Space>
taylor_fo(const taylor_accumulator<Space>&) -> taylor_fo<taylor_accumulator<Space>>;

}  // namespace SECATEUR_NAMESPACE
