#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <type_traits>

#include "secateur/core/error.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// A stack of buffers that only grow. A call takes the same buffers in the same order each time, so
/// repeating it allocates nothing.
class scratch_stack {
 public:
  explicit scratch_stack(std::pmr::memory_resource* memory) : memory_(memory) {}
  scratch_stack(const scratch_stack&) = delete;
  scratch_stack& operator=(const scratch_stack&) = delete;
  ~scratch_stack() { release(); }

  [[nodiscard]] int depth() const { return depth_; }
  void unwind_to(int depth) { depth_ = depth; }

  void* push(std::size_t bytes) {
    if (depth_ == max_depth) {
      fail("an executor was entered again from inside one of its own calls");
    }
    slot& top = slots_[depth_];
    if (top.bytes < bytes) {
      release(top);
      top.data = memory_->allocate(bytes, alignment);
      top.bytes = bytes;
    }
    ++depth_;
    return top.data;
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (const slot& one : slots_) {
      total += one.bytes;
    }
    return total;
  }

  void release() {
    for (slot& one : slots_) {
      release(one);
    }
  }

 private:
  struct slot {
    void* data = nullptr;
    std::size_t bytes = 0;
  };

  void release(slot& one) {
    if (one.data != nullptr) {
      memory_->deallocate(one.data, one.bytes, alignment);
    }
    one = {};
  }

  static constexpr int max_depth = 24;
  static constexpr std::size_t alignment = 64;

  std::pmr::memory_resource* memory_;
  slot slots_[max_depth];
  int depth_ = 0;
};

/// While it lives, a call writes nothing that a failure must leave as it was, so the executor may
/// give up. At other times it finishes the work that it can.
template <class Executor>
class interruptible {
 public:
  explicit interruptible(Executor& /*ex*/) {}
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
