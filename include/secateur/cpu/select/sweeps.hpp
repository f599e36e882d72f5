#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>

#include "secateur/core/executor.hpp"
#include "secateur/cpu/select/band.hpp"
#include "secateur/cpu/select/limited_prefix.hpp"

// Prunes the k lowest of more keys than the cache holds, in about one read.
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
  lowest_selector(cpu& ex, const key_sequence<Key>& keys, const selection_bits* bits)
      : ex_(ex),
        set_(ex.instructions()),
        scratch_(ex),
        keys_(keys),
        work_(split(ex, keys)),
        most_workers_(work_.workers),
        capacity_(longest_band()),
        chunks_(scratch_.take<chunk>(work_.items)),
        band_(scratch_.take<Key>(key_room(capacity_))),
        places_(scratch_.take<std::uint16_t>(capacity_)),
        workspaces_(scratch_.take<workspace>(most_workers_)) {
    aim_at(keys, bits);
  }

  /// How many keys the band can hold.
  [[nodiscard]] std::int64_t capacity() const { return capacity_; }

  /// Turns to some of the tensors that it was made for, which are not all empty.
  void aim_at(const key_sequence<Key>& keys, const selection_bits* bits) {
    keys_ = keys;
    work_ = split(ex_, keys);
    work_.workers = std::min(work_.workers, most_workers_);
    chunk* next = chunks_;
    for (std::int64_t t = 0; t < keys.tensors; ++t) {
      for (std::int64_t first = 0; first < keys.sources[t].size; first += chunk_size) {
        *next++ =
            chunk{.source = keys.sources + t, .first = first, .words = bits[t].result + first / 64};
      }
    }
  }

  /// Returns a key such that all below it are pruned and all above it kept, unless a key is NaN.
  std::optional<Key> run(std::int64_t k) {
    if (k == 0 || k == keys_.size()) {
      const Key limit = k == 0 ? below_all_keys<Key> : highest_key<Key>;
      sweep(limit, limit, limit);
    } else if (bracket<Key> known = bracket<Key>::everything(keys_.size()); !try_sample(k, known)) {
      ++cpu_access::state(ex_).fallbacks;
      search_hint<Key> no_hint;
      known = narrow(known, k, capacity_, *this, no_hint);
      if (!finish(sweep(known.low, known.high, known.high), k)) {
        fail("the scores changed while they were being ranked");
      }
    }
    return nan_ ? std::nullopt : std::optional(edge_);
  }

  /// Prunes the prefix of the order that has k keys once each tensor is held to its limits. If the
  /// plan misses that prefix, another that ends within the plan is pruned. Returns false if a key
  /// is NaN.
  bool run_within(const bracket_plan<Key>& plan, std::int64_t k, const count_limits* limits) {
    for (int i = plan.likeliest; i >= 0 && i < plan.brackets && !nan_;) {
      const bracket<Key> swept = sweep(plan.edges[i], plan.guess, plan.edges[i + 1]);
      const auto count = [&](std::int64_t t, Key limit) { return count_swept(swept, t, limit); };
      const limited_counts<Key, decltype(count)> counts{ex_, limits, keys_.tensors, count};
      bracket<Key> range = counts.over(swept.low, swept.high);
      if (k >= range.up_to_low && k <= range.up_to_high) {
        if (swept.span() == 1 || swept.inside() <= capacity_) {
          finish(swept, counts.prefix_for(k, range));
        }
        break;
      }
      i += k > range.up_to_high ? 1 : -1;
    }
    return !nan_;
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
    Key band[key_room(chunk_size)];
    std::uint16_t places[key_room(chunk_size)];
  };

  /// A band that is longer takes more time to list than a second sweep.
  [[nodiscard]] std::int64_t longest_band() const {
    return keys_.size() / (sizeof(Key) == 8 ? 64 : 32) + tuning_of(ex_).spare_band;
  }

  static work_split split(cpu& ex, const key_sequence<Key>& keys) {
    std::int64_t count = 0;
    for (std::int64_t t = 0; t < keys.tensors; ++t) {
      count += ceil_div(keys.sources[t].size, chunk_size);
    }
    return {ex, count, keys.size() / count};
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

  /// Returns whether the work is done, and otherwise what it has learnt.
  bool try_sample(std::int64_t k, bracket<Key>& known) {
    scratch_scope scratch(ex_);
    const bracket_plan<Key> plan =
        plan_brackets(ex_, key_sample(ex_, scratch, keys_), keys_.size(), k, longest_band());
    for (int i = plan.likeliest; i >= 0 && i < plan.brackets;) {
      const bracket<Key> swept = sweep(plan.edges[i], plan.guess, plan.edges[i + 1]);
      if (nan_ || finish(swept, k)) {
        return true;
      }
      if (k > swept.up_to_high) {
        known.low = swept.high;
        known.up_to_low = swept.up_to_high;
        ++i;
      } else if (k <= swept.up_to_low) {
        known.high = swept.low;
        known.up_to_high = swept.up_to_low;
        --i;
      } else {
        known = swept;
        break;
      }
    }
    return false;
  }

  sweep_counts sweep_chunk(const chunk& one, workspace& space, const sweep_limits<Key>& limits,
                           bool collect) const {
    const key_source<Key>& source = *one.source;
    if (limits.low < limits.high && limits.high == pruned_key<Key>) {
      // The band is all that is pruned, so counting the rest will do.
      sweep_counts rest = sweep_chunk(one, space, {limits.high, limits.high, limits.high}, false);
      rest.inside = one.size() - rest.above;
      return rest;
    }
    sweep_counts total;
    // Stored keys are swept where they lie, unless the pruned ones could be in the band.
    bool direct = source.kept_words == nullptr || limits.low >= pruned_key<Key>;
    for (std::int64_t base = 0; base < one.size();) {
      const std::int64_t first = one.first + base;
      const std::int64_t stored = source.stored_of(first, one.size() - base);
      sweep_input<Key> in{{}, nullptr, source.infinity, {}};
      if (direct && stored > 0) {
        in.keys = source.in_place(first, stored);
        in.kept = source.kept_words != nullptr ? source.kept_words + first / 64 : nullptr;
      } else {
        in.keys = source.read(set_, first, std::min(tile_size, one.size() - base), space.keys);
      }
      in.ahead = lookahead::along(in.keys);
      const band_list<Key> band{space.band + total.inside, space.places + total.inside};
      const sweep_counts counts = sweep_keys(set_, in, limits, one.words + base / 64, base,
                                             collect ? band : band_list<Key>{});
      if (counts.nan && in.kept != nullptr) {
        direct = false;  // to see whether it is pruned
        continue;
      }
      total = {total.above + counts.above, total.inside + counts.inside, total.nan || counts.nan};
      base += in.keys.count;
    }
    return total;
  }

  /// Marks the keys up to about `guess` as pruned, and keeps the band if it fits.
  bracket<Key> sweep(Key low, Key guess, Key high) {
    const bool one_value = bracket<Key>{low, high, 0, 0}.span() <= 1;
    edge_ = one_value ? high : std::clamp(guess, low, high);
    std::atomic<std::int64_t> above = 0;
    std::atomic<std::int64_t> inside = 0;
    for_each_chunk([&](chunk& one, workspace& space) {
      const sweep_counts counts = sweep_chunk(one, space, {low, edge_, high}, !one_value);
      above.fetch_add(counts.above, std::memory_order_relaxed);
      one.band_start = inside.fetch_add(counts.inside, std::memory_order_relaxed);
      one.above = counts.above;
      one.inside = counts.inside;
      if (!one_value && one.band_start + one.inside <= capacity_) {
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
    const chunk* one = std::partition_point(chunks_, chunks_ + work_.items,
                                            [&](const chunk& any) { return any.source < source; });
    std::int64_t count = 0;
    for (; one != chunks_ + work_.items && one->source == source; ++one) {
      count += one->size() - one->above - (limit == swept.high ? 0 : one->inside);
      count += limit == swept.low || limit == swept.high ? 0 : band_of(*one).count_up_to(limit);
    }
    return count;
  }

  [[nodiscard]] cached_keys<Key> band_of(const chunk& one) const {
    return {set_, {bytes_of(band_ + one.band_start), one.inside}};
  }

  /// Completes the mask from the last sweep, if that is possible.
  bool finish(const bracket<Key>& swept, std::int64_t k) {
    if (k == swept.up_to_high && edge_ == swept.high) {
      return true;
    }
    if (k < swept.up_to_low || k > swept.up_to_high) {
      return false;
    }
    if (swept.span() == 1) {
      revive_late_ties({swept.high, k - swept.up_to_low});
    } else if (swept.inside() <= capacity_) {
      const cached_keys<Key> band{set_, padded_keys(band_, swept.inside())};
      const cut<Key> at = cut_in_band(band, swept, k);
      patch_chunks(at);
      edge_ = std::max(at.key, swept.low);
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
            write_cut<Key>({set_, read(one, space)}, one.source->infinity, at, one.words);
          } else if (one.inside > 0) {
            const auto lower = static_cast<Key>(at.key - 1);
            sweep_chunk(one, space, {lower, lower, lower}, false);
          }
        },
        split);
  }

  /// Moves the edge of the masks to a cut in the band.
  void patch_chunks(cut<Key> at) {
    for (chunk* one = chunks_; one != chunks_ + work_.items; ++one) {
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
      patch_band<Key>(set_, {band_ + one.band_start, places_ + one.band_start}, one.inside, edge_,
                      {at.key, one.ties}, one.words);
    });
  }

  cpu& ex_;
  instruction_set set_;
  scratch_scope scratch_;
  key_sequence<Key> keys_;
  work_split work_;  ///< Of the chunks.
  int most_workers_;
  std::int64_t capacity_;
  chunk* chunks_;
  Key* band_;
  std::uint16_t* places_;
  workspace* workspaces_;
  Key edge_ = 0;  ///< Where the masks now part the pruned keys from the kept.
  std::atomic<bool> nan_ = false;
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
