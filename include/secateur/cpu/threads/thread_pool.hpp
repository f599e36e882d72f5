#pragma once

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

  void run(int count, cpu_task task) {
    task_ = &task;
    unfinished_ = count;
    {
      const std::lock_guard lock(mutex_);
      unclaimed_ = count;
    }
    wake_.notify_all();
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
    // The passes of one call follow each other faster than a sleeping thread wakes.
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    while (unclaimed_ == 0 && !stopping_) {
      if (std::chrono::steady_clock::now() < patience) {
        std::this_thread::yield();
      } else {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [this] { return unclaimed_ > 0 || stopping_; });
        break;
      }
    }
    return !stopping_;
  }

  const cpu_task* task_ = nullptr;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> helpers_;
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
