#pragma once

#include <cstdint>
#include <functional>

#include "secateur/cpu/threads/parallel.hpp"

namespace SECATEUR_NAMESPACE::bench {

/// Calls `part(first, last)` on ranges that cover [0, count), on the threads of `ex`, which are
/// those of the limits. `part` must not use `ex`. What it throws reaches the caller.
inline void share(cpu& ex, std::int64_t count,
                  const std::function<void(std::int64_t first, std::int64_t last)>& part) {
  if (count < 0) {
    detail::fail("share: the count is ", count, " but cannot be negative");
  }
  detail::parallel_for(ex, {ex, count, 1 << 30},
                       [&](int, std::int64_t first, std::int64_t last) { part(first, last); });
}

}  // namespace SECATEUR_NAMESPACE::bench
