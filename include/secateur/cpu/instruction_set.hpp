#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "secateur/core/config.hpp"

#if defined(__GNUC__) && defined(__x86_64__)
#include <cpuid.h>
#endif

namespace SECATEUR_NAMESPACE {

/// A family of CPU kernels. All give the same masks, statistics and quantized values.
enum class instruction_set : std::uint8_t { portable, neon, avx2, avx512 };

inline std::string to_string(instruction_set set) {
  constexpr const char* names[] = {"portable", "neon", "avx2", "avx512"};
  return names[static_cast<std::size_t>(set)];
}

/// Whether this build has the kernels and this CPU can run them.
inline bool is_supported(instruction_set set) {
#if defined(__GNUC__) && defined(__x86_64__)
  __builtin_cpu_init();
  if (set == instruction_set::avx2 || set == instruction_set::avx512) {
    // Clang's __builtin_cpu_supports does not know F16C. CPUID is slow in a virtual machine.
    static const bool f16c = [] {
      unsigned registers[4] = {};
      __get_cpuid(1, registers, registers + 1, registers + 2, registers + 3);
      return (registers[2] & bit_F16C) != 0;
    }();
    const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                      __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
                      __builtin_cpu_supports("popcnt");
    return avx2 && (set == instruction_set::avx2 ||
                    (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                     __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")));
  }
#elif defined(__GNUC__) && defined(__aarch64__)
  if (set == instruction_set::neon) {
    return true;
  }
#endif
  return set == instruction_set::portable;
}

/// The fastest supported instruction set.
inline instruction_set best_instruction_set() {
  for (const auto set : {instruction_set::avx512, instruction_set::avx2, instruction_set::neon}) {
    if (is_supported(set)) {
      return set;
    }
  }
  return instruction_set::portable;
}

}  // namespace SECATEUR_NAMESPACE
