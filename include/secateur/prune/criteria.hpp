#pragma once

#include <cmath>
#include <type_traits>
#include <utility>

#include "secateur/prune/functors.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

struct square {
  SECATEUR_HD constexpr double operator()(double value) const { return value * value; }
};

template <>
inline constexpr bool squares_product<square> = true;

struct square_root {
  SECATEUR_HD double operator()(double value) const { return std::sqrt(value); }
};

/// What every criterion is: a tiling, and a field that scores its units.
template <class Space, class Field>
class criterion_base {
 public:
  using space_type = Space;
  /// Which of the field's operands is a statistic that must not be all zero, if any is.
  static constexpr int statistic = -1;
  /// Whether its type shows that every unit is an element, so that no code for others is built.
  static constexpr bool by_elements = false;

  criterion_base(const tiling& units, Field field) : units_(units), field_(std::move(field)) {}

  /// The shape of the weight, and so of its mask.
  [[nodiscard]] const secateur::shape& shape() const { return units_.shape(); }
  /// The units that compete. `units().grid()` is the shape of the scores.
  [[nodiscard]] const tiling& units() const { return units_; }

 private:
  template <class S, class F>
  friend const F& field_of(const criterion_base<S, F>& criterion);

  tiling units_;
  Field field_;
};

template <class Space, class Field>
const Field& field_of(const criterion_base<Space, Field>& criterion) {
  return criterion.field_;
}

/// A criterion as a call in `space` takes it. An error if it holds `any_tensor`s that are
/// elsewhere.
template <class Target, class Space, class Field>
decltype(auto) bound_criterion([[maybe_unused]] Target space,
                               const criterion_base<Space, Field>& by) {
  if constexpr (memory_space<Space>) {
    return by;
  } else {
    auto field = bound_field(space, field_of(by));
    return criterion_base<Target, decltype(field)>(by.units(), std::move(field));
  }
}

template <class Rank, class First, class... Rest>
class mapped_criterion : public criterion_base<typename leading_space<First, Rest...>::type,
                                               mapped_field<operands_of<First, Rest...>, Rank>> {
 protected:
  mapped_criterion(const tiling& units, Rank rank, const First& first, const Rest&... rest)
      : mapped_criterion::criterion_base(units, {make_operands(first, rest...), std::move(rank)}) {}
};

template <class Term, class Finish, class First, class... Rest>
class summed_criterion
    : public criterion_base<typename leading_space<First, Rest...>::type,
                            summed_field<operands_of<First, Rest...>, Term, Finish>> {
 protected:
  summed_criterion(const unit& by, Term term, const First& first, const Rest&... rest)
      : summed_criterion::criterion_base(
            tiling(first.shape(), by),
            {make_operands(first, rest...), tiling(first.shape(), by), std::move(term)}) {}
};

}  // namespace detail

/// Says what matters: one score for each unit of a weight, of which the lowest are pruned first.
/// A criterion holds views, and reads them afresh in each call. Any `floating_tensor` gives one,
/// except a temporary that may own its data.
template <class T>
concept criterion = requires(const T& value) { detail::field_of(value); };

namespace detail {

template <class T>
constexpr bool require_criterion() {
  static_assert(criterion<T>,
                "secateur: this is no criterion; give level{w}, l1{w} or another, or put a functor "
                "in score{functor, w}");
  return criterion<T>;
}

}  // namespace detail

/// |w| for each element.
template <detail::operand Weight>
class level : public detail::mapped_criterion<detail::magnitude, Weight> {
 public:
  static constexpr bool by_elements = true;

  explicit level(const Weight& weight)
      : level::mapped_criterion(tiling(weight.shape(), elements{}), {}, weight) {}
};

/// The sum of |w| over each unit.
template <detail::operand Weight>
class l1 : public detail::summed_criterion<detail::magnitude, detail::unchanged, Weight> {
 public:
  explicit l1(const Weight& weight, const unit& by = channels{})
      : l1::summed_criterion(by, {}, weight) {}
};

/// The Euclidean norm of each unit.
template <detail::operand Weight>
class l2 : public detail::summed_criterion<detail::square, detail::square_root, Weight> {
 public:
  explicit l2(const Weight& weight, const unit& by = channels{})
      : l2::summed_criterion(by, {}, weight) {}
};

/// The sum of each channel's Euclidean distances to all channels, so that those nearest the
/// geometric median go first (He et al., 2019). Time grows with the square of the channel count.
template <detail::operand Weight>
class fpgm : public detail::criterion_base<typename Weight::space_type,
                                           detail::distance_field<typename Weight::space_type>> {
 public:
  explicit fpgm(const Weight& weight, channels along = {})
      : fpgm::criterion_base(tiling(weight.shape(), along),
                             {weight, detail::split_at(weight.shape(), along.axis)}) {}
};

/// Scores that the caller has computed. They rank by signed value, not by magnitude.
template <detail::operand Scores>
class given_scores : public detail::mapped_criterion<detail::unchanged, Scores> {
 public:
  /// One score for each element of a weight of the same shape.
  explicit given_scores(const Scores& scores) : given_scores(scores, scores.shape(), elements{}) {}

  /// One score for each unit of a weight of shape `weight`.
  given_scores(const Scores& scores, const shape& weight, const unit& by)
      : given_scores::mapped_criterion(tiling(weight, by), {}, scores) {
    detail::require_one_per_unit(scores.shape(), this->units());
  }
};

/// `function(w, others...)` for each element, computed in the pass that selects.
///
/// The arguments are float, or double if any tensor is. A float result ranks as float, any other
/// as double. The function is called from many threads, and may be called twice for an element, so
/// it must give the same result each time.
template <class Function, detail::operand Weight, detail::operand... Others>
class score : public detail::mapped_criterion<detail::checked_rank<Function, Weight, Others...>,
                                              Weight, Others...> {
 public:
  static constexpr bool by_elements = true;

  score(Function function, const Weight& weight, const Others&... others)
      : score::mapped_criterion(tiling(weight.shape(), elements{}), std::move(function), weight,
                                others...) {}
};

/// The sum of `term(w, others...)` over each unit. As for `score`, but all arithmetic is double.
template <class Term, detail::operand Weight, detail::operand... Others>
class summed_score
    : public detail::summed_criterion<detail::checked_functor<Term, double, Weight, Others...>,
                                      detail::unchanged, Weight, Others...> {
 public:
  summed_score(Term term, const unit& by, const Weight& weight, const Others&... others)
      : summed_score::summed_criterion(by, std::move(term), weight, others...) {}
};

template <floating_tensor Weight>
level(Weight&&) -> level<detail::view_t<Weight>>;
template <floating_tensor Weight>
l1(Weight&&, const unit& = {}) -> l1<detail::view_t<Weight>>;
template <floating_tensor Weight>
l2(Weight&&, const unit& = {}) -> l2<detail::view_t<Weight>>;
template <floating_tensor Weight>
fpgm(Weight&&, channels = {}) -> fpgm<detail::view_t<Weight>>;
template <floating_tensor Scores>
given_scores(Scores&&, const shape& = {}, const unit& = {}) -> given_scores<detail::view_t<Scores>>;
template <class Function, floating_tensor Weight, floating_tensor... Others>
score(Function, Weight&&, Others&&...)
    -> score<Function, detail::view_t<Weight>, detail::view_t<Others>...>;
template <class Term, floating_tensor Weight, floating_tensor... Others>
summed_score(Term, const unit&, Weight&&, Others&&...)
    -> summed_score<Term, detail::view_t<Weight>, detail::view_t<Others>...>;

}  // namespace SECATEUR_NAMESPACE
