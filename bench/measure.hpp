#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <string>

#include <secateur/benchmark/race.hpp>

// Puts the result of a race into Google Benchmark's counters.

namespace bench {

namespace kit = secateur::bench;
using kit::work;

/// The median milliseconds of work that has no limit.
inline double median_ms(const work& run, const kit::conditions& under) {
  return kit::race(kit::limit{"", {kit::contender{"", run}}}, {}, under).limit.ms.median;
}

/// A limit with no forms leaves out the ratio.
inline void measure(benchmark::State& state, const kit::limit& against, const work& run,
                    const kit::conditions& under) {
  if (against.forms.empty()) {
    state.counters["ms"] = median_ms(run, under);
    return;
  }
  const kit::standings found = kit::race(against, {kit::contender{"ours", run}}, under);
  const kit::result& ours = found.contenders[0];
  state.counters["ms"] = ours.ms.median;
  state.counters["limit_ms"] = found.limit.ms.median;
  state.counters["ratio_low"] = ours.ratio.low;
  state.counters["ratio"] = ours.ratio.median;
  state.counters["ratio_high"] = ours.ratio.high;
}

inline void register_benchmark(const std::string& name,
                               const std::function<void(benchmark::State&)>& run) {
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->UseManualTime()
      ->Iterations(1)
      ->Unit(benchmark::kMillisecond);
}

}  // namespace bench
