#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "secateur/reconstruct/detail/layer_form.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Positions that one kernel sweeps. A budget's runs in it are `run` long, or 0 if it has none.
struct sweep_block {
  std::int64_t first;
  std::int64_t last;
  int run;
};

/// The feature at each position of the factor. The sweep goes from the last position to the first.
struct sweep_order {
  static constexpr int block_size = 128;

  std::vector<std::int32_t> features;
  std::vector<sweep_block> blocks;
};

/// Runs stay together. The sweep takes removed features first, and then the runs with the largest
/// sum of `sizes`. Among equals it takes the lowest feature first.
inline sweep_order order_features(const feature_runs& runs, std::span<const float> sizes,
                                  const std::vector<bool>& is_removed) {
  struct run {
    int length;
    bool is_removed;
    double size;
    std::int64_t first;
  };
  const auto [outer, extent, inner] = runs.along;
  std::vector<run> all;
  for (std::int64_t line = 0; line < outer * inner; ++line) {
    for (std::int64_t start = 0; start < extent; start += runs.size) {
      const std::int64_t first = (line / inner * extent + start) * inner + line % inner;
      run one{static_cast<int>(std::min<std::int64_t>(runs.size, extent - start)),
              !is_removed.empty() && is_removed[static_cast<std::size_t>(first)], 0, first};
      for (int i = 0; i < one.length && !sizes.empty(); ++i) {
        one.size += sizes[static_cast<std::size_t>(first + i * inner)];
      }
      all.push_back(one);
    }
  }
  std::sort(all.begin(), all.end(), [](const run& a, const run& b) {
    return std::tie(a.length, a.is_removed, a.size, b.first) <
           std::tie(b.length, b.is_removed, b.size, a.first);
  });

  sweep_order order;
  for (const run& one : all) {
    const std::int64_t at = std::ssize(order.features);
    const int run_length = runs.size > 1 ? one.length : 0;
    if (order.blocks.empty() || order.blocks.back().run != run_length ||
        at + one.length - order.blocks.back().first > sweep_order::block_size) {
      order.blocks.push_back(sweep_block{at, at, run_length});
    }
    for (int i = one.length - 1; i >= 0; --i) {
      order.features.push_back(static_cast<std::int32_t>(one.first + i * inner));
    }
    order.blocks.back().last += one.length;
  }
  return order;
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
