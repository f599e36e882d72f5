#pragma once

#include <cstdint>
#include <span>

#include <secateur/core/any_view.hpp>
#include <secateur/cpu/executor.hpp>

#include "commands.hpp"

namespace cli {

/// Floating elements of any shape, as one vector.
sec::any_view<> flat_view(std::span<const std::byte> bytes, sec::dtype type);

/// Counts -0 too.
std::int64_t count_zeros(sec::cpu& ex, const sec::any_view<>& values);

/// `values` are contiguous.
std::int64_t count_negative_zeros(const sec::any_view<>& values);

double squared_norm(sec::cpu& ex, const sec::any_view<>& values);
double squared_distance(sec::cpu& ex, const sec::any_view<>& a, const sec::any_view<>& b);

/// NaN when there is nothing to take a share of.
template <class Number>
double share_of(Number part, Number whole) {
  return whole == 0 ? std::numeric_limits<double>::quiet_NaN()
                    : static_cast<double>(part) / static_cast<double>(whole);
}

}  // namespace cli
