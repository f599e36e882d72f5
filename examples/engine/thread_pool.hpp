#pragma once

#include <atomic>
#include <thread>
#include <vector>

namespace engine {

/// The engine's own threads, which its dense layers and secateur's products share.
class thread_pool {
 public:
  /// The caller counts as one of the threads.
  explicit thread_pool(int threads) {
    for (int i = 1; i < threads; ++i) {
      helpers_.emplace_back([this] { help(); });
    }
  }
  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;
  ~thread_pool() {
    stopping_ = true;
    start_round();
    for (std::thread& helper : helpers_) {
      helper.join();
    }
  }

  [[nodiscard]] int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  /// Calls `task(i)` once for each i below `count`, and returns when all have returned.
  template <class Task>
  void run(int count, const Task& task) {
    task_ = &task;
    call_ = [](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); };
    count_ = count;
    next_ = 0;
    busy_ = threads() - 1;
    start_round();
    work();
    while (busy_ > 0) {
      std::this_thread::yield();
    }
  }

 private:
  void start_round() {
    ++round_;
    round_.notify_all();
  }

  void work() {
    for (int index = next_++; index < count_; index = next_++) {
      call_(task_, index);
    }
  }

  void help() {
    for (unsigned seen = 0;; ++seen) {
      // Layers follow each other faster than a sleeping thread wakes.
      for (int spin = 0; spin < 1000 && round_ == seen; ++spin) {
        std::this_thread::yield();
      }
      round_.wait(seen);
      if (stopping_) {
        return;
      }
      work();
      --busy_;
    }
  }

  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  int count_ = 0;
  bool stopping_ = false;
  std::atomic<int> next_ = 0;
  std::atomic<int> busy_ = 0;
  std::atomic<unsigned> round_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace engine
