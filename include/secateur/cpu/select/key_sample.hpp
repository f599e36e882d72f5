#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "secateur/cpu/select/key_passes.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The keys of several tensors, end to end, without copying them.
template <class Key>
struct key_sequence {
  const key_source<Key>* sources;
  const std::int64_t* starts;  ///< One for each tensor, then the total.
  std::int64_t tensors;

  static key_sequence of(scratch_scope& scratch, const key_source<Key>* sources,
                         std::int64_t tensors) {
    auto* const starts = scratch.take<std::int64_t>(tensors + 1);
    starts[0] = 0;
    for (std::int64_t t = 0; t < tensors; ++t) {
      starts[t + 1] = starts[t] + sources[t].size;
    }
    return {sources, starts, tensors};
  }

  [[nodiscard]] std::int64_t size() const { return starts[tensors]; }
  [[nodiscard]] std::int64_t tensor_at(std::int64_t index) const {
    return std::upper_bound(starts, starts + tensors, index) - starts - 1;
  }

  void copy(instruction_set set, std::int64_t first, std::int64_t count, Key* out) const {
    for (std::int64_t t = tensor_at(first), done = 0; done < count; ++t) {
      const std::int64_t part = std::min(count - done, starts[t + 1] - (first + done));
      sources[t].copy(set, first + done - starts[t], part, out + done);
      done += part;
    }
  }
};

/// Limits that cut the keys into brackets, one of which very likely holds the k-th lowest key.
template <class Key>
struct bracket_plan {
  Key edges[4];
  int brackets = 0;
  int likeliest = 0;
  Key guess = 0;  ///< The likeliest limit.
};

/// Neighbouring keys come at the price of one, so the sample is made of runs.
inline constexpr std::int64_t sample_run = 32;

/// One run from a pseudo-random place in each of `runs` equal stretches of the keys.
struct sample_places {
  // The band shrinks with the root of the sample, so this size balances the cost of the two.
  explicit sample_places(std::int64_t keys)
      : runs(2 * std::max<std::int64_t>(
                     1, static_cast<std::int64_t>(std::pow(keys, 2.0 / 3)) / sample_run)),
        stretch(keys / sample_run / runs),
        longer(keys / sample_run % runs) {}

  std::int64_t operator[](std::int64_t run) const {
    auto mixed = static_cast<std::uint64_t>(run + 1) * 0x9e3779b97f4a7c15U;
    mixed = (mixed ^ mixed >> 29U) * 0xbf58476d1ce4e5b9U;
    const auto jitter = static_cast<std::int64_t>(mixed >> 33U) % stretch;
    return (run * stretch + run * longer / runs + jitter) * sample_run;
  }

  std::int64_t runs;
  std::int64_t stretch;
  std::int64_t longer;
};

/// A sample of the keys, in scratch.
template <class Key>
class key_sample {
 public:
  key_sample(cpu& ex, scratch_scope& scratch, const key_sequence<Key>& keys)
      : places(keys.size()),
        set_(ex.instructions()),
        drawn_(scratch.take<Key>(key_room(places.runs * sample_run))) {
    parallel_for(ex, {ex, places.runs, 8 * sample_run},
                 [&](int, std::int64_t first, std::int64_t last) { draw(keys, first, last); });
    padded_keys(drawn_, places.runs * sample_run);
  }

  [[nodiscard]] cached_keys<Key> runs(std::int64_t first, std::int64_t count) const {
    return {set_, {bytes_of(drawn_ + first * sample_run), count * sample_run}};
  }

  const sample_places places;

 private:
  /// Every run is a miss of the caches, so many are kept on their way.
  void draw(const key_sequence<Key>& keys, std::int64_t first, std::int64_t last) {
    constexpr std::int64_t lead = 32;
    struct {
      std::int64_t tensor, index;
    } coming[lead];
    std::int64_t t = keys.tensor_at(places[first]);
    for (std::int64_t run = first; run < last + lead; ++run) {
      auto& own = coming[run % lead];
      if (Key* const out = drawn_ + (run - lead) * sample_run; run - lead >= first) {
        const key_source<Key>& source = keys.sources[own.tensor];
        if (source.stores(own.index, sample_run)) {
          copy_stored(source, own.index, out);
        } else {
          keys.copy(set_, keys.starts[own.tensor] + own.index, sample_run, out);
        }
      }
      if (run < last) {
        const std::int64_t place = places[run];
        while (keys.starts[t + 1] <= place) {
          ++t;
        }
        own = {t, place - keys.starts[t]};
        if (const key_source<Key>& source = keys.sources[t]; source.stored != nullptr) {
          prefetch<sample_run * sizeof(Key)>(source.stored, own.index * width<Key>);
          prefetch<1>(source.stored, (own.index + sample_run) * width<Key> - 1);
          prefetch<1>(source.kept_words != nullptr ? source.kept_words + own.index / 64
                                                   : static_cast<const void*>(coming),
                      0);
        }
      }
    }
  }

  static void copy_stored(const key_source<Key>& source, std::int64_t first, Key* __restrict out) {
    const key_span<Key> keys = source.in_place(first, sample_run);
    SECATEUR_INDEPENDENT
    for (std::int64_t i = 0; i < sample_run; ++i) {
      out[i] = keys[i];
    }
    if (source.kept_words != nullptr) {
      const std::uint64_t kept = source.kept_units().word_at(first);
      for (std::int64_t i = 0; i < sample_run; ++i) {
        const auto bits = static_cast<Key>(-static_cast<Key>(kept >> i & 1U));
        out[i] = static_cast<Key>((out[i] & bits) | (pruned_key<Key> & ~bits));
      }
    }
  }

  instruction_set set_;
  Key* drawn_;
};

/// The variance of the sample's count of keys up to `limit`. Keys within a run are often alike, as
/// rows differ in scale, so it is measured from the differences between successive runs.
template <class Isa, class Key>
SECATEUR_INLINE double count_variance(key_span<Key> sample, Key limit) {
  std::int64_t sum = 0;
  for (std::int64_t i = 0; i < sample.count; i += 2 * sample_run) {
    const std::uint64_t above = sample.template block<Isa>(i).above(limit);
    const std::int64_t difference =
        std::popcount(above & low_bits(sample_run)) - std::popcount(above >> sample_run);
    sum += difference * difference;
  }
  return static_cast<double>(sum);
}

/// Plans for 0 < k < size. `capacity` is how many keys the band can hold.
template <class Key>
bracket_plan<Key> plan_brackets(cpu& ex, const key_sample<Key>& drawn, std::int64_t keys,
                                std::int64_t k, std::int64_t capacity, double uncertainty = 1) {
  const auto total = static_cast<double>(keys);
  const cached_keys<Key> sample = drawn.runs(0, drawn.places.runs);
  const std::int64_t size = sample.keys.count;
  const double share = static_cast<double>(k) / total;
  const std::int64_t rank =
      std::clamp<std::int64_t>(std::llround(share * static_cast<double>(size)), 1, size);
  const double independent = share * (1 - share) * static_cast<double>(size);
  // Pivots need not be exact order statistics: a fraction of a standard error is near enough.
  const auto slack = static_cast<std::int64_t>(std::sqrt(independent) / 2);
  search_hint<Key> hint = sample.hint_for(rank);
  const bracket<Key> middle = narrow(bracket<Key>::everything(size), rank, slack, sample, hint);
  const auto around = [&](std::int64_t target) {
    // The counts so far already bound it on one side, and tell how far to go.
    bracket<Key> known = middle;
    if (target <= middle.up_to_low) {
      known = {below_all_keys<Key>, middle.low, 0, middle.up_to_low};
    } else if (target > middle.up_to_high) {
      known = {middle.high, highest_key<Key>, middle.up_to_high, size};
    }
    search_hint<Key> there = hint.moved(target - middle.up_to_high);
    return narrow(known, target, 2 * slack, sample, there);
  };
  const double measured = dispatch(sample.set, [&](auto isa) {
    return count_variance<decltype(isa)>(sample.keys, middle.high);
  });
  const auto margin = static_cast<std::int64_t>(tuning_of(ex).standard_errors * uncertainty *
                                                (std::sqrt(std::max(measured, independent)) + 2));
  const bracket<Key> lower = around(std::max<std::int64_t>(rank - margin, 1));
  const bracket<Key> upper = around(std::min(rank + margin, size));

  bracket_plan<Key> plan{};
  plan.guess = middle.guess_for(rank);
  // A search that hits its rank exactly stops at once, wherever its low end then is.
  const bool lower_is_tie = lower.span() == 1;
  const Key low = lower_is_tie ? lower.low : std::min(lower.high, middle.high) - 1;
  plan.edges[0] = rank - margin < 1 ? below_all_keys<Key> : low;
  const auto add_edge = [&](Key edge) {
    if (edge > plan.edges[plan.brackets]) {
      plan.likeliest = plan.edges[plan.brackets] < middle.high ? plan.brackets : plan.likeliest;
      plan.edges[++plan.brackets] = edge;
    }
  };
  const std::int64_t inside =
      upper.up_to_high - (lower_is_tie ? lower.up_to_low : lower.up_to_high);
  if (static_cast<double>(inside) / static_cast<double>(size) * total >
      0.8 * static_cast<double>(capacity)) {
    // Heavy ties at the pivots would overflow the band. Alone in a bracket, they need only a count.
    if (lower_is_tie) {
      add_edge(lower.high);
    }
    if (upper.span() == 1) {
      add_edge(upper.low);
    }
  }
  add_edge(rank + margin > size && upper.span() > 1 ? highest_key<Key> : upper.high);
  return plan;
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
