#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <limits>
#include <optional>
#include <type_traits>
#include <utility>

#include "secateur/core/shape.hpp"
#include "secateur/cpu/executor.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

inline const cpu_tuning& tuning_of(cpu& ex) { return cpu_access::state(ex).tuning; }

constexpr std::int64_t round_up(std::int64_t count, std::int64_t step) {
  return ceil_div(count, step) * step;
}

/// Uninitialised arrays from the executor's scratch, given back at the end of the scope.
class scratch_scope {
 public:
  explicit scratch_scope(cpu& ex) : stack_(cpu_access::state(ex).scratch), depth_(stack_.depth()) {}
  scratch_scope(const scratch_scope&) = delete;
  scratch_scope& operator=(const scratch_scope&) = delete;
  ~scratch_scope() { stack_.unwind_to(depth_); }

  template <class T>
  T* take(std::int64_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    return static_cast<T*>(stack_.push(static_cast<std::size_t>(count) * sizeof(T)));
  }
  template <class T>
  T* take_on_host(std::int64_t count) {
    return take<T>(count);
  }

 private:
  scratch_stack& stack_;
  int depth_;
};

/// Items of work, and how they are shared out.
struct work_split {
  /// `item_elements` says how much work one item is.
  work_split(cpu& ex, std::int64_t item_count, std::int64_t item_elements)
      : items(item_count),
        grain(ceil_div(tuning_of(ex).task_elements, std::max<std::int64_t>(item_elements, 1))),
        workers(static_cast<int>(std::clamp<std::int64_t>(items / grain, 1, ex.threads()))),
        is_fine(item_elements <= 4 * tuning_of(ex).task_elements) {}

  std::int64_t items;
  std::int64_t grain;
  int workers;
  bool is_fine;  ///< Whether one thread may do an item while the others wait.
};

using range_function = void (*)(const void* body, int worker, std::int64_t first,
                                std::int64_t last);

/// Any one call of `task` takes all the work that is left.
inline void run_on_lent_pool(cpu_state& state, int count, cpu_task task) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    state.options.pool(count, task);
  } catch (...) {
    if (state.is_interruptible) {
      throw;
    }
    task(0);
  }
#else
  state.options.pool(count, task);
#endif
}

/// Small work may not repay other threads, and an element costs a hundred times more in one kernel
/// than in another. So the caller times the first items, and goes on alone for as long as the rest
/// seems short. Returns how many it has done, and lowers `work` to the workers that are worth it.
inline std::int64_t try_alone(cpu_state& state, work_split& work, const void* body,
                              range_function call) {
  const int ready = state.options.pool ? work.workers : state.pool.awake() + 1;
  if (!work.is_fine || work.items < 8 ||
      work.items >= (ready < work.workers ? 256 : 8) * work.grain) {
    return 0;
  }
  // As shipped this is 4 microseconds. A helper that is awake costs the caller about 1, and one
  // that sleeps costs 20 and comes 100 late.
  const std::chrono::nanoseconds worth_sharing(state.tuning.task_elements / 8);
  const std::chrono::nanoseconds worth_waking = 64 * worth_sharing;
  std::int64_t done = 0;
  auto start = thread_pool::clock::now();
  for (std::int64_t step = ceil_div(work.grain, 4) + work.items / 64; done < work.items;
       step = std::max(step, ceil_div(work.items, 4))) {
    const std::int64_t first = std::exchange(done, std::min(work.items, done + step));
    call(body, 0, first, done);
    const auto now = thread_pool::clock::now();
    const auto rest = (now - std::exchange(start, now)) * (work.items - done) / (done - first);
    if (rest < worth_sharing) {
      continue;
    }
    const bool wakes =
        ready >= work.workers ||
        (first == 0 ? state.pool.repays_waking(now, rest, worth_waking) : rest >= worth_waking);
    if (wakes || ready > 1) {
      work.workers = wakes ? work.workers : ready;
      work.grain = std::clamp<std::int64_t>((work.items - done) / work.workers, 1, work.grain);
      return done;
    }
  }
  work.workers = 1;
  return done;
}

/// Not inlined, or the compiler would build each body a second time for one worker.
[[gnu::noinline]] inline void run_ranges(cpu& ex, work_split work, const void* body,
                                         range_function call) {
  cpu_state& state = cpu_access::state(ex);
  const std::int64_t tried = work.workers > 1 ? try_alone(state, work, body, call) : 0;
  if (work.workers == 1) {
    return work.items > tried ? call(body, 0, tried, work.items) : void();
  }
  std::atomic<std::int64_t> next = tried;
  // Long ranges first, as each start breaks a prefetch stream; short ones even out the finish.
  const auto take_ranges = [&](int worker) {
    for (std::int64_t first = next; first < work.items;) {
      const std::int64_t share = (work.items - first) / (2 * std::int64_t{work.workers});
      const std::int64_t last = std::min(work.items, first + std::max(work.grain, share));
      if (next.compare_exchange_weak(first, last)) {
        call(body, worker, first, last);
        first = next;
      }
    }
  };
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  std::exception_ptr failure;
  std::atomic<bool> failed = false;
  const auto task = [&](int worker) {
    try {
      take_ranges(worker);
    } catch (...) {
      next = work.items;
      if (!failed.exchange(true)) {
        failure = std::current_exception();
      }
    }
  };
#else
  const auto& task = take_ranges;
#endif
  if (state.options.pool) {
    run_on_lent_pool(state, work.workers, cpu_task(&task));
  } else {
    state.pool.run(work.workers, cpu_task(&task));
  }
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  if (failure) {
    std::rethrow_exception(failure);
  }
#endif
}

/// Calls `body(worker, first, last)` on ranges that cover the items. No two calls with the same
/// worker, which is below `work.workers`, run at once. What the body throws reaches the caller.
template <class Body>
void parallel_for(cpu& ex, const work_split& work, const Body& body) {
  const range_function call = [](const void* erased, int worker, std::int64_t first,
                                 std::int64_t last) {
    (*static_cast<const Body*>(erased))(worker, first, last);
  };
  run_ranges(ex, work, &body, call);
}

/// The lowest of the indices that threads offer.
class lowest_index {
 public:
  void offer(std::int64_t index) {
    for (std::int64_t seen = lowest_; index < seen;) {
      lowest_.compare_exchange_weak(seen, index);
    }
  }
  [[nodiscard]] std::optional<std::int64_t> value() const {
    return lowest_ == none ? std::nullopt : std::optional<std::int64_t>(lowest_);
  }

 private:
  static constexpr std::int64_t none = std::numeric_limits<std::int64_t>::max();

  std::atomic<std::int64_t> lowest_ = none;
};

/// The elements that pass through one buffer in the first-level cache.
inline constexpr std::int64_t tile_size = 2048;

/// Calls `body(first, count)` on tiles that cover [0, size). Each starts at a multiple of 64.
template <class Body>
void parallel_tiles(cpu& ex, std::int64_t size, const Body& body) {
  parallel_for(ex, {ex, ceil_div(size, 64), 64}, [&](int, std::int64_t begin, std::int64_t end) {
    const std::int64_t last = std::min(size, end * 64);
    for (std::int64_t first = begin * 64; first < last; first += tile_size) {
      body(first, std::min(tile_size, last - first));
    }
  });
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
