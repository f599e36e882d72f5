#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "secateur/core/error.hpp"

namespace SECATEUR_NAMESPACE::bench {

/// A call that a race makes, as often as it needs.
using work = std::function<void()>;

/// Something to time. `run` must have finished its work when it returns.
struct contender {
  std::string name;
  work run;
  /// Runs off the clock before each turn, for example to restore what `run` has changed.
  work prepare = {};
};

/// Several ways to do the least that some work needs, of which the fastest counts.
struct limit {
  std::string name;
  std::vector<contender> forms;
  /// What a form reads and writes, in all.
  std::int64_t bytes = 0;
};

/// The seconds that one call takes.
inline double wall_seconds(const work& run) {
  const auto start = std::chrono::steady_clock::now();
  run();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// What every contender meets alike. `cold` and `warm` make the usual ones.
struct conditions {
  /// Runs off the clock before each turn, after the contender's `prepare`.
  work before = {};
  /// Calls in a row that make one turn. Times are for one call.
  int calls = 1;
  /// Turns for each contender, after one that is not counted.
  int rounds = 21;
  /// A contender that has run for this long in all, and for three rounds, gets no more turns.
  double patience_seconds = 2;
  std::function<double(const work&)> stopwatch = wall_seconds;
};

/// For work that stays in the caches, with threads that are awake: a turn is many calls in a row.
inline conditions warm(int calls = 100) { return {.calls = calls}; }

/// A median between its quartiles: half of the rounds lay from `low` to `high`.
struct spread {
  double low = 0;
  double median = 0;
  double high = 0;
};

/// Interpolates between neighbours. An error if there is no value, or one is not finite.
inline spread spread_of(std::vector<double> values) {
  if (values.empty()) {
    detail::fail("spread_of: there are no values");
  }
  for (const double value : values) {
    if (!std::isfinite(value)) {
      detail::fail("spread_of: the value ", value, " is not finite");
    }
  }
  std::sort(values.begin(), values.end());
  const auto quartile = [&](std::size_t which) {
    const std::size_t quarters = which * (values.size() - 1);
    return std::lerp(values[quarters / 4], values[(quarters + 3) / 4],
                     static_cast<double>(quarters % 4) / 4);
  };
  return {quartile(1), quartile(2), quartile(3)};
}

/// How one contender did.
struct result {
  std::string name;
  /// The time of a call in each round that it ran.
  std::vector<double> seconds;
  spread ms = {};
  /// Its time over the limit's, round by round.
  spread ratio = {};

  /// Its time over another's in the same race, round by round.
  [[nodiscard]] spread over(const result& other) const {
    std::vector<double> ratios(std::min(seconds.size(), other.seconds.size()));
    for (std::size_t round = 0; round < ratios.size(); ++round) {
      ratios[round] = seconds[round] / other.seconds[round];
    }
    return spread_of(std::move(ratios));
  }

  /// Whether it was faster than the limit by more than `noise` in three rounds of four. Then the
  /// limit is the wrong one for this work, or the work skips some of its bytes.
  [[nodiscard]] bool beats_limit(double noise = 0.05) const { return ratio.high < 1 - noise; }
};

/// The results of a race, with the contenders in the order given.
struct standings {
  /// Named for the limit, such as "read".
  result limit;
  /// The name of the limit's fastest form.
  std::string form;
  std::vector<result> contenders;
};

}  // namespace SECATEUR_NAMESPACE::bench

namespace SECATEUR_NAMESPACE::detail {

inline void require_runnable(const std::vector<bench::contender>& all,
                             const bench::conditions& under) {
  if (under.rounds < 1 || under.calls < 1) {
    fail("a race needs at least 1 round of 1 call, but was given ", under.rounds, " of ",
         under.calls);
  }
  if (!under.stopwatch) {
    fail("a race needs a stopwatch");
  }
  for (const bench::contender& one : all) {
    if (!one.run) {
      fail("the contender \"", one.name, "\" has nothing to run");
    }
  }
}

inline double time_turn(const bench::contender& one, const bench::conditions& under) {
  if (one.prepare) {
    one.prepare();
  }
  if (under.before) {
    under.before();
  }
  const double seconds = under.stopwatch([&] {
    for (int call = 0; call < under.calls; ++call) {
      one.run();
    }
  });
  if (!(seconds > 0)) {
    fail("\"", one.name, "\" is too quick for the stopwatch; give a turn more calls");
  }
  return seconds / under.calls;
}

}  // namespace SECATEUR_NAMESPACE::detail

namespace SECATEUR_NAMESPACE::bench {

/// The index of the fastest. All get two turns, and the faster half two more, until one is left.
inline std::size_t fastest(const std::vector<contender>& forms, const conditions& under) {
  if (forms.empty()) {
    detail::fail("there is no form to choose the fastest from");
  }
  detail::require_runnable(forms, under);
  std::vector<std::size_t> left(forms.size());
  std::iota(left.begin(), left.end(), std::size_t{0});
  std::vector<std::vector<double>> seconds(forms.size());
  std::vector<double> scores(forms.size());
  while (left.size() > 1) {
    for (int turn = 0; turn < 2; ++turn) {
      for (const std::size_t form : left) {
        seconds[form].push_back(detail::time_turn(forms[form], under));
        scores[form] = spread_of(seconds[form]).low;  // a disturbance only ever adds time
      }
    }
    std::sort(left.begin(), left.end(),
              [&](std::size_t a, std::size_t b) { return scores[a] < scores[b]; });
    left.resize((left.size() + 1) / 2);
  }
  return left[0];
}

/// Finds the limit's fastest form, and then times it and the contenders in turns, so that a machine
/// whose speed drifts moves them all. The first round, which touches new pages, is not counted.
inline standings race(const limit& against, std::vector<contender> all, const conditions& under) {
  detail::require_runnable(all, under);
  all.insert(all.begin(), against.forms[fastest(against.forms, under)]);
  std::vector<result> results;
  for (const contender& one : all) {
    detail::time_turn(one, under);
    results.push_back({one.name, {}});
  }
  std::vector<double> spent(all.size());
  for (int round = 0; round < under.rounds; ++round) {
    const auto is_due = [&](double seconds) {
      return round < 3 || seconds < under.patience_seconds;
    };
    if (all.size() > 1 && std::none_of(spent.begin() + 1, spent.end(), is_due)) {
      break;
    }
    for (std::size_t turn = 0; turn < all.size(); ++turn) {
      const std::size_t who = round % 2 == 0 ? turn : all.size() - 1 - turn;
      if (who == 0 || is_due(spent[who])) {
        results[who].seconds.push_back(detail::time_turn(all[who], under));
        spent[who] += results[who].seconds.back() * under.calls;
      }
    }
  }
  for (result& one : results) {
    const spread seconds = spread_of(one.seconds);
    one.ms = {seconds.low * 1e3, seconds.median * 1e3, seconds.high * 1e3};
    one.ratio = one.over(results[0]);
  }
  results[0].name = against.name;
  return {results[0], all[0].name, {results.begin() + 1, results.end()}};
}

/// A line for the limit and for each contender: its median time, and its ratio with the quartiles.
inline std::string to_string(const standings& found) {
  std::size_t width = found.limit.name.size();
  for (const result& one : found.contenders) {
    width = std::max(width, one.name.size());
  }
  std::string text;
  char figures[128];
  const auto start_line = [&](const result& one) {
    const bool is_brief = found.limit.ms.median < 0.1;
    std::snprintf(figures, sizeof figures, " %9.3f %s", one.ms.median * (is_brief ? 1e3 : 1),
                  is_brief ? "us" : "ms");
    text.append(one.name).append(width - one.name.size(), ' ').append(figures);
  };
  start_line(found.limit);
  text += '\n';
  for (const result& one : found.contenders) {
    start_line(one);
    std::snprintf(figures, sizeof figures, " %7.2f limits (%.2f to %.2f)", one.ratio.median,
                  one.ratio.low, one.ratio.high);
    text.append(figures).append(one.beats_limit() ? ", faster than the limit\n" : "\n");
  }
  return text;
}

}  // namespace SECATEUR_NAMESPACE::bench
