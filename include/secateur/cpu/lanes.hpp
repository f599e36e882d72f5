#pragma once

#include <cstdint>

#include "secateur/cpu/dispatch.hpp"
#include "secateur/cpu/threads/parallel.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Calls `kernel.run<Lanes>(item, first)` for each item, and for each multiple of `Lanes` below
/// `width`, built for the executor's instruction set. One lane is as much work as `cost` weights.
template <int Lanes, class Kernel>
void run_in_lanes(cpu& ex, std::int64_t items, std::int64_t width, std::int64_t cost,
                  const Kernel& kernel) {
  const std::int64_t tiles = ceil_div(width, Lanes);
  parallel_for(ex, {ex, items * tiles, cost * Lanes}, [&](int, std::int64_t from, std::int64_t to) {
    dispatch(ex.instructions(), [=](auto /*isa*/) {
      const Kernel own = kernel;  // so that its stores cannot seem to change it
      std::int64_t item = from / tiles;
      std::int64_t tile = from % tiles;
      for (std::int64_t i = from; i < to; ++i) {
        own.template run<Lanes>(item, tile * Lanes);
        if (++tile == tiles) {
          tile = 0;
          ++item;
        }
      }
    });
  });
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
