#pragma once

#include <utility>
#include <variant>

#include "secateur/distributed/replicas.hpp"
#include "secateur/model/describe/recipe.hpp"
#include "secateur/quant/convert.hpp"
#include "secateur/quant/qat_state.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class Space, class Policies>
struct qat_variant;
template <class Space, class... Policies>
struct qat_variant<Space, std::variant<Policies...>> {
  using type = std::variant<qat_state<Policies, Space>...>;
};

}  // namespace detail

/// A `qat_state` whose policy is a run-time value. Its members are those of `qat_state`, and
/// `visit` reaches the rest. Until it has observed anything, though, it takes each
/// input's own range, as it must when a model is validated before it is trained.
template <memory_space Space = host>
class any_qat_state {
 public:
  using space_type = Space;

  template <class Policy>
  any_qat_state(qat_state<Policy, Space> state) : state_(std::move(state)) {}

  template <executor Executor>
  SECATEUR_INLINE any_qat_state(Executor& ex, const any_observer_policy& policy,
                                const any_grid& grid, const unit& by, const shape& extents = {})
      : any_qat_state(std::visit(
            [&]<class Policy>(const Policy& one) {
              return any_qat_state(qat_state<Policy, Space>(ex, one, grid, by, extents));
            },
            policy)) {}

  /// Calls `use(qat_state)`.
  template <class User>
  decltype(auto) visit(const User& use) {
    return std::visit(use, state_);
  }
  template <class User>
  decltype(auto) visit(const User& use) const {
    return std::visit(use, state_);
  }

  template <executor Executor, class In, class Out>
  SECATEUR_INLINE void forward(Executor& ex, const In& in, Out&& out) {
    forward(ex, communicator(), in, out);
  }
  /// For a batch of which each rank has a part.
  template <executor Executor, class In, class Out>
  SECATEUR_INLINE void forward(Executor& ex, const communicator& ranks, const In& in, Out&& out,
                               std::string_view layer = {}) {
    // A layer that got no rows has seen nothing, which is not a range of zero.
    if (!is_observing() ||
        (ranks.size() == 1 && detail::as_input(ex.space(), in).values.size() == 0)) {
      return evaluate(ex, in, out);
    }
    visit([&](auto& state) { secateur::forward(ex, ranks, state, in, out, layer); });
  }
  template <executor Executor, class In, class Out>
  SECATEUR_INLINE void evaluate(Executor& ex, const In& in, Out&& out) const {
    if (is_quantizing() && !has_params()) {
      return secateur::fake_quantize(ex, in, params_for(ex, in), out);
    }
    visit([&](const auto& state) { state.evaluate(ex, in, out); });
  }
  template <executor Executor, class In, class Gradient, class Out>
  SECATEUR_INLINE void backward(Executor& ex, const In& in, const Gradient& gradient,
                                Out&& out) const {
    if (is_quantizing() && !has_params()) {
      return secateur::fake_quantize_backward(ex, in, gradient, params_for(ex, in), out);
    }
    visit([&](const auto& state) { state.backward(ex, in, gradient, out); });
  }

  /// Merges the observers, which must have one policy, and takes the new parameters.
  template <executor Executor>
  SECATEUR_INLINE void merge(Executor& ex, const any_qat_state& other) {
    if (state_.index() != other.state_.index()) {
      detail::fail("cannot merge QAT states with different kinds of observer");
    }
    visit([&]<class State>(State& state) {
      State merged = state;  // since choosing the parameters may fail
      merged.observer().merge(ex, std::get<State>(other.state_).observer());
      if (merged.observer().batches() > 0) {
        merged.refresh(ex);
      }
      ex.wait();
      state = std::move(merged);
    });
  }

  void set_observing(bool on) {
    visit([on](auto& state) { state.set_observing(on); });
  }
  void set_quantizing(bool on) {
    visit([on](auto& state) { state.set_quantizing(on); });
  }
  [[nodiscard]] bool is_observing() const {
    return visit([](const auto& state) { return state.is_observing(); });
  }
  [[nodiscard]] bool is_quantizing() const {
    return visit([](const auto& state) { return state.is_quantizing(); });
  }
  [[nodiscard]] bool has_params() const {
    return visit([](const auto& state) { return state.has_params(); });
  }
  [[nodiscard]] const quant_params<Space>& params() const {
    return *visit([](const auto& state) { return &state.params(); });
  }

  /// `params()` or, if there are none yet, those that a first `forward` of `in` would choose.
  template <executor Executor, class In>
  [[nodiscard]] SECATEUR_INLINE quant_params<Space> params_for(Executor& ex, const In& in) const {
    return visit([&](const auto& state) {
      const auto& watcher = state.observer();
      return state.has_params()
                 ? state.params()
                 : choose_params(ex, in, watcher.grid(), watcher.unit(), watcher.policy());
    });
  }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE auto to(Executor& ex) const {
    return visit([&](const auto& state) {
      return any_qat_state<typename Executor::space_type>(state.to(ex));
    });
  }

 private:
  typename detail::qat_variant<Space, any_observer_policy>::type state_;
};

}  // namespace SECATEUR_NAMESPACE
