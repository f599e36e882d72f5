#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "secateur/core/buffer.hpp"
#include "secateur/core/executor.hpp"
#include "secateur/prune/criteria.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// What the ranks must agree on before they add their sums, and what an error calls it.
struct sums_layout {
  std::string text;
  const char* what;
};

}  // namespace detail

/// Sums over batches, in any shape: one for each unit of a weight, each feature of a layer, or each
/// pair of them. It keeps no pointer to what it has seen. A value: copies are deep.
template <memory_space Space = host>
class statistic {
 public:
  using space_type = Space;

  /// All zero. The type is float32 or float64.
  template <executor Executor>
  SECATEUR_INLINE statistic(Executor& ex, const secateur::shape& extents,
                            dtype type = dtype::float64)
      : shape_(extents),
        type_(type),
        sums_(detail::make_buffer<Space>(
            ex, static_cast<std::size_t>(extents.size() * size_of(type)))) {
    if (type != dtype::float32 && type != dtype::float64) {
      detail::fail("a statistic is float32 or float64, not ", type);
    }
    reset(ex);
  }

  statistic(const statistic&) = default;
  statistic(statistic&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  statistic& operator=(statistic other) noexcept {
    std::swap(shape_, other.shape_);
    std::swap(type_, other.type_);
    std::swap(batches_, other.batches_);
    std::swap(samples_, other.samples_);
    std::swap(sums_, other.sums_);
    return *this;
  }
  ~statistic() = default;

  /// Adds one batch: the score of each of the criterion's units to the sum with the same row-major
  /// index. Its units may also be none. If a score is NaN, throws `nan_error` and adds nothing.
  template <executor Executor, class Criterion>
  SECATEUR_INLINE void add(Executor& ex, const Criterion& batch, std::int64_t samples = 0) {
    if constexpr (detail::require_criterion<Criterion>() &&
                  detail::require_same_space<Executor, statistic, Criterion>()) {
      add(ex, detail::bound_criterion(ex.space(), batch), samples, detail::selection_bits{});
    }
  }
  /// For the pruner, whose `bits` say which elements read as 0.
  template <class Executor, class Field>
  SECATEUR_INLINE void add(Executor& ex, const detail::criterion_base<Space, Field>& batch,
                           std::int64_t samples, const detail::selection_bits& bits) {
    if (const secateur::shape& grid = batch.units().grid(); grid.size() > 0) {
      if (grid.size() != shape_.size()) {
        detail::fail("a statistic of shape ", shape_, " cannot take scores of shape ", grid);
      }
      detail::backend<Executor>::add_scores(ex, detail::field_of(batch), writable_sums(), bits);
    }
    ++batches_;
    samples_ += samples;
  }

  /// Adds the batches that another of the same shape has seen.
  template <executor Executor>
  SECATEUR_INLINE void merge(Executor& ex, const statistic& other) {
    if constexpr (detail::require_same_space<Executor, statistic>()) {
      detail::require_same_shape("one statistic", shape_, "the other", other.shape_);
      add_values(ex, other.sums());
      batches_ += other.batches_;
      samples_ += other.samples_;
    }
  }

  /// Continues from the `sums()`, `batches()` and `samples()` of one with the same shape, with or
  /// without its axes of extent 1. If they are refused, nothing changes.
  template <executor Executor, floating_tensor Sums = any_view<Space>>
  SECATEUR_INLINE void restore(Executor& ex, const Sums& saved, std::int64_t batches,
                               std::int64_t samples = 0) {
    const any_view<Space> values = detail::bound(ex.space(), saved);
    detail::require_one_per_unit(values.shape(), tiling(shape_, elements{}), "saved sums");
    if (batches < 0 || samples < 0) {
      detail::fail("an accumulator cannot have seen ", batches < 0 ? batches : samples,
                   batches < 0 ? " batches" : " samples");
    }
    statistic restored(ex, shape_, type_);
    restored.add_values(ex, values);
    ex.wait();
    restored.batches_ = batches;
    restored.samples_ = samples;
    *this = std::move(restored);
  }

  /// Forgets every batch.
  template <executor Executor>
  SECATEUR_INLINE void reset(Executor& ex) {
    if constexpr (detail::require_same_space<Executor, statistic>()) {
      detail::backend<Executor>::clear_buffer(ex, sums_);
      batches_ = samples_ = 0;
    }
  }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE statistic<typename Executor::space_type> to(Executor& ex) const {
    return {*this, detail::copy_to(ex, sums_)};
  }

  [[nodiscard]] const secateur::shape& shape() const { return shape_; }
  [[nodiscard]] Space space() const { return sums_.space(); }
  [[nodiscard]] std::int64_t batches() const { return batches_; }
  /// What a sum is divided by to give a mean: the total of those given to `add`.
  [[nodiscard]] std::int64_t samples() const { return samples_; }
  /// Read-only and contiguous.
  [[nodiscard]] any_view<Space> sums() const { return {space(), sums_.data(), type_, shape_}; }

 private:
  template <memory_space>
  friend class statistic;

  template <class From>
  statistic(const statistic<From>& other, detail::buffer<Space> sums)
      : shape_(other.shape_),
        type_(other.type_),
        batches_(other.batches_),
        samples_(other.samples_),
        sums_(std::move(sums)) {}

  template <class Executor>
  SECATEUR_INLINE void add_values(Executor& ex, const any_view<Space>& values) {
    using field = detail::mapped_field<detail::operands_of<any_view<Space>>, detail::unchanged>;
    detail::backend<Executor>::add_scores(ex, field{{{values}}, {}}, writable_sums());
  }

  friend detail::sums_layout layout_of(const statistic& own) {
    return {detail::concat(own.shape_, own.type_), "shape and type of statistic"};
  }

  any_view<Space> writable_sums() { return {space(), sums_.data(), type_, shape_}; }

  secateur::shape shape_;
  dtype type_;
  std::int64_t batches_ = 0;
  std::int64_t samples_ = 0;
  detail::buffer<Space> sums_;
};

template <executor Executor>
statistic(Executor&, const shape&, dtype = {}) -> statistic<typename Executor::space_type>;

namespace detail {

/// One for each element would be too large as doubles.
inline dtype sum_type(const tiling& units) {
  return units.is_by_elements() ? dtype::float32 : dtype::float64;
}

struct impossible_sum {
  std::int64_t index;
  double value;

  [[noreturn]] void raise() const { fail("the sum of feature ", index, " cannot be ", value); }
};

template <class Space>
struct is_impossible_sum {
  any_view<Space> sums;
  bool is_signed;

  [[nodiscard]] SECATEUR_HD bool is_bad(std::int64_t i) const {
    return sums[i] * 0 != 0 || (sums[i] < 0 && !is_signed);
  }
  [[nodiscard]] SECATEUR_HD impossible_sum report(std::int64_t i) const { return {i, sums[i]}; }
};

inline namespace SECATEUR_BASELINE {

/// Refuses restored sums that no finite activations give. It waits.
template <class Executor, class Space>
void require_possible(Executor& ex, const statistic<Space>& seen, bool is_signed) {
  backend<Executor>::require_none(ex, seen.shape().size(),
                                  is_impossible_sum<Space>{seen.sums(), is_signed});
  ex.wait();
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
