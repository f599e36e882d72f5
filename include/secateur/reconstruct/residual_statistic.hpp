#pragma once

#include <cstdint>
#include <utility>

#include "secateur/reconstruct/detail/tokens.hpp"

namespace SECATEUR_NAMESPACE {

/// The sum of r x' over a layer's inputs x, where r is what the layer should add to its outputs:
/// as a rule, what the residual stream that it feeds has lost so far. `sums()` is for
/// `layer_goal::residual`. Its members are those of `input_statistic`.
template <memory_space Space = host>
class residual_statistic {
 public:
  using space_type = Space;

  template <executor Executor, detail::integer Outputs, detail::integer Features>
  SECATEUR_INLINE residual_statistic(Executor& ex, Outputs outputs, Features features)
      : sums_(ex, detail::sums_shape(shape{outputs}[0], shape{features}[0]), dtype::float32) {}

  /// `residuals` has the tokens of the batch, and the outputs on its axis, or on axis 1 if it has a
  /// window.
  template <executor Executor>
  SECATEUR_INLINE void update(Executor& ex, linear_algebra<Space>& algebra,
                              const any_view<Space>& residuals, const input_batch<Space>& batch) {
    if constexpr (detail::require_same_space<Executor, residual_statistic>()) {
      detail::add_residuals(ex, algebra, residuals, batch, sums_, seen_);
    }
  }

  template <executor Executor>
  SECATEUR_INLINE void merge(Executor& ex, const residual_statistic& other) {
    seen_.require_whole();
    other.seen_.require_whole();
    sums_.merge(ex, other.sums_);
    seen_.tokens += other.tokens();
  }

  template <executor Executor>
  SECATEUR_INLINE void restore(Executor& ex, const any_view<Space>& sums, std::int64_t tokens) {
    *this = residual_statistic(detail::restored_sums(ex, sums_.shape(), sums, tokens), tokens);
  }

  template <executor Executor>
  SECATEUR_INLINE void reset(Executor& ex) {
    sums_.reset(ex);
    seen_ = detail::token_count{};
  }

  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE residual_statistic<typename Executor::space_type> to(
      Executor& ex) const {
    seen_.require_whole();
    return {sums_.to(ex), tokens()};
  }

  [[nodiscard]] std::int64_t tokens() const { return seen_.tokens; }
  [[nodiscard]] Space space() const { return sums_.space(); }
  /// [outputs, features]
  [[nodiscard]] any_view<Space> sums() const {
    seen_.require_whole();
    return sums_.sums();
  }

 private:
  template <memory_space>
  friend class residual_statistic;

  residual_statistic(statistic<Space> sums, std::int64_t tokens)
      : sums_(std::move(sums)), seen_{tokens, false} {}

  statistic<Space> sums_;
  detail::token_count seen_;
};

template <executor Executor, detail::integer Outputs, detail::integer Features>
residual_statistic(Executor&, Outputs, Features)
    -> residual_statistic<typename Executor::space_type>;

}  // namespace SECATEUR_NAMESPACE
