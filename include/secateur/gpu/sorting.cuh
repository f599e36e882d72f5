#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "secateur/gpu/queue.cuh"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu {

/// Calls `queue_up(scratch, bytes)` twice, as CUB wants: for the size of its scratch, then to run.
template <class Enqueue>
void run_algorithm(gpu& ex, const char* action, const Enqueue& queue_up) {
  const device_guard guard(ex.space().ordinal);
  // CUB would return an earlier, handled error as its own.
  static_cast<void>(cudaGetLastError());
  std::size_t bytes = 0;
  check_cuda(queue_up(nullptr, bytes), action);
  scratch_scope scope(ex);
  check_cuda(queue_up(scope.take<std::byte>(static_cast<std::int64_t>(bytes) + 1), bytes), action);
}

template <class Key, class Value>
struct copy_pair {
  keyed_values<Key, Value> from;
  keyed_values<Key, Value> to;

  SECATEUR_DEVICE void operator()(std::int64_t i) const {
    to.keys[i] = from.keys[i];
    to.values[i] = from.values[i];
  }
};

template <class Key, class Value>
void sort_pairs(gpu& ex, const keyed_values<Key, Value>& given, std::int64_t count) {
  static_assert(std::is_unsigned_v<Key>);
  if (count == 0) {
    return;
  }
  scratch_scope scope(ex);
  const keyed_values<Key, Value> spare{scope.take<Key>(count), scope.take<Value>(count)};
  keyed_values<Key, Value> sorted = given;
  run_algorithm(ex, "launch a sort", [&](void* room, std::size_t& bytes) {
    return enqueue_sort(ex.stream(), room, bytes, count, given, spare, sorted);
  });
  if (sorted.keys != given.keys) {
    launch_each(ex, count, copy_pair<Key, Value>{sorted, given});
  }
}

template <class T>
void scan_values(gpu& ex, T* values, std::int64_t count) {
  static_assert(std::is_unsigned_v<T>);
  if (count > 0) {
    run_algorithm(ex, "launch a scan", [&](void* room, std::size_t& bytes) {
      return enqueue_scan(ex.stream(), room, bytes, count, values);
    });
  }
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu
