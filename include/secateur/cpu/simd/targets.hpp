#pragma once

#if defined(__GNUC__) && defined(__x86_64__)

#include <cstddef>

#include "secateur/cpu/simd/portable.hpp"

#define SECATEUR_AVX2 gnu::target("avx2,fma,f16c,bmi,bmi2,popcnt")
#define SECATEUR_AVX512 \
  gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi,bmi2,popcnt")

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

// As portable::enter, for the instruction sets of x86-64.

template <class Isa, class Kernel>
#ifndef __clang__
[[gnu::optimize("fp-contract=off")]]
#endif
[[SECATEUR_AVX2, gnu::flatten, gnu::noinline]] auto
enter_avx2(const Kernel& kernel) {
  return kernel(Isa{});
}

template <class Isa, class Kernel>
#ifdef __clang__
[[clang::min_vector_width(512)]]
#else
[[gnu::optimize("fp-contract=off")]]
#endif
[[SECATEUR_AVX512, gnu::flatten, gnu::noinline]] auto
enter_avx512(const Kernel& kernel) {
  return kernel(Isa{});
}

#ifdef SECATEUR_COMPILED

// Beside the compiled library a program builds only loops over its own functors, which compilers
// vectorise well. So it is spared <immintrin.h>, a quarter of the time to compile one call.

struct avx2 : portable {
  template <class Narrow>
  [[SECATEUR_AVX2]] static void widen(const std::byte* data, float* out) {
    if constexpr (std::same_as<Narrow, half>) {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < 64; i += 8) {
        floats narrow;
        float wide __attribute__((vector_size(32)));
        __builtin_memcpy(&narrow, data + 2 * i, sizeof narrow);
        asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(wide) : "x"(narrow));
        __builtin_memcpy(out + i, &wide, sizeof wide);
      }
    } else {
      portable::widen<Narrow>(data, out);
    }
  }
};

struct avx512 : portable {
  template <class Narrow>
  [[SECATEUR_AVX512]] static void widen(const std::byte* data, float* out) {
    if constexpr (std::same_as<Narrow, half>) {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < 64; i += 16) {
        float narrow __attribute__((vector_size(32)));
        float wide __attribute__((vector_size(64)));
        __builtin_memcpy(&narrow, data + 2 * i, sizeof narrow);
        asm("vcvtph2ps {%1, %0|%0, %1}" : "=v"(wide) : "v"(narrow));
        __builtin_memcpy(out + i, &wide, sizeof wide);
      }
    } else {
      portable::widen<Narrow>(data, out);
    }
  }
};

#endif

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE

#endif
