#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>

#include "secateur/core/executor.hpp"
#include "secateur/cpu/select/key_sample.hpp"

// With limits on each tensor's count, the result is still a prefix of the order, of which each
// tensor's part is then cut back or extended to its limits. This finds the length of that prefix.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Counts as `narrow` wants them. `count(t, limit)` gives the keys of tensor t up to a limit.
template <class Key, class Count>
struct limited_counts {
  cpu& ex;
  const count_limits* limits;
  std::int64_t tensors;
  Count count;

  [[nodiscard]] std::int64_t count_up_to(Key limit) const {
    std::atomic<std::int64_t> total = 0;
    parallel_for(ex, {ex, tensors, tile_size}, [&](int, std::int64_t first, std::int64_t last) {
      for (; first < last; ++first) {
        total.fetch_add(limits[first].clamp(count(first, limit)), std::memory_order_relaxed);
      }
    });
    return total;
  }

  [[nodiscard]] static key_range<Key> range_in(Key low, Key high) {
    return {static_cast<Key>(low + 1), high};
  }

  [[nodiscard]] bracket<Key> over(Key low, Key high) const {
    return {low, high, count_up_to(low), count_up_to(high)};
  }

  /// The length of a prefix that ends in the bracket and, held to the limits, has k keys.
  [[nodiscard]] std::int64_t prefix_for(std::int64_t k, bracket<Key>& range) const {
    search_hint<Key> no_hint;
    range = k > range.up_to_low ? narrow(range, k, 0, *this, no_hint) : range;
    std::int64_t length = 0;
    std::int64_t missing = k - range.up_to_low;
    // Only ties, which go in the order of the tensors, can be split here.
    const bool whole = missing > 0 && k == range.up_to_high;
    for (std::int64_t t = 0; t < tensors; ++t) {
      const std::int64_t below = count(t, range.low);
      const std::int64_t all = whole || missing > 0 ? count(t, range.high) : below;
      const std::int64_t gain = limits[t].clamp(all) - limits[t].clamp(below);
      length += gain <= missing ? all : limits[t].clamp(below) + missing;
      missing -= std::min(gain, missing);
    }
    return length;
  }
};

struct prefix_estimate {
  std::int64_t length;
  double uncertainty;  ///< How many times wider than usual its bracket should be.
};

/// What a sample says of each tensor.
template <class Key>
class sampled_tensors {
 public:
  sampled_tensors(scratch_scope& scratch, const key_sample<Key>& sample,
                  const key_sequence<Key>& keys)
      : sample_(sample), keys_(keys), first_run_(scratch.take<std::int64_t>(keys.tensors + 1)) {
    for (std::int64_t t = 0, run = 0; t <= keys.tensors; first_run_[t++] = run) {
      while (run < sample.places.runs && sample.places[run] < keys.starts[t]) {
        ++run;
      }
    }
  }

  /// About how many keys of a tensor lie up to a limit.
  std::int64_t operator()(std::int64_t t, Key limit) const {
    // A tensor too small to be drawn from borrows its neighbour's run.
    const cached_keys<Key> own =
        sample_.runs(std::min(first_run_[t], sample_.places.runs - 1),
                     std::max<std::int64_t>(first_run_[t + 1] - first_run_[t], 1));
    return std::llround(static_cast<double>(own.count_up_to(limit)) /
                        static_cast<double>(own.keys.count) *
                        static_cast<double>(keys_.sources[t].size));
  }

  prefix_estimate estimate_prefix(cpu& ex, std::int64_t k, const count_limits* limits) const {
    const limited_counts<Key, sampled_tensors> counts{ex, limits, keys_.tensors, *this};
    bracket<Key> range = counts.over(below_all_keys<Key>, highest_key<Key>);
    const std::int64_t length = counts.prefix_for(k, range);

    // Only the tensors that are within their limits tell where the cut is.
    std::int64_t free = 1;
    for (std::int64_t t = 0; t < keys_.tensors; ++t) {
      const std::int64_t found = (*this)(t, range.high);
      free += limits[t].clamp(found) == found ? keys_.sources[t].size : 0;
    }
    return {length, std::min(4.0, std::sqrt(static_cast<double>(keys_.size()) /
                                            static_cast<double>(free)))};
  }

 private:
  const key_sample<Key>& sample_;
  key_sequence<Key> keys_;
  std::int64_t* first_run_;
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
