#pragma once

#include <cstddef>
#include <vector>

#include "secateur/core/executor.hpp"
#include "secateur/prune/criteria.hpp"

namespace SECATEUR_NAMESPACE {
inline namespace SECATEUR_BASELINE {

/// Writes the score of each unit, rounded to the dtype of `out`, whose shape is that of
/// `by.units().grid()` with or without its axes of extent 1. A NaN is written like any other score.
template <executor Executor, criterion Criterion, floating_view Out>
void scores(Executor& ex, const Criterion& by, const Out& out) {
  if constexpr (detail::require_same_space<Executor, Criterion, Out>()) {
    detail::require_one_per_unit(out.shape(), by.units());
    detail::backend<Executor>::write_scores(ex, detail::field_of(by), detail::as_output(out));
  }
}

/// The scores of a criterion on the host, in the row-major order of its units.
template <executor Executor, criterion Criterion>
  requires std::same_as<typename Executor::space_type, host>
[[nodiscard]] std::vector<double> scores(Executor& ex, const Criterion& by) {
  std::vector<double> result(static_cast<std::size_t>(by.units().grid().size()));
  secateur::scores(ex, by, tensor_view{result.data(), by.units().grid()});
  return result;
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
