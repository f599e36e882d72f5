#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <secateur/cpu/executor.hpp>

namespace test {

using executor = secateur::cpu;

struct named_executor {
  std::string name;
  executor ex;
};

/// Every supported instruction set in three ways: on one thread as shipped; on three threads with
/// sizes so small that small inputs take the paths of large ones; and on a lent pool with a band so
/// narrow that selection must fall back on counting.
inline std::vector<named_executor>& executors() {
  static std::vector<named_executor> all = [] {
    using set = secateur::instruction_set;
    using secateur::detail::cpu_access;
    const auto backwards = [](int count, secateur::cpu_task task) {
      while (count-- > 0) {
        task(count);
      }
    };
    std::vector<named_executor> made;
    for (const set instructions : {set::portable, set::neon, set::avx2, set::avx512}) {
      if (is_supported(instructions)) {
        const std::string name = to_string(instructions);
        made.push_back({name, secateur::cpu{{.threads = 1, .instructions = instructions}}});
        made.push_back(
            {name + " split", secateur::cpu{{.threads = 3, .instructions = instructions}}});
        cpu_access::state(made.back().ex).tuning = {.task_elements = 64,
                                                    .cached_keys = 128,
                                                    .streamed_bytes = 0,
                                                    .counted_in_32_bits = 100};
        made.push_back(
            {name + " fallback",
             secateur::cpu{{.threads = 7, .instructions = instructions, .pool = backwards}}});
        cpu_access::state(made.back().ex).tuning = {
            .task_elements = 256, .cached_keys = 512, .spare_band = 0, .standard_errors = 0};
      }
    }
    return made;
  }();
  return all;
}

/// How often selection falls back on counting during `work()`.
template <class Work>
std::int64_t fallbacks_in(executor& ex, const Work& work) {
  const std::int64_t& count = secateur::detail::cpu_access::state(ex).fallbacks;
  const std::int64_t before = count;
  work();
  return count - before;
}

}  // namespace test
