#pragma once

#include <cstddef>
#include <iterator>
#include <memory_resource>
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

namespace detail {

template <class By, class Budget>
concept misfit = !(criterion<By> && tensor_budget<Budget>) &&
                 !(criterion_range<By> && std::same_as<Budget, global>);

template <class By, class Budget>
constexpr void explain_misfit() {
  if constexpr (!criterion<By> && !criterion_range<By>) {
    require_criterion<By>();
  } else if constexpr (std::same_as<Budget, global>) {
    static_assert(criterion_range<By>,
                  "secateur: global takes a range of criteria; for one tensor use sparsity");
  } else if constexpr (tensor_budget<Budget>) {
    static_assert(criterion<By>, "secateur: a range of criteria needs a global budget");
  } else {
    static_assert(tensor_budget<Budget>,
                  "secateur: the budget must be sparsity{share}, prune_count, per_row, n_of_m or "
                  "global");
  }
}

inline namespace SECATEUR_BASELINE {

template <selection_mode Mode, class Executor, class Criteria, class Masks>
void select_together(Executor& ex, const Criteria& by, const global& budget, Masks& targets) {
  using given = std::remove_const_t<item_of<const Criteria>>;
  if constexpr (memory_space<space_of<item_of<const Criteria>>>) {
    detail::select_many<given, Mode>(ex, by, budget, targets);
  } else {
    using item = decltype(detail::bound_criterion(ex.space(), *std::begin(by)));
    // In scratch, so that a warm call allocates nothing.
    const std::size_t bytes = (std::size(by) + 1) * sizeof(item);
    typename backend<Executor>::scratch scratch(ex);
    std::pmr::monotonic_buffer_resource room(
        scratch.template take_on_host<std::byte>(static_cast<std::int64_t>(bytes)), bytes);
    std::pmr::vector<item> items(&room);
    items.reserve(std::size(by));
    for (const auto& one : by) {
      items.push_back(detail::bound_criterion(ex.space(), one));
    }
    detail::select_many<given, Mode>(ex, items, budget, targets);
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// Prunes the units with the lowest scores, exactly as many as the budget says, and writes the
/// mask into `out`. Among equal scores the lowest row-major index goes first.
/// Throws `nan_error` if a score is NaN, and `error` if units would go by gradients or inputs that
/// are all zero; `out` is then unspecified.
template <executor Executor, criterion Criterion, tensor_budget Budget, writable_mask Out>
void allocate(Executor& ex, const Criterion& by, const Budget& budget, Out&& out) {
  detail::select_one<Criterion, detail::selection_mode::replace>(
      ex, detail::bound_criterion(ex.space(), by), budget, out);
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
  detail::select_together<detail::selection_mode::replace>(ex, by, budget, out);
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
  detail::select_one<Criterion, detail::selection_mode::tighten>(
      ex, detail::bound_criterion(ex.space(), by), budget, bits);
}

/// As above, for many tensors ranked together. A call that throws leaves every mask as it was.
template <executor Executor, criterion_range Criteria, writable_mask_range Masks>
void tighten(Executor& ex, const Criteria& by, const global& budget, Masks&& bits) {
  detail::select_together<detail::selection_mode::tighten>(ex, by, budget, bits);
}

// These two only say why the calls above do not fit.

template <executor Executor, class By, class Budget, class... Out>
  requires detail::misfit<By, Budget>
mask<typename Executor::space_type> allocate(Executor& /*ex*/, const By& /*by*/,
                                             const Budget& /*budget*/, Out&&... /*out*/) {
  detail::explain_misfit<By, Budget>();
  return {};
}
template <executor Executor, class By, class Budget, class Masks>
  requires detail::misfit<By, Budget>
void tighten(Executor& /*ex*/, const By& /*by*/, const Budget& /*budget*/, Masks&& /*bits*/) {
  detail::explain_misfit<By, Budget>();
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
