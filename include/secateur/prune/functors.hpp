#pragma once

#include <type_traits>

#include "secateur/core/field.hpp"

// Checks a user's functor where it comes in, so that a wrong one gives one readable error.

namespace SECATEUR_NAMESPACE::detail {

template <class Function, class... Reals>
constexpr bool require_scoring() {
  if constexpr (std::is_invocable_v<const Function&, Reals...>) {
    using result = std::invoke_result_t<const Function&, Reals...>;
    static_assert(std::is_constructible_v<double, result>,
                  "secateur: a score functor must return a number");
    return std::is_constructible_v<double, result>;
  } else if constexpr (std::is_invocable_v<Function&, Reals...>) {
    static_assert(sizeof(Function) == 0,
                  "secateur: a score functor is called from many threads, so its operator() must "
                  "be const, and a lambda cannot be mutable");
  } else {
    static_assert(
        sizeof(Function) == 0,
        "secateur: a score functor must take one number for each tensor that it is given");
  }
  return false;
}

/// Stands in for a functor that was refused, so that nothing further fails to compile.
struct refused_functor {
  template <class Function>
  refused_functor(const Function& /*function*/) {}

  template <class... Reals>
  SECATEUR_HD float operator()(Reals... /*values*/) const {
    return 0;
  }
};

template <class Real, class /*Tensor*/>
using for_each_tensor = Real;

/// The functor, if it takes a Real from each of the tensors and gives a score.
template <class Function, class Real, class... Tensors>
using checked_functor =
    std::conditional_t<require_scoring<Function, for_each_tensor<Real, Tensors>...>(), Function,
                       refused_functor>;

/// What the functor of a `score` gets: floats, unless a tensor is known to be double.
template <class... Tensors>
struct rank_argument
    : std::conditional<(std::is_same_v<typename static_element<Tensors>::type, double> || ...),
                       double, float> {};

template <class Function, class... Tensors>
using checked_rank =
    checked_functor<Function, typename rank_argument<Tensors...>::type, Tensors...>;

}  // namespace SECATEUR_NAMESPACE::detail
