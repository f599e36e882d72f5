#pragma once

#include <concepts>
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
  static_assert(std::same_as<typename State::space_type, host>,
                "secateur: name the state by its form on the host, such as any_state<mask<>>");

  // With an alias template here, nvcc 13 garbles an argument such as `mask{ex, shape}`.
  using host_type = State;
  using device_type = typename detail::in_space<State, device>::type;

  any_state() = default;
  any_state(host_type state) : state_(std::move(state)) {}
  any_state(device_type state) : state_(std::move(state)) {}

  /// The state where the executor is. If it was elsewhere it moves there first, which ends earlier
  /// references and views. If the move fails, it stays where it was.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE auto& on(Executor& ex) {
    if (!location().may_be(ex.space())) {
      state_ = state_.index() == 0 ? std::get<0>(state_).to(ex) : std::get<1>(state_).to(ex);
    }
    return std::get<typename detail::in_space<State, typename Executor::space_type>::type>(state_);
  }

  /// Where it is now.
  [[nodiscard]] secateur::location location() const {
    return std::visit([](const auto& state) { return secateur::location(state.space()); }, state_);
  }

 private:
  std::variant<host_type, device_type> state_;
};

template <class State>
any_state(State) -> any_state<typename detail::in_space<State, host>::type>;

}  // namespace SECATEUR_NAMESPACE
