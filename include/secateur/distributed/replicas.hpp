#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "secateur/core/destination.hpp"
#include "secateur/distributed/lockstep.hpp"
#include "secateur/prune/statistic.hpp"
#include "secateur/quant/qat_state.hpp"

// State that every rank holds whole. Each call here is collective, and waits.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Joins the ranges of all ranks, widens each histogram to them, and adds the counts.
inline void join_statistics(lockstep& ranks, const statistics& own) {
  const std::int64_t ranges = own.units * (own.chooses ? 2 : 1);
  // Each rank has slots of its own, so adding gathers.
  std::vector<std::int64_t> slots(1 + ranks.size() * ranges);
  slots[0] = *own.non_finite();
  std::transform(own.ranges(), own.ranges() + ranges, slots.begin() + 1 + ranks.rank() * ranges,
                 [](value_range one) { return bit_cast<std::int64_t>(one); });
  ranks.sum(std::span(slots));
  *own.non_finite() = slots[0];
  for (std::int64_t i = 0; i + 1 < std::ssize(slots); ++i) {
    const auto range = bit_cast<value_range>(slots[1 + i]);
    if (const std::int64_t unit = i % ranges; unit < own.units) {
      own.cover(unit, range);
    } else {
      own.ranges()[unit] = own.ranges()[unit].joined(range);
    }
  }
  if (own.bins > 0) {
    ranks.sum(std::span(own.counts(0), own.counts(own.units)));
  }
}

inline namespace SECATEUR_BASELINE {

template <class Executor, class T>
std::vector<T> read_all(Executor& ex, const T* data, std::int64_t count) {
  std::vector<T> values(count);
  backend<Executor>::read_bytes(ex, data, values.size() * sizeof(T), values.data());
  return values;
}

template <class Executor, class Accumulator>
std::vector<double> read_sums(Executor& ex, const Accumulator& sums) {
  const any_view<typename Accumulator::space_type> view = sums.sums();
  backend<Executor>::require_reachable(ex, view);
  if (view.dtype() == dtype::float64) {
    return read_all(ex, reinterpret_cast<const double*>(view.data()), view.size());
  }
  const auto narrow = read_all(ex, reinterpret_cast<const float*>(view.data()), view.size());
  return {narrow.begin(), narrow.end()};
}

template <class Executor, class Accumulator>
void write_sums(Executor& ex, const std::vector<double>& values, std::int64_t batches,
                Accumulator& sums, [[maybe_unused]] std::int64_t samples = 0) {
  typename backend<Executor>::scratch scratch(ex);
  auto* const staged = scratch.template take<double>(std::ssize(values));
  backend<Executor>::write_bytes(ex, values.data(), values.size() * sizeof(double), staged);
  const tensor_view saved{ex.space(), staged, sums.sums().shape()};
  if constexpr (requires { sums.samples(); }) {
    sums.restore(ex, saved, batches, samples);
  } else {
    sums.restore(ex, saved, batches);
  }
}

template <class Executor, class Accumulator>
void add_over_ranks(Executor& ex, lockstep& ranks, Accumulator& sums) {
  std::vector<double> values = read_sums(ex, sums);
  std::int64_t counts[] = {sums.batches(), 0};
  if constexpr (requires { sums.samples(); }) {
    counts[1] = sums.samples();
  }
  ranks.sum(std::span(values));
  ranks.sum(std::span(counts));
  write_sums(ex, values, counts[0], sums, counts[1]);
}

}  // namespace SECATEUR_BASELINE

/// A `statistic`, or a type that is made of one.
template <class T>
concept accumulator = requires(const T& sums) { layout_of(sums); };

struct observer_access {
  template <class Observer>
  static std::uint64_t fingerprint(const Observer& watcher) {
    return fingerprint_of(
        concat(watcher.grid(), watcher.layout_.count(), " ", watcher.bytes_.size()));
  }

  template <class Executor, class Observer>
  SECATEUR_INLINE static void reduce(Executor& ex, lockstep& ranks, Observer& watcher) {
    const statistics held = watcher.held(ex);
    auto image = read_all(ex, held.non_finite(), static_cast<std::int64_t>(held.bytes() / 8));
    ranks.expect_same(fingerprint(watcher), "grid, units and bins");
    if (!ranks.is_same(fingerprint_of(std::as_bytes(std::span(image)), watcher.batches_))) {
      join_statistics(ranks, watcher.statistics_at(image.data()));
      ranks.sum(std::span(&watcher.batches_, 1));
      backend<Executor>::write_bytes(ex, image.data(), held.bytes(), held.data);
    }
  }

  /// The batch is observed apart, joined with those of the other ranks, and then taken in.
  template <class Executor, class Policy, class Space>
  SECATEUR_INLINE static void update(Executor& ex, lockstep& ranks,
                                     observer<Policy, Space>& watcher,
                                     const masked_input<Space>& batch) {
    using ops = backend<Executor>;
    const statistics held = watcher.held(ex);
    const tiling units = watcher.layout_.over(batch.values.shape());
    std::vector<std::int64_t> image(held.bytes() / 8);
    const statistics on_host = watcher.statistics_at(image.data());
    for (std::int64_t unit = 0; unit < held.units; ++unit) {
      clear_ranges{on_host}(unit);
    }
    typename ops::scratch scratch(ex);
    const statistics apart =
        watcher.statistics_at(scratch.template take<std::int64_t>(std::ssize(image)));
    if (batch.values.size() > 0) {
      ops::write_bytes(ex, on_host.data, held.bytes(), apart.data);
      observe(ex, watcher.policy_, watcher.grid_, apart, batch, units);
      ops::read_bytes(ex, apart.data, held.bytes(), on_host.data);
    }
    ranks.expect_same(fingerprint(watcher), "layer, grid, units and bins");
    join_statistics(ranks, on_host);
    ranks.close_quietly();
    ops::write_bytes(ex, on_host.data, held.bytes(), apart.data);
    if constexpr (range_policy<Policy>) {
      ops::for_each(ex, held.units, 4,
                    next_range<Policy>{watcher.policy_, held.ranges(), apart.ranges()});
      ops::copy_bytes(ex, apart.ranges(),
                      static_cast<std::size_t>(held.units) * sizeof(value_range), held.ranges());
    } else {
      ops::for_each(ex, held.units, 4 + held.bins, merge_unit{held, apart});
    }
    ops::for_each(ex, 1, 1, add_count{held.non_finite(), apart.non_finite()});
    ++watcher.batches_;
  }
};

}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// The batches of all ranks, in a new statistic or accumulator. State that is the same on every
/// rank is taken to be reduced already, so reducing twice changes nothing; go on adding batches to
/// the local one.
template <executor Executor, detail::accumulator Accumulator>
[[nodiscard]] Accumulator reduce(Executor& ex, const communicator& ranks,
                                 const Accumulator& local) {
  std::optional<Accumulator> total;
  detail::lockstep(ranks, detail::lockstep::small_frame).run([&](detail::lockstep& all) {
    const std::vector<double> sums = detail::read_sums(ex, total.emplace(local));
    const detail::sums_layout layout = layout_of(local);
    all.expect_same(detail::fingerprint_of(layout.text), layout.what);
    std::uint64_t counts = detail::scramble(local.batches());
    if constexpr (requires { local.samples(); }) {
      counts += local.samples();
    }
    if (!all.is_same(detail::fingerprint_of(std::as_bytes(std::span(sums)), counts))) {
      detail::add_over_ranks(ex, all, total.value());
    }
  });
  return std::move(total).value();
}

/// Likewise, what `merge` would make of the observers of all ranks.
template <executor Executor, class Policy, class Space>
[[nodiscard]] observer<Policy, Space> reduce(Executor& ex, const communicator& ranks,
                                             const observer<Policy, Space>& local) {
  std::optional<observer<Policy, Space>> total;
  detail::lockstep(ranks, detail::lockstep::small_frame).run([&](detail::lockstep& all) {
    detail::observer_access::reduce(ex, all, total.emplace(local));
  });
  return std::move(total).value();
}

/// `update` with one batch, of which each rank has a part: its own samples, or its slice along an
/// axis that every unit spans. A part may be empty. Observers that were the same stay the same, and
/// a moving average moves once. A frozen observer makes no exchange.
template <executor Executor, class Policy, class Space, maybe_masked Batch>
void update(Executor& ex, const communicator& ranks, observer<Policy, Space>& watcher,
            const Batch& part) {
  if (ranks.size() == 1 || watcher.is_frozen()) {
    return watcher.update(ex, part);
  }
  detail::lockstep(ranks, detail::lockstep::small_frame).run([&](detail::lockstep& all) {
    detail::observer_access::update(ex, all, watcher, detail::as_input(ex.space(), part));
  });
}

/// `forward` for a QAT state whose batch is spread over the ranks, as for `update`. It is an
/// error if the ranks give different names for the `layer`.
template <executor Executor, class Policy, class Space, maybe_masked In, floating_tensor Out>
void forward(Executor& ex, const communicator& ranks, qat_state<Policy, Space>& state,
             const In& part, Out&& out, std::string_view layer = {}) {
  if (ranks.size() == 1 || !state.is_observing()) {
    return state.forward(ex, part, out);
  }
  detail::lockstep together(ranks, detail::lockstep::small_frame, detail::fingerprint_of(layer));
  together.run([&](detail::lockstep& all) {
    const auto input = detail::as_input(ex.space(), part);
    detail::output_for(input.values, detail::bound(ex.space(), out));
    detail::observer_access::update(ex, all, state.observer(), input);
  });
  state.refresh(ex);
  state.evaluate(ex, part, out);
}

/// Gives every rank the root's mask. All must have its shape.
template <executor Executor, writable_mask Mask>
void broadcast(Executor& ex, const communicator& ranks, Mask&& bits, int root = 0) {
  detail::lockstep(ranks, detail::lockstep::small_frame).run([&](detail::lockstep& all) {
    const auto view = detail::write_bits(bits);
    if (root < 0 || root >= ranks.size()) {
      detail::fail("there is no rank ", root, " among ", ranks.size());
    }
    detail::backend<Executor>::require_reachable(ex, view);
    auto words = detail::read_all(ex, view.words(), detail::word_count(view.size()));
    all.expect_same(detail::fingerprint_of(to_string(view.shape()), root),
                    "shape of mask, or root");
    all.broadcast(std::as_writable_bytes(std::span(words)), root);
    all.close_quietly();
    detail::backend<Executor>::write_bytes(ex, words.data(), words.size() * 8, view.words());
  });
}

/// Whether every rank has the same masks, by their hashes, in one small exchange.
template <executor Executor, readable_mask... Masks>
[[nodiscard]] bool is_same_on_all_ranks(Executor& ex, const communicator& ranks,
                                        const Masks&... masks) {
  bool same = true;
  detail::lockstep(ranks, detail::lockstep::small_frame).run([&](detail::lockstep& all) {
    std::uint64_t hash = 0;
    for (const std::uint64_t one :
         std::initializer_list<std::uint64_t>{secateur::hash(ex, masks)...}) {
      hash = detail::scramble(hash + one);
    }
    same = all.is_same(hash);
    all.close_quietly();
  });
  return same;
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
