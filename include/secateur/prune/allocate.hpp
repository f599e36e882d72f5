#pragma once

#include <iterator>
#include <type_traits>
#include <vector>

#include "secateur/prune/selection.hpp"

namespace SECATEUR_NAMESPACE {

/// A vector, array, span or other random-access range that stores criteria of one type.
template <class Range>
concept criterion_range = requires(const Range& range) {
  { std::begin(range) } -> std::random_access_iterator;
  requires std::is_lvalue_reference_v<decltype(*std::begin(range))>;
  requires criterion<detail::item_of<const Range>>;
};

/// A random-access range of masks or of writable views.
template <class Range>
concept writable_mask_range = requires(Range& range) {
  { std::begin(range) } -> std::random_access_iterator;
  requires writable_mask<detail::item_of<Range>>;
};

inline namespace SECATEUR_BASELINE {

/// Prunes the units with the lowest scores, exactly as many as the budget says, and writes the
/// mask into `out`. Among equal scores the lowest row-major index goes first.
/// Throws `nan_error` if a score is NaN; `out` is then unspecified.
template <executor Executor, criterion Criterion, tensor_budget Budget, writable_mask Out>
void allocate(Executor& ex, const Criterion& by, const Budget& budget, Out&& out) {
  detail::select_one(ex, by, budget, out, detail::selection_mode::replace);
}

/// As above, into a new mask.
template <executor Executor, criterion Criterion, tensor_budget Budget>
[[nodiscard]] auto allocate(Executor& ex, const Criterion& by, const Budget& budget) {
  mask<typename Executor::space_type> result(ex, by.shape(), detail::uninitialized{});
  secateur::allocate(ex, by, budget, result);
  return result;
}

/// Ranks the units of all tensors together, and writes one mask for each. Among equal scores the
/// earlier tensor goes first.
template <executor Executor, criterion_range Criteria, writable_mask_range Out>
void allocate(Executor& ex, const Criteria& by, const global& budget, Out&& out) {
  detail::select_many(ex, by, budget, out, detail::selection_mode::replace);
}

/// As above, into a vector of new masks.
template <executor Executor, criterion_range Criteria>
[[nodiscard]] auto allocate(Executor& ex, const Criteria& by, const global& budget) {
  std::vector<mask<typename Executor::space_type>> result;
  result.reserve(std::size(by));
  for (const auto& one : by) {
    result.emplace_back(ex, one.shape(), detail::uninitialized{});
  }
  secateur::allocate(ex, by, budget, result);
  return result;
}

/// Prunes further, in place. Nothing is revived: the tensor, or each row or group, ends with the
/// larger of the budget's count and the count already pruned. A unit counts as pruned when all its
/// elements are, and pruned elements read as +0. A call that throws leaves the mask as it was.
template <executor Executor, criterion Criterion, tensor_budget Budget, writable_mask Mask>
void tighten(Executor& ex, const Criterion& by, const Budget& budget, Mask&& bits) {
  detail::select_one(ex, by, budget, bits, detail::selection_mode::tighten);
}

/// As above, for many tensors ranked together. A call that throws leaves every mask as it was.
template <executor Executor, criterion_range Criteria, writable_mask_range Masks>
void tighten(Executor& ex, const Criteria& by, const global& budget, Masks&& bits) {
  detail::select_many(ex, by, budget, bits, detail::selection_mode::tighten);
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
