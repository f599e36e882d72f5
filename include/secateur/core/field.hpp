#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>
#include <variant>

#include "secateur/core/order_key.hpp"
#include "secateur/core/tensor_like.hpp"
#include "secateur/core/unit.hpp"

// A field says how to compute one score for each unit, in one of the three forms that executors
// know. Criteria build fields from functors; executors supply the loops.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// |x|. Executors know this functor, and take its keys straight from the stored bits.
struct magnitude {
  template <class Real>
  SECATEUR_HD constexpr Real operator()(Real value) const {
    return bit_cast<Real>(bit_cast<bits_of<Real>>(value) & highest_key<bits_of<Real>>);
  }
};

struct unchanged {
  template <class Real>
  SECATEUR_HD constexpr Real operator()(Real value) const {
    return value;
  }
};

/// Whether a term is the square of the product of its operands. Executors may then skip roundings
/// that change nothing.
template <class Term>
inline constexpr bool squares_product = false;

/// The compile-time form of common_dtype; void stands for a type known only at run time.
template <class First, class... Rest>
using common_element = std::conditional_t<
    (std::is_same_v<First, Rest> && ...), First,
    std::conditional_t<
        (std::is_void_v<First> || ... || std::is_void_v<Rest>), void,
        std::conditional_t<(std::is_same_v<First, double> || ... || std::is_same_v<Rest, double>),
                           double, float>>>;

template <class Space>
struct operand_view {
  using type = any_view<Space>;
};
template <>
struct operand_view<location> {
  using type = any_tensor;
};

/// The tensors that a functor reads, all of one shape. Kernels read them all as one element type.
template <class Space, class Element, std::size_t Count>
struct operands {
  using space_type = Space;
  using element_type = Element;
  static constexpr std::size_t count = Count;

  typename operand_view<Space>::type views[Count];

  [[nodiscard]] dtype element() const {
    dtype common = views[0].dtype();
    for (const auto& view : views) {
      common = common_dtype(common, view.dtype());
    }
    return common;
  }
};

template <class First, class... Rest>
using operands_of = operands<
    typename leading_space<First, Rest...>::type,
    common_element<typename static_element<First>::type, typename static_element<Rest>::type...>,
    1 + sizeof...(Rest)>;

template <class First, class... Rest>
operands_of<First, Rest...> make_operands(const First& first, const Rest&... rest) {
  if constexpr (require_same_space<First, Rest...>()) {
    (require_same_shape("the weight", first.shape(), "its gradient or other input", rest.shape()),
     ...);
    if constexpr (uses_space<location, First, Rest...>) {
      (require_same_place("the weight", location_of(first), "its gradient or other input",
                          location_of(rest)),
       ...);
    }
    const typename leading_space<First, Rest...>::type space{};
    return {{detail::bound(space, first), detail::bound(space, rest)...}};
  } else {
    std::abort();
  }
}

/// Score i is finish(rank(operands[i]...)). `finish` must keep the order, so a selection among
/// fields of this one type can leave it out.
template <class Operands, class Rank, class Finish = unchanged>
struct mapped_field {
  Operands inputs;
  Rank rank;
  Finish finish = {};
};

/// The score of a unit is finish(sum of term(operands[i]...) over its elements), in double.
template <class Operands, class Term, class Finish = unchanged>
struct summed_field {
  Operands inputs;
  tiling units;
  Term term;
  Finish finish = {};
};

/// The score of a channel is the sum of its Euclidean distances to the surviving channels.
template <class Space>
struct distance_field {
  typename operand_view<Space>::type input;
  axis_split channels;
};

/// A criterion that picks its form at run time holds a variant of fields.
template <class Field, class Visitor>
decltype(auto) visit_field(const Field& field, Visitor&& visit) {
  return visit(field);
}
template <class... Fields, class Visitor>
decltype(auto) visit_field(const std::variant<Fields...>& field, Visitor&& visit) {
  return std::visit(std::forward<Visitor>(visit), field);
}

// A field over `any_tensor`s becomes the one that `any_view`s would have given.

template <class Space, class Element, std::size_t Count, std::size_t... Index>
operands<Space, Element, Count> bound_operands(Space space,
                                               const operands<location, Element, Count>& inputs,
                                               std::index_sequence<Index...> /*unused*/) {
  return {{inputs.views[Index].view(space)...}};
}

template <class Space, class Operands, class Rank, class Finish>
auto bound_field(Space space, const mapped_field<Operands, Rank, Finish>& field) {
  auto inputs = bound_operands(space, field.inputs, std::make_index_sequence<Operands::count>{});
  return mapped_field<decltype(inputs), Rank, Finish>{inputs, field.rank, field.finish};
}

template <class Space, class Operands, class Term, class Finish>
auto bound_field(Space space, const summed_field<Operands, Term, Finish>& field) {
  auto inputs = bound_operands(space, field.inputs, std::make_index_sequence<Operands::count>{});
  return summed_field<decltype(inputs), Term, Finish>{inputs, field.units, field.term,
                                                      field.finish};
}

template <class Space>
distance_field<Space> bound_field(Space space, const distance_field<location>& field) {
  return {field.input.view(space), field.channels};
}

template <class Space, class... Fields>
auto bound_field(Space space, const std::variant<Fields...>& field) {
  using result = std::variant<decltype(bound_field(space, std::declval<const Fields&>()))...>;
  return std::visit([space](const auto& form) { return result(bound_field(space, form)); }, field);
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
