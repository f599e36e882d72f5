#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <variant>

#include "secateur/mask/apply.hpp"
#include "secateur/prune/allocate.hpp"
#include "secateur/reconstruct/detail/layer_form.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Chooses masks that meet a goal's budget, from flat matrices whose magnitudes are the scores.
template <class Executor>
class mask_choice {
 public:
  using space = typename Executor::space_type;

  mask_choice(Executor& ex, const layer_form& form, const layer_goal<space>& goal)
      : ex_(ex),
        form_(form),
        budget_(form.placed(goal.budget)),
        by_(goal.unit),
        units_(form.extents, goal.unit),
        within_(goal.within) {
    if (within_) {
      require_same_shape("the mask", within_->shape(), "the weight", form.extents);
    }
  }

  [[nodiscard]] bool has_budget() const { return budget_.index() != 0; }
  [[nodiscard]] bool prunes() const { return has_budget() || within_; }
  [[nodiscard]] std::optional<feature_runs> free_trades() const {
    return units_.is_by_elements() ? form_.free_trades(budget_) : std::nullopt;
  }

  [[nodiscard]] mask<space> choose(const matrix_ref& scores) const {
    return choose(scores, budget_);
  }

  /// A part of the way to the budget, from 0 to 1. `spare` is overwritten.
  [[nodiscard]] mask<space> choose_part(const matrix_ref& scores, double part,
                                        const matrix_ref& spare) const {
    if (const auto* share = std::get_if<sparsity>(&budget_)) {
      return choose(scores, sparsity{share->share() * part});
    }
    if (const auto* count = std::get_if<prune_count>(&budget_)) {
      const auto so_far = static_cast<std::int64_t>(static_cast<double>(count->count()) * part);
      return choose(scores, prune_count{so_far});
    }
    if (const auto* rows = std::get_if<per_row>(&budget_)) {
      return choose(scores, per_row{rows->share() * part, rows->axis()});
    }
    // Only what N:M would prune may go. The rest is zeroed so that it ranks first, and put back.
    const auto& runs = std::get<n_of_m>(budget_);
    const mask<space> safe = choose(scores);
    secateur::apply(ex_, secateur::mask_not(ex_, safe), form_.as_tensor(ex_.space(), scores),
                    form_.as_tensor(ex_.space(), spare));
    const double kept = static_cast<double>(runs.n()) / runs.m();
    mask<space> result = choose(spare, sparsity{std::min(kept + (1 - kept) * part, 1.0)});
    secateur::mask_or(ex_, result, safe, result);
    return result;
  }

 private:
  [[nodiscard]] mask<space> choose(const matrix_ref& scores, const layer_budget& budget) const {
    mask<space> result = within_ ? mask<space>(ex_, *within_) : mask<space>(ex_, form_.extents);
    const any_view<space> values = form_.as_tensor(ex_.space(), scores);
    std::visit(
        [&](const auto& one) {
          if constexpr (tensor_budget<std::remove_cvref_t<decltype(one)>>) {
            if (!units_.is_by_elements()) {
              secateur::tighten(ex_, l2{values, by_}, one, result);
            } else if (within_) {
              secateur::tighten(ex_, level{values}, one, result);
            } else {
              secateur::allocate(ex_, level{values}, one, result);
            }
          }
        },
        budget);
    return result;
  }

  Executor& ex_;
  layer_form form_;
  layer_budget budget_;
  unit by_;
  tiling units_;
  std::optional<mask_view<space>> within_;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
