#pragma once

#include <chrono>
#include <string>

#include "limits.hpp"

namespace bench {

inline double wall_seconds(const work& run) {
  const auto start = std::chrono::steady_clock::now();
  run();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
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
      body(ex, [&](const trial& what) { measure(state, wall_seconds, what); });
      state.counters["scratch_bytes"] = static_cast<double>(ex.scratch_held());
    };
    register_benchmark(full, run);
  }
}

void add_pruning_benchmarks();
void add_model_benchmarks();
void add_quantization_benchmarks();

}  // namespace bench
