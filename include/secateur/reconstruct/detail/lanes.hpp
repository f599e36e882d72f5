#pragma once

#include <concepts>
#include <cstdint>

#include "secateur/cpu/backend.hpp"
#include "secateur/cpu/lanes.hpp"

// A layer's outputs are independent problems, so a kernel is written once over a number of lanes,
// with one output in each. On the CPU its loops over lanes become vector instructions. On a GPU
// each thread has one lane, and neighbouring threads read neighbouring floats.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The lanes of the CPU: four vectors of AVX-512, which hide the latency of an addition.
inline constexpr int most_lanes = 64;

template <class Kernel>
struct one_lane {
  Kernel kernel;
  std::int64_t width;

  SECATEUR_HD void operator()(std::int64_t i) const {
    kernel.template run<1>(i / width, i % width);
  }
};

template <class Cell>
struct cells_in_lanes {
  Cell cell;
  std::int64_t columns;

  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void run(std::int64_t row, std::int64_t first) const {
    if constexpr (Lanes == 1) {  // nvcc 12.4 never finishes compiling the unreachable loop below
      cell(row, first);
    } else if (first + Lanes <= columns) {
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        cell(row, first + l);
      }
    } else {
      for (std::int64_t column = first; column < columns; ++column) {
        cell(row, column);
      }
    }
  }
};

inline namespace SECATEUR_BASELINE {

/// Calls `kernel.run<Lanes>(item, first)` on runs of lanes that cover [0, width) for each item.
/// Unless the width is a multiple of `most_lanes`, the last run may reach beyond it.
template <class Executor, class Kernel>
void for_lanes(Executor& ex, std::int64_t items, std::int64_t width, std::int64_t cost,
               const Kernel& kernel) {
  if constexpr (std::same_as<Executor, cpu>) {
    run_in_lanes<most_lanes>(ex, items, width, cost, kernel);
  } else {
    backend<Executor>::for_each(ex, items * width, cost, one_lane<Kernel>{kernel, width});
  }
}

/// Calls `cell(row, column)` for each pair. No call may read what another writes.
template <class Executor, class Cell>
void for_cells(Executor& ex, std::int64_t rows, std::int64_t columns, const Cell& cell) {
  for_lanes(ex, rows, columns, 1, cells_in_lanes<Cell>{cell, columns});
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
