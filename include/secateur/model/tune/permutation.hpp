#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "secateur/core/any_view.hpp"
#include "secateur/core/executor.hpp"
#include "secateur/mask/operations.hpp"
#include "secateur/model/tune/matching.hpp"
#include "secateur/prune/budgets.hpp"

namespace SECATEUR_NAMESPACE {

/// For the search of `permutation_for`.
struct permutation_options {
  /// Each takes about 128 comparisons for every group of M scores.
  int passes = 64;
  std::uint64_t seed = 0;
};

/// What `permutation_for` found.
struct channel_order {
  /// Position i takes the channel `order[i]`.
  std::vector<std::int64_t> order = {};
  /// The share of the sum of the magnitudes that the pattern keeps, without and with the order.
  double kept_before = 1;
  double kept_after = 1;
};

namespace detail {

/// The magnitudes of each channel, side by side and scaled to at most 1, and their present order.
class channel_groups {
 public:
  channel_groups(const any_view<host>& scores, const axis_split& along, const n_of_m& pattern)
      : order(along.extent),
        n_(pattern.n()),
        m_(pattern.m()),
        rows_(ceil_div(along.outer * along.inner, lanes) * lanes),
        values_(along.extent * rows_) {
    std::iota(order.begin(), order.end(), 0);
    double largest = 0;
    for (std::int64_t i = 0; i < scores.size(); ++i) {
      if (!std::isfinite(scores[i])) {
        fail("permutation_for: the score at index ", i, " is ", scores[i]);
      }
      largest = std::max(largest, std::abs(scores[i]));
    }
    for (std::int64_t i = 0; i < scores.size() && largest > 0; ++i) {
      const std::int64_t line = i / along.inner;
      values_[line % along.extent * rows_ + line / along.extent * along.inner + i % along.inner] =
          static_cast<float>(std::abs(scores[i]) / largest);
    }
  }

  [[nodiscard]] std::int64_t groups() const { return ceil_div(std::ssize(order), m_); }
  [[nodiscard]] std::int64_t rows() const { return rows_; }
  /// A position in the group, by a random number.
  [[nodiscard]] std::int64_t place_in(std::int64_t group, std::uint64_t draw) const {
    return group * m_ + static_cast<std::int64_t>(draw % (end_of(group) - group * m_));
  }

  [[nodiscard]] double kept_share() const {
    double kept = 0;
    for (std::int64_t group = 0; group < groups(); ++group) {
      const std::vector<float> best = largest_in(group, -1);
      kept = std::accumulate(best.begin(), best.end(), kept);
    }
    const double all = std::accumulate(values_.begin(), values_.end(), 0.0);
    return all > 0 ? kept / all : 1;
  }

  /// Takes the channels from these positions, each in another group, and puts them back in the best
  /// way. In a row, a channel adds to a group what it has above the Nth largest of the others.
  void exchange(std::span<const std::int64_t> places) {
    const std::size_t size = places.size();
    std::vector<double> gains(size * size);
    for (std::size_t to = 0; to < size; ++to) {
      const std::vector<float> best = largest_in(places[to] / m_, places[to]);
      for (std::size_t from = 0; from < size; ++from) {
        gains[from * size + to] = excess(at(places[from]), &best[(n_ - 1) * rows_]);
      }
    }
    const std::vector<std::size_t> sources = best_matching(gains, size);
    double before = 0;
    double after = 0;
    std::vector<std::int64_t> channels(size);
    for (std::size_t to = 0; to < size; ++to) {
      before += gains[to * size + to];
      after += gains[sources[to] * size + to];
      channels[to] = order[places[sources[to]]];
    }
    for (std::size_t to = 0; to < size && after > before * (1 + 1e-6); ++to) {
      order[places[to]] = channels[to];
    }
  }

  std::vector<std::int64_t> order;

 private:
  /// Loops over this many are vectorised, and their sums have one order under any flags.
  static constexpr std::int64_t lanes = 16;

  [[nodiscard]] const float* at(std::int64_t place) const { return &values_[order[place] * rows_]; }
  [[nodiscard]] std::int64_t end_of(std::int64_t group) const {
    return std::min<std::int64_t>((group + 1) * m_, std::ssize(order));
  }

  /// [N, rows]: the largest values of each row downwards, but for those of one position.
  [[nodiscard]] std::vector<float> largest_in(std::int64_t group, std::int64_t without) const {
    std::vector<float> best(n_ * rows_);
    for (std::int64_t place = group * m_; place < end_of(group); ++place) {
      for (std::int64_t row = 0; row < rows_ && place != without; row += lanes) {
        float carried[lanes];
        std::copy_n(at(place) + row, lanes, carried);
        for (std::int64_t rank = 0; rank < n_; ++rank) {
          float* const held = &best[rank * rows_ + row];
          for (std::int64_t lane = 0; lane < lanes; ++lane) {
            const float old = held[lane];
            const float given = carried[lane];
            held[lane] = old > given ? old : given;
            carried[lane] = old < given ? old : given;
          }
        }
      }
    }
    return best;
  }

  [[nodiscard]] double excess(const float* values, const float* bars) const {
    float sums[lanes] = {};
    for (std::int64_t row = 0; row < rows_; row += lanes) {
      for (std::int64_t lane = 0; lane < lanes; ++lane) {
        const float value = values[row + lane];
        const float bar = bars[row + lane];
        sums[lane] += (value > bar ? value : bar) - bar;
      }
    }
    return std::accumulate(sums, sums + lanes, 0.0);
  }

  std::int64_t n_;
  std::int64_t m_;
  std::int64_t rows_;
  std::vector<float> values_;
};

}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// An order of the channels along the pattern's axis under which it keeps more of the scores'
/// magnitudes, and never less. Layers that read the same channels need one order, so stack their
/// scores. The result does not depend on the threads.
///
/// Each pass takes one channel from every group, and hands them out again by linear assignment
/// (Zhang et al., 2024), among random sets of 128 groups so that its time is linear in the scores.
template <executor Executor>
  requires std::is_same_v<typename Executor::space_type, host>
[[nodiscard]] channel_order permutation_for(Executor& ex, const any_view<host>& scores,
                                            const n_of_m& pattern,
                                            const permutation_options& options = {}) {
  constexpr std::int64_t most_groups = 128;
  if (options.passes < 0) {
    detail::fail("permutation_for: the number of passes cannot be ", options.passes);
  }
  detail::channel_groups channels(
      scores, detail::split_at(scores.shape(), pattern.axis_for(scores.rank())), pattern);
  if (scores.size() == 0) {
    return {std::move(channels.order)};
  }
  const double before = channels.kept_share();
  const std::int64_t groups = channels.groups();
  const std::int64_t sets = detail::ceil_div(groups, most_groups);
  std::uint64_t state = detail::scramble(options.seed);
  const auto draw = [&] { return detail::scramble(state += 0x9e3779b97f4a7c15U); };
  std::vector<std::int64_t> places(groups);
  for (int pass = 0; pass < options.passes && pattern.n() > 0 && pattern.n() < pattern.m();
       ++pass) {
    for (std::int64_t group = 0; group < groups; ++group) {
      places[group] = channels.place_in(group, draw());
      std::swap(places[group], places[draw() % (group + 1)]);
    }
    detail::backend<Executor>::for_each(
        ex, sets, channels.rows() * most_groups * most_groups, [&](std::int64_t set) {
          const std::int64_t first = groups * set / sets;
          channels.exchange(std::span(places).subspan(first, groups * (set + 1) / sets - first));
        });
  }
  const double after = channels.kept_share();
  return {std::move(channels.order), before, after};
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
