#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <string>
#include <vector>

namespace bench {

using work = std::function<void()>;

/// The seconds that one call takes.
using stopwatch = double(const work&);

struct limit {
  const char* name;
  std::vector<work> forms;
};

/// What to time, and what to compare it with. `prepare` runs before each call, off the clock.
struct trial {
  limit against;
  work run;
  work prepare = [] {};
};

inline double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

/// The median seconds of a few calls in a row, after one that warms up.
inline double seconds_for(stopwatch& time, const work& run, const work& prepare = [] {}) {
  std::vector<double> times;
  for (int i = 0; i < 6; ++i) {
    prepare();
    times.push_back(time(run));
  }
  return median({times.begin() + 1, times.end()});
}

/// Each iteration times every form of the limit and then the work, so that a machine whose speed
/// drifts moves both. The counters are medians over the iterations.
inline void measure(benchmark::State& state, stopwatch& time, const trial& what) {
  std::vector<std::vector<double>> limits(what.against.forms.size());
  std::vector<double> times;
  while (state.KeepRunning()) {
    for (std::size_t form = 0; form < limits.size(); ++form) {
      limits[form].push_back(seconds_for(time, what.against.forms[form]));
    }
    times.push_back(seconds_for(time, what.run, what.prepare));
    state.SetIterationTime(times.back());
  }
  state.counters["ms"] = median(times) * 1e3;
  if (!limits.empty()) {
    double fastest = std::numeric_limits<double>::infinity();
    for (const auto& form : limits) {
      fastest = std::min(fastest, median(form));
    }
    state.counters["limit_ms"] = fastest * 1e3;
    state.counters["ratio"] = median(times) / fastest;
    state.SetLabel(what.against.name);
  }
}

inline void register_benchmark(const std::string& name,
                               const std::function<void(benchmark::State&)>& run) {
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->UseManualTime()
      ->Iterations(7)
      ->Unit(benchmark::kMillisecond);
}

}  // namespace bench
