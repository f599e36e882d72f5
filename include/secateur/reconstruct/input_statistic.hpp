#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "secateur/reconstruct/detail/tokens.hpp"

namespace SECATEUR_NAMESPACE {

template <memory_space Space>
class layer_solver;

/// The sums over tokens from which a layer's weights can be corrected, in float32. It knows nothing
/// of the weights, so layers with the same input share one. A value: copies are deep.
template <memory_space Space = host>
class input_statistic {
 public:
  using space_type = Space;

  template <executor Executor, detail::integer Count>
  SECATEUR_INLINE input_statistic(Executor& ex, Count features)
      : gram_(ex, detail::sums_shape(shape{features}[0], shape{features}[0]), dtype::float32) {}

  input_statistic(const input_statistic&) = default;
  input_statistic(input_statistic&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  input_statistic& operator=(input_statistic other) noexcept {
    std::swap(gram_, other.gram_);
    std::swap(cross_, other.cross_);
    std::swap(seen_, other.seen_);
    return *this;
  }
  ~input_statistic() = default;

  /// Adds one batch. If a token that counts holds a NaN or an infinity, throws `nan_error` with the
  /// feature as its index, and adds nothing. If the algebra throws, the sums are lost: every use
  /// is an error until `reset` or `restore`.
  template <executor Executor>
  SECATEUR_INLINE void update(Executor& ex, linear_algebra<Space>& algebra,
                              const input_batch<Space>& batch) {
    if constexpr (detail::require_same_space<Executor, input_statistic>()) {
      detail::add_inputs(ex, algebra, batch, gram_, cross_, seen_);
    }
  }

  /// Adds the tokens that another with as many features has seen.
  template <executor Executor>
  SECATEUR_INLINE void merge(Executor& ex, const input_statistic& other) {
    seen_.require_whole();
    other.seen_.require_whole();
    if (features() != other.features()) {
      detail::fail("one statistic has ", features(), " features but the other has ",
                   other.features());
    }
    if (other.cross_ && !cross_) {
      cross_.emplace(ex, gram_.shape(), dtype::float32);
    }
    gram_.merge(ex, other.gram_);
    if (other.cross_) {
      seen_.is_torn = true;
      cross_->merge(ex, *other.cross_);
    }
    seen_ = detail::token_count{tokens() + other.tokens(), false};
  }

  /// Continues from the `gram()`, `cross()` and `tokens()` of one with as many features. If they
  /// are refused, nothing changes.
  template <executor Executor>
  SECATEUR_INLINE void restore(Executor& ex, const any_view<Space>& gram,
                               const std::optional<any_view<Space>>& cross, std::int64_t tokens) {
    input_statistic restored(detail::restored_sums(ex, gram_.shape(), gram, tokens), tokens);
    if (cross) {
      restored.cross_ = detail::restored_sums(ex, gram_.shape(), *cross, tokens);
    }
    *this = std::move(restored);
  }

  /// Forgets every batch.
  template <executor Executor>
  SECATEUR_INLINE void reset(Executor& ex) {
    gram_.reset(ex);
    cross_.reset();
    seen_ = detail::token_count{};
  }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE input_statistic<typename Executor::space_type> to(
      Executor& ex) const {
    seen_.require_whole();
    input_statistic<typename Executor::space_type> copy(gram_.to(ex), tokens());
    if (cross_) {
      copy.cross_ = cross_->to(ex);
    }
    return copy;
  }

  [[nodiscard]] std::int64_t features() const { return gram_.shape()[0]; }
  [[nodiscard]] std::int64_t tokens() const { return seen_.tokens; }
  [[nodiscard]] Space space() const { return gram_.space(); }

  /// The sum of x x' over the inputs x. Only its lower triangle has meaning.
  [[nodiscard]] any_view<Space> gram() const {
    seen_.require_whole();
    return gram_.sums();
  }
  /// The sum of (d - x) x', where d is the dense input. None until a batch has had one.
  [[nodiscard]] std::optional<any_view<Space>> cross() const {
    seen_.require_whole();
    return cross_ ? std::optional<any_view<Space>>(cross_->sums()) : std::nullopt;
  }

 private:
  template <memory_space>
  friend class input_statistic;
  friend class layer_solver<Space>;

  input_statistic(statistic<Space> gram, std::int64_t tokens)
      : gram_(std::move(gram)), seen_{tokens, false} {}

  statistic<Space> gram_;
  std::optional<statistic<Space>> cross_;
  detail::token_count seen_;
};

template <executor Executor, detail::integer Count>
input_statistic(Executor&, Count) -> input_statistic<typename Executor::space_type>;

}  // namespace SECATEUR_NAMESPACE
