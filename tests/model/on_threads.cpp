#include <doctest/doctest.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "model/on_ranks.hpp"

namespace test {
namespace {

/// One thread runs at a time, as the emulated GPUs need, and hands over only in a collective.
struct meeting {
  std::mutex turn;
  std::condition_variable_any changed;
  std::vector<std::span<std::byte>> offers;
  int arrived = 0;
  std::int64_t held = 0;
};

struct thread_group {
  meeting* shared;
  int own;

  [[nodiscard]] int rank() const { return own; }
  [[nodiscard]] int size() const { return static_cast<int>(shared->offers.size()); }

  /// The last to arrive makes the first offer the result, and copies it to all.
  template <class Combine>
  void exchange(std::span<std::byte> bytes, const Combine& combine) const {
    shared->offers[own] = bytes;
    if (const std::int64_t before = shared->held; ++shared->arrived < size()) {
      return shared->changed.wait(shared->turn, [&] { return shared->held > before; });
    }
    if (std::ranges::any_of(shared->offers, [&](auto one) { return one.size() != bytes.size(); })) {
      std::terminate();  // the ranks are out of step
    }
    const std::span<std::byte> result = combine(shared->offers);
    for (const std::span<std::byte> one : shared->offers) {
      std::copy(result.begin(), result.end(), one.begin());
    }
    shared->arrived = 0;
    ++shared->held;
    shared->changed.notify_all();
  }

  template <class T>
  void sum(std::span<T> values) const {
    exchange(std::as_writable_bytes(values), [&](const auto& offers) {
      T* const total = reinterpret_cast<T*>(offers[0].data());
      for (std::size_t other = 1; other < offers.size(); ++other) {
        std::transform(total, total + values.size(), reinterpret_cast<T*>(offers[other].data()),
                       total, std::plus{});
      }
      return offers[0];
    });
  }
  void broadcast(std::span<std::byte> bytes, int root) const {
    exchange(bytes, [&](const auto& offers) { return offers[root]; });
  }
};

}  // namespace

void on_ranks(int count, const std::function<void(const secateur::communicator&)>& body) {
  meeting shared;
  shared.offers.resize(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    threads.emplace_back([&, rank] {
      const std::lock_guard lock(shared.turn);
      CHECK_NOTHROW(body(thread_group{&shared, rank}));
    });
  }
}

}  // namespace test
