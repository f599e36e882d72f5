#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <type_traits>
#include <utility>

#include "secateur/core/executor.hpp"
#include "secateur/cpu/select/band.hpp"
#include "secateur/cpu/select/limited_prefix.hpp"

// Prunes the k lowest keys of any number of tensors, in about one read.
//
// A sample gives a bracket. One sweep writes the bits of the keys outside it, counts, and keeps the
// keys inside: the band. The counts prove whether the cut is in the band. If so it is found there
// and the band's bits are patched; if not, counting passes find a bracket that does hold it.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The keys that one task sweeps. A place within it fits 16 bits.
inline constexpr std::int64_t chunk_size = 1 << 15;

template <class Key>
class lowest_selector {
 public:
  lowest_selector(cpu& ex, const key_sequence<Key>& keys, const selection_bits* bits,
                  std::int64_t k)
      : ex_(ex),
        set_(ex.instructions()),
        scratch_(ex),
        keys_(keys),
        k_(k),
        chunk_count_(count_chunks(keys)),
        work_(ex, chunk_count_, keys.size() / chunk_count_),
        capacity_(keys.size() / (sizeof(Key) == 8 ? 64 : 32) + tuning_of(ex).spare_band),
        chunks_(scratch_.take<chunk>(chunk_count_)),
        band_(scratch_.take<Key>(key_room(capacity_))),
        places_(scratch_.take<std::uint16_t>(capacity_)),
        workspaces_(scratch_.take<workspace>(work_.workers)) {
    chunk* next = chunks_;
    for (std::int64_t t = 0; t < keys.tensors; ++t) {
      for (std::int64_t first = 0; first < keys.sources[t].size; first += chunk_size) {
        *next++ =
            chunk{.source = keys.sources + t, .first = first, .words = bits[t].result + first / 64};
      }
    }
  }

  /// Returns false if a key is NaN.
  bool run() {
    bracket<Key> known = bracket<Key>::everything(keys_.size());
    if (k_ == 0 || k_ == keys_.size()) {
      const Key limit = k_ == 0 ? below_all_keys<Key> : highest_key<Key>;
      sweep(limit, limit);
      return !nan_;
    }
    const bracket_plan<Key> plan = plan_brackets(ex_, keys_, k_, capacity_);
    for (int i = plan.likeliest; i >= 0 && i < plan.brackets;) {
      const bracket<Key> swept = sweep(plan.edges[i], plan.edges[i + 1]);
      if (nan_ || finish(swept)) {
        return !nan_;
      }
      if (k_ > swept.up_to_high) {
        known.low = swept.high;
        known.up_to_low = swept.up_to_high;
        ++i;
      } else if (k_ <= swept.up_to_low) {
        known.high = swept.low;
        known.up_to_high = swept.up_to_low;
        --i;
      } else {
        known = swept;
        break;
      }
    }
    ++cpu_access::state(ex_).fallbacks;
    search_hint<Key> no_hint;
    known = narrow(known, k_, capacity_, *this, no_hint);
    if (!finish(sweep(known.low, known.high))) {
      fail("the scores changed while they were being ranked");
    }
    return !nan_;
  }

  /// As `run`, for the prefix of the order that has k keys once each tensor is held to its limits.
  /// If the sample misses that prefix, another is pruned.
  bool run_within(const count_limits* limits) {
    const prefix_estimate estimate = estimate_prefix(ex_, keys_, k_, limits);
    const std::int64_t k = std::exchange(k_, estimate.length);
    const bracket_plan<Key> plan =
        k_ > 0 && k_ < keys_.size() ? plan_brackets(ex_, keys_, k_, capacity_, estimate.uncertainty)
                                    : bracket_plan<Key>{};
    for (int i = plan.likeliest; i >= 0 && i < plan.brackets && !nan_;) {
      const bracket<Key> swept = sweep(plan.edges[i], plan.edges[i + 1]);
      const auto count = [&](std::int64_t t, Key limit) { return count_swept(swept, t, limit); };
      const limited_counts<Key, decltype(count)> counts{ex_, limits, keys_.tensors, count};
      bracket<Key> range = counts.over(swept.low, swept.high);
      if (k >= range.up_to_low && k <= range.up_to_high) {
        if (swept.span() == 1 || swept.inside() <= capacity_) {
          k_ = counts.prefix_for(k, range);
          finish(swept);
        }
        break;
      }
      i += k > range.up_to_high ? 1 : -1;
    }
    return plan.brackets > 0 ? !nan_ : run();
  }

  [[nodiscard]] std::int64_t count_up_to(Key limit) const {
    std::atomic<std::int64_t> total = 0;
    for_each_tile([&](const cached_keys<Key>& tile) {
      total.fetch_add(tile.count_up_to(limit), std::memory_order_relaxed);
    });
    return total;
  }

  [[nodiscard]] key_range<Key> range_in(Key low, Key high) const {
    std::mutex mutex;
    key_range<Key> all;
    for_each_tile([&](const cached_keys<Key>& tile) {
      const key_range<Key> range = tile.range_in(low, high);
      const std::lock_guard lock(mutex);
      all.include(range);
    });
    return all;
  }

 private:
  struct chunk {
    const key_source<Key>* source;
    std::int64_t first;
    std::uint64_t* words;
    std::int64_t band_start = 0;
    std::int64_t above = 0;
    std::int64_t inside = 0;
    std::int64_t ties = 0;

    [[nodiscard]] std::int64_t size() const { return std::min(chunk_size, source->size - first); }
  };

  struct alignas(64) workspace {
    Key keys[key_room(chunk_size)];
    Key band[chunk_size];
    std::uint16_t places[chunk_size + 2];
  };

  static std::int64_t count_chunks(const key_sequence<Key>& keys) {
    std::int64_t count = 0;
    for (std::int64_t t = 0; t < keys.tensors; ++t) {
      count += ceil_div(keys.sources[t].size, chunk_size);
    }
    return count;
  }

  template <class Visitor>
  void for_each_chunk(const Visitor& visit, std::int64_t from = 0) const {
    work_split work = work_;
    work.items -= from;
    parallel_for(ex_, work, [&](int worker, std::int64_t first, std::int64_t last) {
      std::for_each(chunks_ + from + first, chunks_ + from + last,
                    [&](chunk& one) { visit(one, workspaces_[worker]); });
    });
  }

  key_span<Key> read(const chunk& one, workspace& space) const {
    return one.source->read(set_, one.first, one.size(), space.keys);
  }

  template <class Visitor>
  void for_each_tile(const Visitor& visit) const {
    for_each_chunk(
        [&](chunk& one, workspace& space) { visit(cached_keys<Key>{set_, read(one, space)}); });
  }

  sweep_counts sweep_chunk(const chunk& one, workspace& space, Key low, Key high,
                           bool collect) const {
    sweep_counts total;
    for (std::int64_t base = 0; base < one.size(); base += tile_size) {
      const key_span<Key> keys = one.source->read(
          set_, one.first + base, std::min(tile_size, one.size() - base), space.keys);
      const band_list<Key> band{space.band + total.inside, space.places + total.inside};
      prefetch<tile_size / 8>(one.words + base / 64, tile_size / 2);
      const sweep_counts counts =
          sweep_keys(set_, keys, low, high, one.source->infinity, one.words + base / 64, base,
                     collect ? band : band_list<Key>{});
      total = {total.above + counts.above, total.inside + counts.inside, total.nan || counts.nan};
    }
    return total;
  }

  /// Marks every key up to `high` as pruned, and keeps the band if it fits.
  bracket<Key> sweep(Key low, Key high) {
    const bool one_value = bracket<Key>{low, high, 0, 0}.span() <= 1;
    std::atomic<std::int64_t> above = 0;
    std::atomic<std::int64_t> inside = 0;
    for_each_chunk([&](chunk& one, workspace& space) {
      const bool collect = !one_value && inside.load(std::memory_order_relaxed) <= capacity_;
      const sweep_counts counts = sweep_chunk(one, space, low, high, collect);
      above.fetch_add(counts.above, std::memory_order_relaxed);
      one.band_start = inside.fetch_add(counts.inside, std::memory_order_relaxed);
      one.above = counts.above;
      one.inside = counts.inside;
      if (collect && one.band_start + one.inside <= capacity_) {
        std::copy_n(space.band, one.inside, band_ + one.band_start);
        std::copy_n(space.places, one.inside, places_ + one.band_start);
      }
      if (counts.nan) {
        nan_ = true;
      }
    });
    return {low, high, keys_.size() - above - inside, keys_.size() - above};
  }

  /// The keys of one tensor up to a limit that is within the last sweep's bracket or at its ends.
  [[nodiscard]] std::int64_t count_swept(const bracket<Key>& swept, std::int64_t tensor,
                                         Key limit) const {
    const key_source<Key>* const source = keys_.sources + tensor;
    const chunk* one = std::partition_point(chunks_, chunks_ + chunk_count_,
                                            [&](const chunk& any) { return any.source < source; });
    std::int64_t count = 0;
    for (; one != chunks_ + chunk_count_ && one->source == source; ++one) {
      count += one->size() - one->above - (limit == swept.high ? 0 : one->inside);
      count += limit == swept.low || limit == swept.high ? 0 : band_of(*one).count_up_to(limit);
    }
    return count;
  }

  [[nodiscard]] cached_keys<Key> band_of(const chunk& one) const {
    return {set_, {bytes_of(band_ + one.band_start), one.inside}};
  }

  /// Completes the mask from the last sweep, if that is possible.
  bool finish(const bracket<Key>& swept) {
    if (k_ == swept.up_to_high) {
      return true;
    }
    if (k_ < swept.up_to_low || k_ > swept.up_to_high) {
      return false;
    }
    if (swept.span() == 1) {
      revive_late_ties({swept.high, k_ - swept.up_to_low});
    } else if (swept.inside() <= capacity_) {
      const cached_keys<Key> band{set_, padded_keys(band_, swept.inside())};
      search_hint<Key> no_hint;
      patch_chunks(band.find_cut(k_ - swept.up_to_low, no_hint));
    } else {
      return false;
    }
    return true;
  }

  /// The sweep pruned every tie. Those beyond the cut's share come back in a second sweep.
  void revive_late_ties(cut<Key> at) {
    std::int64_t split = 0;
    for (; chunks_[split].inside <= at.ties; ++split) {
      at.ties -= chunks_[split].inside;
    }
    for_each_chunk(
        [&](chunk& one, workspace& space) {
          if (&one == chunks_ + split) {
            bit_writer out(one.words, 0);
            write_cut(set_, read(one, space), one.source->infinity, at, out);
          } else if (one.inside > 0) {
            sweep_chunk(one, space, static_cast<Key>(at.key - 1), static_cast<Key>(at.key - 1),
                        false);
          }
        },
        split);
  }

  /// The sweep pruned the whole band. The keys beyond the cut come back.
  void patch_chunks(cut<Key> at) {
    for (chunk* one = chunks_; one != chunks_ + chunk_count_; ++one) {
      one->ties = at.ties == 0 ? 0 : cut<Key>::all_ties;
      if (at.ties != 0 && at.ties != cut<Key>::all_ties) {
        const cached_keys<Key> own = band_of(*one);
        const std::int64_t ties =
            own.count_up_to(at.key) - own.count_up_to(static_cast<Key>(at.key - 1));
        one->ties = ties > at.ties ? at.ties : one->ties;
        at.ties -= std::min(ties, at.ties);
      }
    }
    for_each_chunk([&](chunk& one, workspace& /*space*/) {
      prefetch<chunk_size / 8>(one.words, chunk_size / 8);
      patch_band<Key>({band_ + one.band_start, places_ + one.band_start}, one.inside,
                      {at.key, one.ties}, one.words);
    });
  }

  cpu& ex_;
  instruction_set set_;
  scratch_scope scratch_;
  key_sequence<Key> keys_;
  std::int64_t k_;
  std::int64_t chunk_count_;
  work_split work_;
  std::int64_t capacity_;
  chunk* chunks_;
  Key* band_;
  std::uint16_t* places_;
  workspace* workspaces_;
  std::atomic<bool> nan_ = false;
};

/// Writes each tensor's `bits.result`. Returns false if a key is NaN. A caller that has no
/// limits does not compile their search.
template <class Key, class Limits = std::nullptr_t>
[[nodiscard]] bool select_lowest_keys(cpu& ex, const key_source<Key>* sources, std::int64_t tensors,
                                      const selection_bits* bits, std::int64_t k,
                                      Limits limits = nullptr) {
  scratch_scope scratch(ex);
  auto* const starts = scratch.take<std::int64_t>(tensors + 1);
  starts[0] = 0;
  for (std::int64_t t = 0; t < tensors; ++t) {
    starts[t + 1] = starts[t] + sources[t].size;
  }
  const key_sequence<Key> keys{sources, starts, tensors};
  if (keys.size() > tuning_of(ex).cached_keys) {
    lowest_selector<Key> selector(ex, keys, bits, k);
    if constexpr (!std::is_null_pointer_v<Limits>) {
      if (limits != nullptr) {
        return selector.run_within(limits);
      }
    }
    return selector.run();
  }

  Key* const all = scratch.take<Key>(key_room(keys.size()));
  parallel_tiles(ex, keys.size(), [&](std::int64_t first, std::int64_t count) {
    keys.copy(ex.instructions(), first, count, all + first);
  });
  search_hint<Key> no_hint;
  cut<Key> at =
      cached_keys<Key>{ex.instructions(), padded_keys(all, keys.size())}.find_cut(k, no_hint);
  bool nan = false;
  for (std::int64_t t = 0; t < tensors; ++t) {
    clear_padding(bits[t].result, sources[t].size);
    bit_writer out(bits[t].result, 0);
    nan |= write_cut(ex.instructions(), {bytes_of(all + starts[t]), sources[t].size},
                     sources[t].infinity, at, out);
  }
  return !nan;
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
