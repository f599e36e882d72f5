#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "secateur/cpu/select/band.hpp"

// Prunes the k lowest of keys that one thread holds in its cache.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// The longest such row. A place within it fits 16 bits.
inline constexpr std::int64_t longest_cached_row = 1 << 16;

/// One worker's search of row after row, each of which starts where the last ended.
template <class Key>
class row_selector {
 public:
  /// The scratch of all the workers.
  class shared {
   public:
    shared(scratch_scope& scratch, int workers, std::int64_t length)
        : room_(key_room(length)),
          band_{scratch.take<Key>(workers * room_), scratch.take<std::uint16_t>(workers * room_)} {}

    [[nodiscard]] row_selector for_worker(int worker, std::int64_t k, Key infinity) const {
      return {{band_.keys + worker * room_, band_.places + worker * room_}, k, infinity};
    }

   private:
    std::int64_t room_;
    band_list<Key> band_;
  };

  /// Writes the bits of one row. Returns whether it met a NaN.
  bool select(const cached_keys<Key>& row, std::uint64_t* words) {
    const std::int64_t length = row.keys.count;
    // The last few counts would each gain only a key or two, so those keys are set aside instead.
    const std::int64_t near = length >= 256 ? std::min<std::int64_t>(length / 128 + 4, 20) : 0;
    bracket<Key> range = narrow(bracket<Key>::everything(length), k_, 0, row, hint_, near);
    if (!range.settles(k_)) {
      if (const auto nan = try_band(row, range, words)) {
        return *nan;
      }
      range = narrow(range, k_, 0, row, hint_);
    }
    cut<Key> at = range.cut_for(k_);
    return write_cut(row, infinity_, at, words);
  }

 private:
  row_selector(band_list<Key> band, std::int64_t k, Key infinity)
      : band_(band), k_(k), infinity_(infinity) {}

  /// Sweeps from the nearer end of the range to well past where the cut should be. If that is not
  /// far enough, or counting is as quick, it returns nothing and leaves a hint.
  std::optional<bool> try_band(const cached_keys<Key>& row, bracket<Key>& range,
                               std::uint64_t* words) {
    const bool upwards = k_ - range.up_to_low < range.up_to_high - k_;
    const std::int64_t ranks = k_ - (upwards ? range.up_to_low : range.up_to_high);
    const double reach = (1.6 * static_cast<double>(std::abs(ranks)) + 7) * hint_.spacing + 1;
    const std::uint64_t span =
        std::min(static_cast<std::uint64_t>(std::min(reach, 0x1p63)), range.span());
    hint_.key = upwards ? range.low : range.high;
    hint_ = hint_.moved(ranks);
    if (span <= 6) {
      hint_.key = std::clamp<Key>(hint_.key, range.low + 1, range.high - 1);
      return std::nullopt;
    }
    const Key low = upwards ? range.low : offset_key(range.high, 0 - span);
    const Key high = offset_key(low, span);
    const Key guess = std::clamp(hint_.key, low, high);
    const std::int64_t length = row.keys.count;
    const sweep_counts counts =
        sweep_keys<Key>(row.set, {row.keys, nullptr, infinity_, row.fetching(4)},
                        {low, guess, high}, words, 0, band_);
    const bracket<Key> swept{low, high, length - counts.above - counts.inside,
                             length - counts.above};
    const double spacing = static_cast<double>(span) / static_cast<double>(counts.inside + 1);
    hint_.spacing += (spacing - hint_.spacing) / 4;
    if (k_ <= swept.up_to_low || k_ > swept.up_to_high) {
      hint_.key = upwards ? high : low;
      const std::int64_t count = upwards ? swept.up_to_high : swept.up_to_low;
      range.split(hint_.key, count, k_);
      hint_ = hint_.moved(k_ - count + (upwards ? 2 : -2));
      return std::nullopt;
    }
    const cut<Key> at =
        cut_in_band<Key>({row.set, {bytes_of(band_.keys), counts.inside}}, swept, k_);
    patch_band(row.set, band_, counts.inside, guess, at, words);
    hint_.key = at.key;
    return counts.nan;
  }

  band_list<Key> band_;
  std::int64_t k_;
  Key infinity_;
  search_hint<Key> hint_;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
