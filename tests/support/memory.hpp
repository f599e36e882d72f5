#pragma once

#include <cstddef>
#include <new>
#include <vector>

#include <secateur/core/space.hpp>

#ifdef SECATEUR_TEST_GPU
#include <cuda_runtime_api.h>
#endif

// Memory that both a test and the executors under test can reach. On a GPU a test must wait for
// the executor before it reads or frees any.

namespace test {

#ifdef SECATEUR_TEST_GPU
using space = secateur::device;

template <class T>
struct managed_allocator {
  using value_type = T;

  managed_allocator() = default;
  template <class Other>
  managed_allocator(const managed_allocator<Other>& /*other*/) {}

  static T* allocate(std::size_t count) {
    void* data = nullptr;
    if (cudaMallocManaged(&data, count * sizeof(T)) != cudaSuccess) {
      throw std::bad_alloc();
    }
    return static_cast<T*>(data);
  }
  static void deallocate(T* data, std::size_t /*count*/) { cudaFree(data); }

  friend bool operator==(managed_allocator, managed_allocator) { return true; }
};

template <class T>
using shared_vector = std::vector<T, managed_allocator<T>>;
#else
using space = secateur::host;

template <class T>
using shared_vector = std::vector<T>;
#endif

}  // namespace test
