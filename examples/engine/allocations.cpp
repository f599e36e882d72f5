#include "allocations.hpp"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <new>

// The forms for arrays and for std::nothrow call these.

namespace {

constinit std::atomic<std::int64_t> calls = 0;

void* allocate(std::size_t size, std::size_t alignment) {
  ++calls;
  void* data = nullptr;
  if (::posix_memalign(&data, std::max(alignment, alignof(std::max_align_t)),
                       std::max<std::size_t>(size, 1)) != 0) {
    std::fprintf(stderr, "engine: cannot allocate %zu bytes\n", size);
    std::abort();
  }
  return data;
}

}  // namespace

std::int64_t engine::allocations() { return calls; }

void* operator new(std::size_t size) { return allocate(size, 1); }
void* operator new(std::size_t size, std::align_val_t alignment) {
  return allocate(size, static_cast<std::size_t>(alignment));
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*size*/) noexcept { std::free(data); }
void operator delete(void* data, std::align_val_t /*alignment*/) noexcept { std::free(data); }
void operator delete(void* data, std::size_t /*size*/, std::align_val_t /*alignment*/) noexcept {
  std::free(data);
}
