#pragma once

#include <cstdint>
#include <iterator>

#include "secateur/core/scratch.hpp"
#include "secateur/mask/operations.hpp"
#include "secateur/prune/blank_scores.hpp"
#include "secateur/prune/budgets.hpp"
#include "secateur/prune/criteria.hpp"

// The steps that allocate and tighten share on every executor: check, choose units, then turn the
// chosen units into masks. Criteria and masks come as iterators, so one tensor is a range of one.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

enum class selection_mode : std::uint8_t { replace, tighten };

template <class Executor, class Criteria, class Budget>
void choose_units(Executor& ex, Criteria criteria, std::int64_t tensors, const Budget& budget,
                  const selection_bits* bits) {
  std::int64_t units = 0;
  for (std::int64_t t = 0; t < tensors; ++t) {
    units += bits[t].units;
  }
  std::int64_t count = 0;
  if constexpr (std::same_as<Budget, prune_count>) {
    count = budget.count();
    if (count > units) {
      fail("prune_count{", count, "}: the tensor has only ", units, " units");
    }
  } else {
    count = budget.count_of(units);
  }
  const auto field_at = [&](std::int64_t t) -> const auto& { return field_of(criteria[t]); };
  backend<Executor>::select_lowest(ex, tensors, field_at, bits, count);
}

inline axis_split split_grid(const char* budget, const tiling& units, int axis) {
  if (units.is_by_channels()) {
    fail(budget, " cannot rank whole channels; use sparsity or prune_count, or smaller units");
  }
  static_cast<void>(resolve_axis(axis, units.shape()));
  return split_at(units.grid(), axis);
}

template <class Executor, class Criteria>
void choose_units(Executor& ex, Criteria criteria, std::int64_t /*tensors*/, const per_row& budget,
                  const selection_bits* bits) {
  const axis_split rows = split_grid("per_row", criteria->units(), budget.axis());
  backend<Executor>::select_in_rows(ex, field_of(*criteria), *bits, rows,
                                    budget.count_of(rows.outer * rows.inner));
}

template <class Executor, class Criteria>
void choose_units(Executor& ex, Criteria criteria, std::int64_t /*tensors*/, const n_of_m& budget,
                  const selection_bits* bits) {
  const axis_split along =
      split_grid("n_of_m", criteria->units(), budget.axis_for(criteria->shape().rank()));
  backend<Executor>::select_in_groups(ex, field_of(*criteria), *bits, along, budget.n(),
                                      budget.m());
}

/// Scratch words for one tensor: its chosen units, unless they can go straight into the mask, and,
/// when tightening by units larger than an element, the units that survive so far.
inline std::int64_t staged_words(const tiling& units, selection_mode mode) {
  const int copies = (units.is_by_elements() ? 0 : 1) + (mode == selection_mode::tighten ? 1 : 0);
  return copies * word_count(units.grid().size());
}

template <int Statistic, class Executor, class Field>
void require_informed(Executor& ex, const Field& field, const selection_bits& bits,
                      std::int64_t tensor) {
  typename backend<Executor>::scratch scratch(ex);
  const auto values =
      visit_field(field, [](const auto& form) { return form.inputs.views[Statistic]; });
  if (bits.units > 0) {
    backend<Executor>::require_none(
        ex, 1, is_blind_choice{probe_choice(ex, scratch, values, bits, 1), tensor});
  }
}

/// `Given` is the type of the criteria as the caller gave them.
template <class Given, selection_mode Mode, class Executor, class Criteria, class Budget,
          class Masks>
void select(Executor& ex, Criteria criteria, std::int64_t tensors, const Budget& budget,
            Masks masks) {
  using ops = backend<Executor>;
  constexpr bool tighten = Mode == selection_mode::tighten;
  std::int64_t words = 0;
  for (std::int64_t t = 0; t < tensors; ++t) {
    if (masks[t].shape() != criteria[t].shape()) {
      fail("the mask has shape ", masks[t].shape(), " but tensor ", t, " has shape ",
           criteria[t].shape());
    }
    ops::require_reachable(ex, read_bits(masks[t]));
    words += staged_words(criteria[t].units(), Mode);
  }

  typename ops::scratch scratch(ex);
  auto* const bits = scratch.template take_on_host<selection_bits>(tensors);
  auto* staged = scratch.template take<std::uint64_t>(words);
  for (std::int64_t t = 0; t < tensors; ++t) {
    const tiling& units = criteria[t].units();
    const auto target = write_bits(masks[t]);
    // nvcc drops the designators here unless the type is named.
    bits[t] =
        selection_bits{.elements = target.size(),
                       .units = units.grid().size(),
                       .result = tighten || !units.is_by_elements() ? staged : target.words()};
    if (tighten) {
      bits[t].kept_elements = bits[t].kept_units = target.words();
    }
    if (tighten && !units.is_by_elements()) {
      bits[t].kept_units = staged + word_count(bits[t].units);
    }
    staged += staged_words(units, Mode);
  }

  using pair = unit_bits<writable_mask_view<typename Executor::space_type>>;
  if constexpr (tighten && !Given::by_elements) {
    ops::find_kept_units(ex, tensors, [&](std::int64_t t) {
      const tiling& units = criteria[t].units();
      return pair{units, write_bits(masks[t]),
                  units.is_by_elements() ? nullptr : bits[t].result + word_count(bits[t].units)};
    });
  }
  {
    [[maybe_unused]] const interruptible<Executor> choosing(ex);
    choose_units(ex, criteria, tensors, budget, bits);
  }
  if constexpr (Given::statistic >= 0) {
    for (std::int64_t t = 0; t < tensors; ++t) {
      require_informed<Given::statistic>(ex, field_of(criteria[t]), bits[t], t);
    }
  }
  // This is the only change to a mask that is being tightened, so it is made wholly or not at all.
  if constexpr (tighten || !Given::by_elements) {
    ops::spread_units(
        ex, tensors,
        [&](std::int64_t t) {
          const tiling& units = criteria[t].units();
          return pair{units, write_bits(masks[t]),
                      tighten || !units.is_by_elements() ? bits[t].result : nullptr};
        },
        tighten);
  }
}

template <class Given, selection_mode Mode, class Executor, class Criterion, class Budget,
          class Mask>
void select_one(Executor& ex, const Criterion& by, const Budget& budget, Mask& target) {
  if constexpr (require_same_space<Executor, Criterion, Mask>()) {
    detail::select<Given, Mode>(ex, &by, 1, budget, &target);
  }
}

template <class Range>
using item_of = std::remove_reference_t<decltype(*std::begin(std::declval<Range&>()))>;

template <class Given, selection_mode Mode, class Executor, class Criteria, class Masks>
void select_many(Executor& ex, const Criteria& criteria, const global& budget, Masks& targets) {
  if constexpr (require_same_space<Executor, item_of<const Criteria>, item_of<Masks>>()) {
    if (std::ssize(criteria) != std::ssize(targets)) {
      fail("global: ", std::ssize(criteria), " criteria need as many masks, but were given ",
           std::ssize(targets));
    }
    detail::select<Given, Mode>(ex, std::begin(criteria), std::ssize(criteria), budget,
                                std::begin(targets));
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
