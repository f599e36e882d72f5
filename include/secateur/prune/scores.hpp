#pragma once

#include <cstddef>
#include <vector>

#include "secateur/core/executor.hpp"
#include "secateur/prune/criteria.hpp"

namespace SECATEUR_NAMESPACE {
inline namespace SECATEUR_BASELINE {

/// Writes the score of each unit, rounded to the dtype of `out`, whose shape is that of
/// `by.units().grid()` with or without its axes of extent 1. A NaN is written like any other score.
template <executor Executor, criterion Criterion, floating_tensor Out>
void scores(Executor& ex, const Criterion& by, Out&& out) {
  if constexpr (detail::require_same_space<Executor, Criterion, Out>()) {
    const auto& placed = detail::bound_criterion(ex.space(), by);
    const auto output = detail::bound(ex.space(), out);
    detail::require_one_per_unit(output.shape(), by.units());
    detail::backend<Executor>::write_scores(ex, detail::field_of(placed),
                                            detail::as_output(output));
  }
}

/// The scores, brought to the host, in the row-major order of the units.
template <executor Executor, criterion Criterion>
[[nodiscard]] std::vector<double> scores(Executor& ex, const Criterion& by) {
  std::vector<double> result(static_cast<std::size_t>(by.units().grid().size()));
  if constexpr (std::same_as<typename Executor::space_type, host>) {
    secateur::scores(ex, by, tensor_view{result.data(), by.units().grid()});
  } else {
    typename detail::backend<Executor>::scratch scratch(ex);
    auto* const staged = scratch.template take<double>(std::ssize(result));
    secateur::scores(ex, by, tensor_view{ex.space(), staged, by.units().grid()});
    detail::backend<Executor>::read_bytes(ex, staged, result.size() * sizeof(double),
                                          result.data());
  }
  return result;
}

/// Only says why the calls above do not fit.
template <executor Executor, class By, class... Out>
  requires(!criterion<By>)
std::vector<double> scores(Executor& /*ex*/, const By& /*by*/, Out&&... /*out*/) {
  detail::require_criterion<By>();
  return {};
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
