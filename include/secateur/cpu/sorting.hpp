#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "secateur/cpu/threads/parallel.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// One run of neighbouring items for each worker, the same in every pass.
class even_runs {
 public:
  even_runs(cpu& ex, std::int64_t items)
      : ex_(ex), items_(items), count_(work_split(ex, items, 2).workers) {}

  [[nodiscard]] std::int64_t count() const { return count_; }

  /// Calls `body(run, first, last)` for each.
  template <class Body>
  void for_each(const Body& body) const {
    const std::int64_t each = ceil_div(items_, count_);
    parallel_for(ex_, {ex_, count_, 2 * each}, [&](int, std::int64_t run, std::int64_t end) {
      for (; run < end; ++run) {
        body(run, std::min(items_, run * each), std::min(items_, (run + 1) * each));
      }
    });
  }

 private:
  cpu& ex_;
  std::int64_t items_;
  std::int64_t count_;
};

/// A radix sort, lowest digit first. A digit that all keys share is not moved by.
template <class Key, class Value>
void sort_by_digits(cpu& ex, Key* keys, Value* values, std::int64_t count) {
  static_assert(std::is_unsigned_v<Key>);
  constexpr int digit_bits = 8;
  constexpr std::int64_t digits = 1 << digit_bits;
  const even_runs runs(ex, count);
  scratch_scope scratch(ex);
  auto* const places = scratch.take<std::int64_t>(runs.count() * digits);
  std::pair from{keys, values};
  std::pair to{scratch.take<Key>(count), scratch.take<Value>(count)};
  for (int shift = 0; shift < 8 * int{sizeof(Key)}; shift += digit_bits) {
    runs.for_each([=](std::int64_t run, std::int64_t first, std::int64_t last) {
      std::int64_t seen[digits] = {};
      for (std::int64_t i = first; i < last; ++i) {
        ++seen[(from.first[i] >> shift) % digits];
      }
      std::copy_n(seen, digits, places + run * digits);
    });
    bool is_shared = false;
    for (std::int64_t digit = 0, next = 0; digit < digits; ++digit) {
      const std::int64_t start = next;
      for (std::int64_t run = 0; run < runs.count(); ++run) {
        next += std::exchange(places[run * digits + digit], next);
      }
      is_shared = is_shared || next - start == count;
    }
    if (is_shared) {
      continue;
    }
    runs.for_each([=](std::int64_t run, std::int64_t first, std::int64_t last) {
      std::int64_t next[digits];
      std::copy_n(places + run * digits, digits, next);
      for (std::int64_t i = first; i < last; ++i) {
        const Key key = from.first[i];
        const std::int64_t place = next[(key >> shift) % digits]++;
        to.first[place] = key;
        to.second[place] = from.second[i];
      }
    });
    std::swap(from, to);
  }
  if (from.first != keys) {
    runs.for_each([=](std::int64_t /*run*/, std::int64_t first, std::int64_t last) {
      std::copy(from.first + first, from.first + last, keys + first);
      std::copy(from.second + first, from.second + last, values + first);
    });
  }
}

template <class T>
void scan_in_runs(cpu& ex, T* values, std::int64_t count) {
  static_assert(std::is_unsigned_v<T>);
  const even_runs runs(ex, count);
  scratch_scope scratch(ex);
  T* const before = scratch.take<T>(runs.count());
  runs.for_each([&](std::int64_t run, std::int64_t first, std::int64_t last) {
    T sum = 0;
    for (std::int64_t i = first; i < last && run + 1 < runs.count(); ++i) {
      sum += values[i];
    }
    before[run] = sum;
  });
  T total = 0;
  for (std::int64_t run = 0; run < runs.count(); ++run) {
    total += std::exchange(before[run], total);
  }
  runs.for_each([=](std::int64_t run, std::int64_t first, std::int64_t last) {
    for (T sum = before[run]; first < last; ++first) {
      values[first] = sum += values[first];
    }
  });
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
