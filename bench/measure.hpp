#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "limits.hpp"

namespace bench {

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
inline double seconds_for(const work& run, const work& prepare = [] {}) {
  std::vector<double> times;
  for (int i = 0; i < 6; ++i) {
    prepare();
    const auto start = std::chrono::steady_clock::now();
    run();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return median({times.begin() + 1, times.end()});
}

/// Each iteration times every form of the limit and then the work, so that a machine whose speed
/// drifts moves both. The counters are medians over the iterations.
inline void measure(benchmark::State& state, const trial& what) {
  std::vector<std::vector<double>> limits(what.against.forms.size());
  std::vector<double> times;
  while (state.KeepRunning()) {
    for (std::size_t form = 0; form < limits.size(); ++form) {
      limits[form].push_back(seconds_for(what.against.forms[form]));
    }
    times.push_back(seconds_for(what.run, what.prepare));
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

/// Registers "name/dtype/instruction set" for each vector instruction set that the machine has, or
/// else for the portable kernels. `body(executor, time)` sets up and calls `time(trial)`.
template <class T, class Body>
void add(const std::string& name, const Body& body) {
  using set = sec::instruction_set;
  for (const set instructions : {set::avx512, set::avx2, set::neon, set::portable}) {
    if (!is_supported(instructions) ||
        (instructions == set::portable && sec::best_instruction_set() != set::portable)) {
      continue;
    }
    const std::string full =
        name + "/" + to_string(sec::dtype_of<T>) + "/" + to_string(instructions);
    const auto run = [=](benchmark::State& state) {
      sec::cpu ex{{.instructions = instructions}};
      body(ex, [&](const trial& what) { measure(state, what); });
      state.counters["scratch_bytes"] = static_cast<double>(ex.scratch_held());
    };
    benchmark::RegisterBenchmark(full.c_str(), run)
        ->UseManualTime()
        ->Iterations(7)
        ->Unit(benchmark::kMillisecond);
  }
}

void add_pruning_benchmarks();
void add_quantization_benchmarks();

}  // namespace bench
