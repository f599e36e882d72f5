#pragma once

#include <optional>
#include <utility>

#include "secateur/reconstruct/detail/layer_job.hpp"
#include "secateur/reconstruct/goal.hpp"
#include "secateur/reconstruct/input_statistic.hpp"
#include "secateur/reconstruct/report.hpp"

namespace SECATEUR_NAMESPACE {

/// Prunes and quantizes the layers that read one input, so that their outputs change least. It
/// keeps its factorisations for the next layer, as long as the options and N:M groups are the same.
template <memory_space Space = host>
class layer_solver {
 public:
  using space_type = Space;

  explicit layer_solver(input_statistic<Space> inputs) : inputs_(std::move(inputs)) {
    inputs_.seen_.require_whole();
  }

  /// Writes the new weights over `weight`, and waits. Their error is never above that of zeroing
  /// and rounding alone, which is also what a statistic of no use leads to; the report says so.
  /// A weight that is not finite throws `nan_error`. A call that throws leaves the weight as it
  /// was.
  template <executor Executor, floating_tensor Weight>
  SECATEUR_INLINE reconstruction<Space> solve(Executor& ex, linear_algebra<Space>& algebra,
                                              Weight&& weight, const layer_goal<Space>& goal,
                                              const solver_options& options = {}) {
    if constexpr (detail::require_same_space<Executor, layer_solver, Weight>()) {
      detail::backend<Executor>::require_reachable(ex, inputs_.gram());
      detail::solver_state<Space> state{detail::matrix_of(inputs_.gram_), std::nullopt,
                                        inputs_.tokens(), &cache_};
      if (inputs_.cross_) {
        state.cross = detail::matrix_of(*inputs_.cross_);
      }
      const any_view<Space> values = detail::as_output(detail::bound(ex.space(), weight));
      return detail::layer_job<Executor>(ex, algebra, state, values, goal, options).run();
    } else {
      return {};
    }
  }

  [[nodiscard]] const input_statistic<Space>& inputs() const { return inputs_; }

 private:
  input_statistic<Space> inputs_;
  detail::gram_cache<Space> cache_;
};

}  // namespace SECATEUR_NAMESPACE
