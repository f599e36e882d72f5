#pragma once

#include <utility>
#include <variant>

#include "secateur/core/executor.hpp"
#include "secateur/core/location.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The same kind of state in another space.
template <class State, class Space>
struct in_space;
template <template <class> class State, class From, class Space>
struct in_space<State<From>, Space> {
  using type = State<Space>;
};
template <template <class, class> class State, class Policy, class From, class Space>
struct in_space<State<Policy, From>, Space> {
  using type = State<Policy, Space>;
};

}  // namespace detail

/// A mask, accumulator, observer or other state that follows the weights from device to device.
/// `State` is its form on the host, such as `mask<>`. A value: copies are deep.
template <class State>
class any_state {
 public:
  /// The form of the state in one space.
  template <memory_space Space>
  using form = typename detail::in_space<State, Space>::type;

  any_state() = default;
  any_state(form<host> state) : state_(std::move(state)) {}
  any_state(form<device> state) : state_(std::move(state)) {}

  /// The state where the executor is. If it was elsewhere it moves there first, which ends earlier
  /// references and views. If the move fails, it stays where it was.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE form<typename Executor::space_type>& on(Executor& ex) {
    if (!location().may_be(ex.space())) {
      state_ = state_.index() == 0 ? std::get<0>(state_).to(ex) : std::get<1>(state_).to(ex);
    }
    return std::get<form<typename Executor::space_type>>(state_);
  }

  /// Where it is now.
  [[nodiscard]] secateur::location location() const {
    return std::visit([](const auto& state) { return secateur::location(state.space()); }, state_);
  }

 private:
  std::variant<form<host>, form<device>> state_;
};

template <class State>
any_state(State) -> any_state<typename detail::in_space<State, host>::type>;

}  // namespace SECATEUR_NAMESPACE
