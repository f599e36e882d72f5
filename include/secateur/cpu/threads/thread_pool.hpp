#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE {

/// Work for a thread pool: call it once with each index. It never throws, and is valid until the
/// pool's function returns. Trivially copyable.
class cpu_task {
 public:
  template <class Function>
  explicit cpu_task(const Function* function)
      : function_(function), call_([](const void* erased, int index) {
          (*static_cast<const Function*>(erased))(index);
        }) {}

  void operator()(int index) const noexcept { call_(function_, index); }

 private:
  const void* function_;
  void (*call_)(const void*, int);
};

namespace detail {

/// Helper threads for one caller. The caller works too, and never waits for a helper to wake.
class thread_pool {
 public:
  using clock = std::chrono::steady_clock;

  thread_pool() = default;
  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;
  ~thread_pool() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& helper : helpers_) {
      helper.join();
    }
  }

  /// Not in the constructor, so that the destructor joins the others if one thread fails to start.
  /// `started(thread)` is called with each.
  template <class Started>
  void start(int helpers, const Started& started) {
    helpers_.reserve(static_cast<std::size_t>(helpers));
    for (int i = 0; i < helpers; ++i) {
      started(helpers_.emplace_back([this] {
        while (await_work()) {
          work();
        }
      }));
    }
  }

  /// The helpers that would see new work at once, or have been woken.
  [[nodiscard]] int awake() const { return static_cast<int>(helpers_.size()) - sleeping_; }

  /// Whether to wake helpers for work that one thread would take `needed` for. Work that follows
  /// other work closely counts with it, since helpers that had been woken would be awake still.
  bool repays_waking(clock::time_point now, clock::duration needed, clock::duration least) {
    unshared_ = needed + (now < busy_until_ + patience ? unshared_ : clock::duration{});
    busy_until_ = now + needed;
    return unshared_ >= least;
  }

  void run(int count, cpu_task task) {
    task_ = &task;
    unfinished_ = count;
    int woken = 0;
    {
      const std::lock_guard lock(mutex_);
      unclaimed_ = count;
      woken = std::clamp<int>(count - 1 - awake(), 0, sleeping_);
      if (woken > 0) {
        sleeping_ -= woken;
        wakeups_ += woken;
      }
    }
    if (woken > 1 && sleeping_ == 0) {
      wake_.notify_all();
    } else {
      for (int i = 0; i < woken; ++i) {
        wake_.notify_one();
      }
    }
    work();
    while (unfinished_ > 0) {
      std::this_thread::yield();
    }
  }

 private:
  void work() {
    for (int left = unclaimed_; left > 0;) {
      if (unclaimed_.compare_exchange_weak(left, left - 1)) {
        (*task_)(left - 1);
        --unfinished_;
        left = unclaimed_;
      }
    }
  }

  bool await_work() {
    auto bedtime = clock::now() + patience;
    while (unclaimed_ == 0 && !stopping_) {
      if (clock::now() < bedtime) {
        std::this_thread::yield();
      } else if (std::unique_lock lock(mutex_); unclaimed_ == 0) {
        ++sleeping_;
        wake_.wait(lock, [this] { return wakeups_ > 0 || stopping_; });
        --wakeups_;
        // One that comes too late stays up for the next call.
        bedtime = clock::now() + patience;
      }
    }
    return !stopping_;
  }

  /// The passes of one call follow each other faster than a sleeping thread wakes.
  static constexpr std::chrono::microseconds patience{300};

  const cpu_task* task_ = nullptr;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<int> sleeping_ = 0;
  int wakeups_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> helpers_;
  clock::time_point busy_until_;
  clock::duration unshared_{};
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
