#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

#include "secateur/prune/definition.hpp"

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

template <>
inline constexpr bool squares_product<taylor_term> = true;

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
      : units_(weight, by), form_(form), seen_(ex, units_.grid(), detail::sum_type(units_)) {}

  taylor_accumulator(const taylor_accumulator&) = default;
  taylor_accumulator(taylor_accumulator&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  taylor_accumulator& operator=(taylor_accumulator other) noexcept {
    std::swap(units_, other.units_);
    std::swap(form_, other.form_);
    std::swap(seen_, other.seen_);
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
      const auto field = detail::make_taylor_field(inputs, units_, form_);
      seen_.add(ex,
                detail::criterion_base<Space, std::remove_const_t<decltype(field)>>(units_, field));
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
      seen_.merge(ex, other.seen_);
    }
  }

  /// Continues from the `sums()` and `batches()` of an accumulator with the same units. If they are
  /// refused, nothing changes.
  template <executor Executor, floating_tensor Sums = any_view<Space>>
  SECATEUR_INLINE void restore(Executor& ex, const Sums& saved, std::int64_t batches) {
    seen_.restore(ex, saved, batches);
  }

  /// Forgets every batch.
  template <executor Executor>
  SECATEUR_INLINE void reset(Executor& ex) {
    seen_.reset(ex);
  }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE taylor_accumulator<typename Executor::space_type> to(
      Executor& ex) const {
    return {units_, form_, seen_.to(ex)};
  }

  [[nodiscard]] const secateur::shape& shape() const { return units_.shape(); }
  [[nodiscard]] const tiling& units() const { return units_; }
  [[nodiscard]] Space space() const { return seen_.space(); }
  [[nodiscard]] taylor_form form() const { return form_; }
  [[nodiscard]] std::int64_t batches() const { return seen_.batches(); }

  /// The scores so far, read-only, in the shape of `units().grid()`.
  [[nodiscard]] any_view<Space> sums() const { return seen_.sums(); }

 private:
  template <memory_space>
  friend class taylor_accumulator;

  taylor_accumulator(const tiling& units, taylor_form form, statistic<Space> seen)
      : units_(units), form_(form), seen_(std::move(seen)) {}

  friend detail::sums_layout layout_of(const taylor_accumulator& own) {
    return {detail::concat(own.shape(), own.units_.block(), static_cast<int>(own.form_)),
            "shape, units and form"};
  }

  tiling units_;
  taylor_form form_;
  statistic<Space> seen_;
};

template <executor Executor>
taylor_accumulator(Executor&, const shape&, const unit& = {}, taylor_form = {})
    -> taylor_accumulator<typename Executor::space_type>;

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

namespace detail {

template <taylor_form Form>
struct by_taylor_form {
  static constexpr std::string_view stored_as = "taylor";
  static constexpr criterion_traits traits{
      .statistic = statistic_of::gradients,
      .shards = Form == taylor_form::sum_of_squares ? over_shards::sum : over_shards::whole_units,
      .reads_gradient = true};

  template <class Space>
  [[nodiscard]] auto measure(const criterion_input<Space>& in) const {
    return taylor_fo{in.weight, in.gradient(), in.unit, Form};
  }

  template <class Space>
  auto operator()(const criterion_input<Space>& in) const {
    return in.ranking_by(in.statistic().sums());
  }
};

struct by_taylor : by_taylor_form<taylor_form::sum_of_squares> {
  static constexpr std::string_view name = "taylor";
};

struct by_taylor_square_of_sum : by_taylor_form<taylor_form::square_of_sum> {
  static constexpr std::string_view name = "taylor_square_of_sum";
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
