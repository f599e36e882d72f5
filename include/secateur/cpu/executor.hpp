#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <memory_resource>
#include <utility>

#include "secateur/core/executor.hpp"
#include "secateur/core/scratch.hpp"
#include "secateur/cpu/instruction_set.hpp"
#include "secateur/cpu/threads/thread_pool.hpp"

#ifdef SECATEUR_COMPILED
#include "secateur/compiled/boundary.hpp"
#else
#include "secateur/cpu/threads/usable_cores.hpp"
#endif

namespace SECATEUR_NAMESPACE {

/// How a `cpu` executor runs its calls.
struct cpu_options {
  /// How many threads share a call, the caller's included. 0 means the least of the process's
  /// cores, its control group's CPU quota and OMP_NUM_THREADS.
  int threads = 0;
  /// The kernels to run. An error if `is_supported` says no.
  instruction_set instructions = best_instruction_set();
  /// The host's own pool, in place of threads of the executor's. It must call `task(i)` once for
  /// each i in [0, count), in any order and on any threads, and return when all have returned.
  /// It may throw once no task is running. A selection then passes the exception on, and changes
  /// nothing; other work, which could be left half done, is finished by the calling thread.
  std::function<void(int count, cpu_task task)> pool = {};
  /// Where scratch comes from; null means new and delete. It must outlive the executor.
  std::pmr::memory_resource* memory = nullptr;
};

namespace detail {

/// Sizes that decide which path runs. No result depends on them; tests shrink them to reach every
/// path with small inputs.
struct cpu_tuning {
  std::int64_t task_elements = 1 << 15;   ///< The least work worth handing to another thread.
  std::int64_t cached_keys = 1 << 16;     ///< Up to here, a selection holds all its keys at once.
  std::int64_t spare_band = 1 << 16;      ///< Band entries beyond those that grow with the input.
  double standard_errors = 3.5;           ///< Half the width of the band around the sampled cut.
  std::int64_t streamed_bytes = 1 << 25;  ///< From here on, an output bypasses the cache.
  std::int64_t counted_in_32_bits = 1 << 30;  ///< Elements until a worker's counts are added up.
  bool dot_products = true;  ///< Whether integer products use VNNI or sdot where there is one.
};

struct cpu_access;

template <class Cpu>
void start_executor(Cpu& ex, cpu_options& options);

struct cpu_state {
  explicit cpu_state(cpu_options given)
      : options(std::move(given)),
        scratch(options.memory != nullptr ? options.memory : std::pmr::new_delete_resource()) {}

  cpu_options options;
  cpu_tuning tuning;
  std::int64_t fallbacks = 0;  ///< Selections that the sample did not settle.
  bool is_interruptible = false;
  scratch_stack scratch;
  thread_pool pool;
};

#ifndef SECATEUR_COMPILED
template <class Cpu>
void start_executor(Cpu& ex, cpu_options& options) {
  if (options.threads < 0 || options.threads > Cpu::max_threads) {
    fail("cpu: threads is ", options.threads, " but must be in [0, ", Cpu::max_threads, "]");
  }
  if (!is_supported(options.instructions)) {
    fail("cpu: this machine cannot run ", options.instructions, " kernels; its best is ",
         best_instruction_set());
  }
  if (options.threads == 0) {
    options.threads = std::min(default_threads(), +Cpu::max_threads);
  }
  ex.state_ = std::make_unique<cpu_state>(std::move(options));
  if (!ex.state_->options.pool && ex.threads() > 1) {
    const process_cores cores;
    ex.state_->pool.start(ex.threads() - 1, [&](std::thread& helper) { cores.release(helper); });
  }
}
#endif

}  // namespace detail

/// Runs calls on host memory, and owns the threads and scratch that they reuse. Calls return when
/// their work is done. One executor serves one calling thread at a time; make one for each.
class cpu {
 public:
  using space_type = host;
  static constexpr int max_threads = 4096;

  cpu() : cpu(cpu_options{}) {}
  explicit cpu(cpu_options options) {
#ifdef SECATEUR_COMPILED
    detail::across<detail::library_part::threads, void(cpu&, cpu_options&)>::call("start", *this,
                                                                                  options);
#else
    detail::start_executor(*this, options);
#endif
  }

  [[nodiscard]] int threads() const { return state_->options.threads; }
  [[nodiscard]] instruction_set instructions() const { return state_->options.instructions; }
  [[nodiscard]] static host space() { return {}; }

  /// Does nothing, as no call is ever pending. Code written for any executor can call it.
  void wait() const {}

  /// The bytes of scratch that the executor holds for reuse.
  [[nodiscard]] std::size_t scratch_held() const { return state_->scratch.bytes(); }
  /// Gives that scratch back.
  void release_scratch() { state_->scratch.release(); }

 private:
  friend struct detail::cpu_access;
  template <class Cpu>
  friend void detail::start_executor(Cpu& ex, cpu_options& options);

  std::unique_ptr<detail::cpu_state> state_;
};

namespace detail {

template <>
inline constexpr bool is_executor<cpu> = true;

struct cpu_access {
  static cpu_state& state(cpu& ex) { return *ex.state_; }
};

template <>
class interruptible<cpu> {
 public:
  explicit interruptible(cpu& ex)
      : flag_(cpu_access::state(ex).is_interruptible), before_(std::exchange(flag_, true)) {}
  interruptible(const interruptible&) = delete;
  interruptible& operator=(const interruptible&) = delete;
  ~interruptible() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
