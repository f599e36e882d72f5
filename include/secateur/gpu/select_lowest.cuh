#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "secateur/gpu/cut_search.cuh"
#include "secateur/gpu/key_source.cuh"
#include "secateur/mask/operations.hpp"

// The k lowest units of any number of tensors, in one read. A sample brackets the cut. One sweep
// writes the bits that are certain and sets aside the band in between, where the cut is then found.
// If the counts show that the bracket missed, the same passes count the tensors themselves. The
// device decides which, so the host queues the same launches either way and never waits.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu {

/// A search whose passes many blocks share.
template <class Key>
struct grid_search {
  cut_search<Key> search;
  std::uint32_t blocks_done;
  std::uint64_t counts[digit_count];

  /// `count_own(search, counts)` counts the candidates of this block, which is one of `blocks`.
  template <class Counter>
  SECATEUR_DEVICE void pass(std::int64_t blocks, const Counter& count_own) {
    struct storage {
      digit_counts counts;
      bool is_last;
    };
    const cut_search<Key> now = search;
    if (now.is_done()) {
      return;
    }
    auto& own = block::shared<storage>();
    own.counts.clear();
    block::barrier();
    count_own(now, own.counts.of);
    block::barrier();
    for (int digit = block::rank(); digit < digit_count; digit += block_size) {
      if (own.counts.of[digit] != 0) {
        atomic_add(counts + digit, own.counts.of[digit]);
      }
    }
    block::fence();
    block::barrier();
    if (block::rank() == 0) {
      own.is_last = atomic_add(&blocks_done, 1) == blocks - 1;
    }
    block::barrier();
    if (own.is_last) {
      block::fence();
      std::uint64_t* const mine = counts + std::int64_t{8} * block::rank();
      now.settle_digit(make_octet([&](int j) { return atomic_read(mine + j); }), search);
      unrolled<8>([&](int j) { mine[j] = 0; });
      if (block::rank() == 0) {
        blocks_done = 0;
      }
    }
  }
};

template <class Key>
struct selection_state {
  grid_search<Key> bracket[2];
  grid_search<Key> exact;
  std::uint64_t below;
  std::uint64_t in_band;
  bool band_holds_cut;
};

/// Some units with their keys: the sample, and later the band.
template <class Key>
struct key_list {
  Key* keys;
  std::int64_t* positions;
  std::int64_t capacity;

  SECATEUR_DEVICE void put(std::uint64_t slot, Key key, std::int64_t position) const {
    if (slot < static_cast<std::uint64_t>(capacity)) {
      keys[slot] = key;
      positions[slot] = position;
    }
  }

  SECATEUR_DEVICE void count(const cut_search<Key>& search, std::uint32_t* counts,
                             std::int64_t first, std::int64_t end, std::int64_t step) const {
    for (std::int64_t i = first; i < end; i += step) {
      if (search.is_candidate(keys[i], positions[i])) {
        search.count(counts, keys[i], positions[i]);
      }
    }
  }
};

template <class Key>
struct selection_plan {
  selection_state<Key>* state;
  key_list<Key> list;
  std::int64_t units;
  std::int64_t k;
  int position_bits;
  std::int64_t samples;  ///< 0 if the tensors are counted straight away.
  std::int64_t sample_ranks[2];
  std::uint32_t cache_room;
};

template <class Key>
struct start_selection {
  selection_plan<Key> plan;

  SECATEUR_DEVICE void operator()(std::int64_t digit) const {
    selection_state<Key>& state = *plan.state;
    const auto start = [&](grid_search<Key>& one, std::int64_t rank, std::int64_t candidates) {
      one.counts[digit] = 0;
      if (digit == 0) {
        one.search = {rank, candidates, plan.position_bits};
        one.blocks_done = 0;
      }
    };
    start(state.bracket[0], plan.sample_ranks[0], plan.samples);
    start(state.bracket[1], plan.sample_ranks[1], plan.samples);
    start(state.exact, plan.k, plan.units);
    if (digit == 0) {
      state.below = state.in_band = 0;
      state.band_holds_cut = false;
    }
  }
};

/// One unit at a random place in each of equal stretches, so that no period fools the sample.
template <class Source, class Key = typename Source::key_type>
struct draw_sample {
  selection_plan<Key> plan;
  job_table<Source> sources;
  divisor samples;
  divisor stretch;

  SECATEUR_DEVICE void operator()(std::int64_t i) const {
    const std::int64_t rest = plan.units - stretch.value() * plan.samples;
    const auto random = static_cast<std::int64_t>(scramble(static_cast<std::uint64_t>(i)) >> 1U);
    const std::int64_t position =
        i * stretch.value() + samples.divide(i * rest).quotient + stretch.divide(random).remainder;
    const Source& source = entry_at(sources, position).job;
    plan.list.put(i, source.key(position - source.first_position), position);
  }
};

/// Even blocks look for the lower end, and odd ones for the upper.
template <class Key>
struct narrow_bracket {
  selection_plan<Key> plan;

  SECATEUR_DEVICE void operator()() const {
    const std::int64_t blocks = block::count() / 2;
    plan.state->bracket[block::index() % 2].pass(blocks, [&](const auto& search, auto* counts) {
      plan.list.count(search, counts, block::index() / 2 * block_size + block::rank(), plan.samples,
                      blocks * block_size);
    });
  }
};

struct add_counts {
  SECATEUR_DEVICE std::uint64_t operator()(std::uint64_t a, std::uint64_t b) const { return a + b; }
};

template <class Source, class Key = typename Source::key_type>
struct sweep {
  selection_plan<Key> plan;
  job_table<Source> sources;
  fault_sink faults;

  struct storage {
    key_cache<Key> band;
    std::uint64_t first_slot;
  };

  SECATEUR_DEVICE void operator()() const {
    auto& own = block::shared<storage>();
    const cut<Key> low = plan.state->bracket[0].search.highest();
    const cut<Key> high = plan.state->bracket[1].search.highest();
    std::uint64_t below = 0;
    sources.for_each_task([&](const Source& source, std::int64_t task) {
      if (block::rank() == 0) {
        own.band.offered = 0;
      }
      block::barrier();
      source.for_each_piece(task, [&](piece part, const octet<Key>& keys) {
        const std::int64_t first = source.first_position + part.first;
        const std::uint32_t pruned = low.roughly_covered(keys, first) & part.lanes();
        const std::uint32_t open = high.roughly_covered(keys, first) & part.lanes() & ~pruned;
        source.note_nan(faults, part.first, keys);
        write_lanes(source.result, part.first, part.lanes() & ~pruned);
        below += count_ones(pruned);
        if (const std::uint32_t refused = own.band.offer(keys, first, open, plan.cache_room)) {
          std::uint64_t slot = atomic_add(&plan.state->in_band, count_ones(refused));
          unrolled<8>([&](int j) {
            if (has_lane(refused, j)) {
              plan.list.put(slot++, keys.lane[j], first + j);
            }
          });
        }
      });
      block::barrier();
      flush(own);
    });
    below = block::reduce(below, add_counts{});
    if (block::rank() == 0) {
      atomic_add(&plan.state->below, below);
    }
  }

  /// Moves a task's band to the list with one atomic.
  SECATEUR_DEVICE void flush(storage& own) const {
    const std::uint32_t held = at_most(own.band.offered, plan.cache_room);
    if (block::rank() == 0) {
      own.first_slot = atomic_add(&plan.state->in_band, held);
    }
    block::barrier();  // the slots are known
    for (std::uint32_t i = block::rank(); i < held; i += block_size) {
      plan.list.put(own.first_slot + i, own.band.keys[i], own.band.positions[i]);
    }
  }
};

template <class Key>
struct judge_bracket {
  selection_plan<Key> plan;
  std::int64_t* fallbacks;

  SECATEUR_DEVICE void operator()(std::int64_t /*index*/) const {
    selection_state<Key>& state = *plan.state;
    const std::int64_t rank = plan.k - static_cast<std::int64_t>(state.below);
    const auto band = static_cast<std::int64_t>(state.in_band);
    if (rank >= 0 && rank <= band && band <= plan.list.capacity) {
      state.band_holds_cut = true;
      state.exact.search = {rank, band, plan.position_bits};
    } else if (fallbacks != nullptr) {
      ++*fallbacks;
    }
  }
};

template <class Source, class Key = typename Source::key_type>
struct narrow_cut {
  selection_plan<Key> plan;
  job_table<Source> sources;

  SECATEUR_DEVICE void operator()() const {
    selection_state<Key>& state = *plan.state;
    state.exact.pass(block::count(), [&](const cut_search<Key>& search, std::uint32_t* counts) {
      if (state.band_holds_cut) {
        const auto band = static_cast<std::int64_t>(state.in_band);
        return plan.list.count(search, counts, grid_rank(), band, grid_size());
      }
      sources.for_each_task([&](const Source& source, std::int64_t task) {
        source.for_each_piece(task, [&](piece part, const octet<Key>& keys) {
          search.count(counts, keys, source.first_position + part.first, part.lanes());
        });
      });
    });
  }
};

template <class Source, class Key = typename Source::key_type>
struct write_selection {
  selection_plan<Key> plan;
  job_table<Source> sources;
  fault_sink faults;

  SECATEUR_DEVICE void operator()() const {
    const cut<Key> found = plan.state->exact.search.highest();
    if (plan.state->band_holds_cut) {
      const auto band = static_cast<std::int64_t>(plan.state->in_band);
      for (std::int64_t i = grid_rank(); i < band; i += grid_size()) {
        if (const auto position = plan.list.positions[i];
            found.covers(plan.list.keys[i], position)) {
          const Source& source = entry_at(sources, position).job;
          clear_lanes(source.result, position - source.first_position, 1);
        }
      }
      return;
    }
    sources.for_each_task([&](const Source& source, std::int64_t task) {
      source.for_each_piece(task, [&](piece part, const octet<Key>& keys) {
        source.note_nan(faults, part.first, keys);
        write_lanes(source.result, part.first,
                    part.lanes() & ~found.covered(keys, source.first_position + part.first));
      });
    });
  }
};

template <class Key>
selection_plan<Key> plan_selection(gpu& ex, scratch_scope& scratch, std::int64_t units,
                                   std::int64_t k) {
  const gpu_tuning& tuning = state_of(ex).tuning;
  const std::int64_t samples =
      units < tuning.least_sampled ? 0 : std::min<std::int64_t>(units / 64, 1 << 18);
  const std::int64_t capacity = samples == 0 ? 0 : units / 64 + tuning.spare_band;
  const double share = static_cast<double>(k) / static_cast<double>(units);
  const double middle = share * static_cast<double>(samples);
  // The constant covers shares so near 0 or 1 that the count is far from Gaussian.
  const double margin = tuning.standard_errors * (std::sqrt(middle * (1 - share)) + 1);
  return {scratch.take<selection_state<Key>>(1),
          {scratch.take<Key>(capacity), scratch.take<std::int64_t>(capacity), capacity},
          units,
          k,
          position_bits_for(units),
          samples,
          {static_cast<std::int64_t>(middle - margin), std::llround(middle + margin)},
          tuning.cached_keys};
}

/// `units` is not 0.
template <class Source, class Key = typename Source::key_type>
void select_lowest_units(gpu& ex, const job_table<Source>& sources, std::int64_t units,
                         std::int64_t k) {
  scratch_scope scratch(ex);
  const selection_plan<Key> plan = plan_selection<Key>(ex, scratch, units, k);
  const int passes = cut_search<Key>::passes(plan.position_bits);
  launch_each(ex, digit_count, start_selection<Key>{plan});
  if (plan.samples > 0) {
    launch_each(
        ex, plan.samples,
        draw_sample<Source>{plan, sources, divisor(plan.samples), divisor(units / plan.samples)});
    for (int pass = 0; pass < passes; ++pass) {
      launch(ex, 2 * blocks_for(ex, ceil_div(plan.samples, digit_count), 1),
             narrow_bracket<Key>{plan});
    }
    launch(ex, blocks_for(ex, sources.tasks), sweep<Source>{plan, sources, fault_sink(ex)});
    launch_each(ex, 1, judge_bracket<Key>{plan, state_of(ex).tuning.fallbacks});
  }
  for (int pass = 0; pass < passes; ++pass) {
    launch(ex, blocks_for(ex, sources.tasks, 4), narrow_cut<Source>{plan, sources});
  }
  launch(ex, blocks_for(ex, sources.tasks), write_selection<Source>{plan, sources, fault_sink(ex)});
  commit_fault<nan_score>(ex, locate_nan<Source>{sources});
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu
