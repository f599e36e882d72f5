#pragma once

#include <sanitizer/asan_interface.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

/// A stack to run on. Switches are announced to ASan, which would otherwise miss overruns of local
/// arrays that live across one.
class fiber {
 public:
  /// Stands for the caller's own stack.
  fiber() = default;

  /// `entry` calls `arrive` first, and never returns.
  explicit fiber(void (*entry)())
      : stack_(stack_words), bottom_(stack_.data()), bytes_(stack_words * sizeof stack_[0]) {
#ifdef __x86_64__
    stack_[stack_words - 2] = reinterpret_cast<std::uintptr_t>(entry);
    context_ = &stack_[stack_words - 2 - saved_registers];
#else
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack_.data();
    context_.uc_stack.ss_size = bytes_;
    makecontext(&context_, entry, 0);
    context_.uc_stack = {};  // or ASan's swapcontext would wipe the stack's red zones
#endif
  }
  fiber(const fiber&) = delete;
  fiber& operator=(const fiber&) = delete;
  ~fiber() = default;

  /// Returns when some fiber switches back.
  void switch_to(fiber& next) {
    void* fake_stack = nullptr;
    left = this;
    __sanitizer_start_switch_fiber(&fake_stack, next.bottom_, next.bytes_);
#ifdef __x86_64__
    swap_stacks(&context_, next.context_);
#else
    swapcontext(&context_, &next.context_);
#endif
    arrive(fake_stack);
  }

  static void arrive(void* fake_stack = nullptr) {
    __sanitizer_finish_switch_fiber(fake_stack, &left->bottom_, &left->bytes_);
  }

 private:
  static constexpr std::size_t stack_words = 1 << 14;
  static inline fiber* left = nullptr;

#ifdef __x86_64__
  static constexpr std::size_t saved_registers = 6;

  /// swapcontext makes a system call, which would take most of the suite's time.
  [[gnu::naked, gnu::noinline]] static void swap_stacks(void** /*from*/, void* /*to*/) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
  }

  void* context_ = nullptr;
#else
  ucontext_t context_{};
#endif
  std::vector<std::uintptr_t> stack_;
  const void* bottom_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace emulator
