#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "secateur/core/order_key.hpp"

// Finds the k-th lowest key by counting the keys up to well-chosen limits. Counting is the cheapest
// pass there is, needs no memory, and adds across threads and tensors.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The key so far above another, modulo 2^64.
template <class Key>
constexpr Key offset_key(Key key, std::uint64_t distance) {
  return static_cast<Key>(static_cast<std::uint64_t>(std::int64_t{key}) + distance);
}

/// Prune the keys below `key`, and the first `ties` of those equal to it.
template <class Key>
struct cut {
  static constexpr std::int64_t all_ties = std::numeric_limits<std::int64_t>::max();

  Key key;
  std::int64_t ties;
};

/// The keys in (low, high], and how many keys lie at or below each end.
template <class Key>
struct bracket {
  Key low;
  Key high;
  std::int64_t up_to_low;
  std::int64_t up_to_high;

  static bracket everything(std::int64_t count) {
    return {below_all_keys<Key>, highest_key<Key>, 0, count};
  }

  [[nodiscard]] std::int64_t inside() const { return up_to_high - up_to_low; }
  [[nodiscard]] std::uint64_t span() const {
    return static_cast<std::uint64_t>(std::int64_t{high}) -
           static_cast<std::uint64_t>(std::int64_t{low});
  }
  /// Whether the cut for the k lowest keys follows from the counts alone.
  [[nodiscard]] bool settles(std::int64_t k) const {
    return up_to_high == k || k == 0 || span() == 1;
  }
  /// The limit from `low` to `high` that would have k keys up to it, were they evenly spread.
  [[nodiscard]] Key guess_for(std::int64_t k) const {
    const double distance = static_cast<double>(up_to_high - k) * static_cast<double>(span()) /
                            static_cast<double>(std::max<std::int64_t>(inside(), 1));
    const auto down = static_cast<std::uint64_t>(std::min(distance + 0.5, 0x1p63));
    return offset_key(high, 0 - std::min(down, span()));
  }
  /// Keeps the part that holds the k-th lowest key, given how many lie up to a limit within it.
  void split(Key limit, std::int64_t count, std::int64_t k) {
    (count < k ? low : high) = limit;
    (count < k ? up_to_low : up_to_high) = count;
  }
  [[nodiscard]] cut<Key> cut_for(std::int64_t k) const {
    if (k == 0) {
      return {pruned_key<Key>, 0};
    }
    return {high, up_to_high == k ? cut<Key>::all_ties : k - up_to_low};
  }
};

/// The lowest and highest of some keys.
template <class Key>
struct key_range {
  Key lowest = highest_key<Key>;
  Key highest = below_all_keys<Key>;

  void include(const key_range& other) {
    lowest = std::min(lowest, other.lowest);
    highest = std::max(highest, other.highest);
  }
};

/// What one search passes on to the next on similar keys. It changes the time, never the result.
template <class Key>
struct search_hint {
  Key key = 0;
  double spacing = 0;  ///< The mean gap between neighbouring keys there; 0 if there is no hint.

  /// The hint for so many keys further up.
  [[nodiscard]] search_hint moved(std::int64_t ranks) const {
    const double there = static_cast<double>(key) + static_cast<double>(ranks) * spacing;
    return std::abs(there) < static_cast<double>(highest_key<Key>)
               ? search_hint{static_cast<Key>(there), spacing}
               : search_hint{};
  }
};

/// How far above `range.low` to count next. `streak` is how many counts in a row moved the low end,
/// or minus how many moved the high end. Aiming `overshoot` keys too far brings in the other end.
template <class Key>
std::uint64_t next_probe(const bracket<Key>& range, std::int64_t k, int streak, double spacing,
                         std::int64_t overshoot) {
  const std::uint64_t span = range.span();
  const double gap =
      spacing > 0 ? spacing : static_cast<double>(span) / static_cast<double>(range.inside());
  const auto ranks = static_cast<double>(streak >= 0 ? k - range.up_to_low : range.up_to_high - k);
  double step = (ranks + static_cast<double>(overshoot) + (streak >= 0 ? 0.25 : -0.25)) * gap;
  auto limit = static_cast<double>(spacing > 0 ? span / 2 : span - 1);
  if (std::abs(streak) > 2) {
    // Interpolation is creeping up from one side: stride out, but no further than bisection would.
    step = std::ldexp(std::max(step, 1.0), std::min(std::abs(streak) - 2, 63));
    limit = static_cast<double>(span) / 2;
  }
  const std::uint64_t distance = std::clamp<std::uint64_t>(
      static_cast<std::uint64_t>(std::min({step + 0.5, limit, 0x1p63})), 1, span - 1);
  return streak >= 0 ? distance : span - distance;
}

/// Narrows a bracket that holds the k-th lowest key until it settles, or holds at most `enough`
/// keys. `keys.count_up_to(limit)` counts, and `keys.range_in(low, high)` gives the range of (low,
/// high]. It also stops after a count that is within `near` of k.
template <class Key, class Keys>
bracket<Key> narrow(bracket<Key> range, std::int64_t k, std::int64_t enough, const Keys& keys,
                    search_hint<Key>& hint, std::int64_t near = 0) {
  const auto done = [&] { return range.settles(k) || range.inside() <= enough; };
  const bool hinted = hint.spacing > 0 && hint.key > range.low && hint.key < range.high;
  bool low_known = !hinted;
  bool high_known = !hinted;
  int streak = 0;
  int idle =
      !hinted && (range.low == below_all_keys<Key> || range.high == highest_key<Key>) ? 2 : 0;
  for (int step = 0; !done(); ++step) {
    if (idle >= 2) {
      // The counts fall in a gap between keys, so jump to the keys themselves.
      const key_range<Key> found = keys.range_in(range.low, range.high);
      range.low = static_cast<Key>(found.lowest - 1);
      range.high = found.highest;
      low_known = high_known = true;
      idle = streak = 0;
      continue;
    }
    Key probe = hint.key;
    if (step > 0 || !hinted) {
      const std::uint64_t distance =
          step > 16 && step % 2 == 0
              ? range.span() / 2
              : next_probe(range, k, streak, low_known && high_known ? 0 : hint.spacing,
                           std::min(enough / 6, range.inside() / 16));
      probe = offset_key(range.low, distance);
    }
    const std::int64_t count = keys.count_up_to(probe);
    idle = count == range.up_to_low || count == range.up_to_high ? idle + 1 : 0;
    range.split(probe, count, k);
    (count < k ? low_known : high_known) = true;
    streak = count < k ? std::max(streak, 0) + 1 : std::min(streak, 0) - 1;
    if (low_known && high_known && (range.inside() >= 16 || hint.spacing == 0)) {
      hint.spacing = static_cast<double>(range.span()) / static_cast<double>(range.inside());
    }
    if (std::abs(count - k) <= near && hint.spacing > 0) {
      break;
    }
  }
  hint.key = range.high;
  return range;
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
