#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "secateur/cpu/instruction_set.hpp"
#include "secateur/cpu/simd/portable.hpp"
#include "secateur/cpu/simd/targets.hpp"

#if defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>
#endif

// Moves cache lines in the widest registers, for the limits of benchmark.hpp. Unlike the other
// primitives, these keep their width beside the compiled library.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

struct portable_lines {
  using lanes = std::uint64_t __attribute__((vector_size(16)));

#if defined(__GNUC__) && defined(__x86_64__)
  static constexpr bool can_bypass_cache = true;
  /// `to` is aligned to the lanes.
  static void store_past_cache(std::byte* to, const lanes& values) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(values));
  }
  /// Makes those stores visible to other threads.
  static void fence() { _mm_sfence(); }
#else
  static constexpr bool can_bypass_cache = false;
  static void store_past_cache(std::byte* to, const lanes& values) {
    std::memcpy(to, &values, sizeof values);
  }
  static void fence() {}
#endif
};

#if defined(__GNUC__) && defined(__x86_64__)

struct avx2_lines {
  using lanes = std::uint64_t __attribute__((vector_size(32)));

  [[SECATEUR_AVX2]] static void store_past_cache(std::byte* to, const lanes& values) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(values));
  }
};

struct avx512_lines {
  using lanes = std::uint64_t __attribute__((vector_size(64)));

  [[SECATEUR_AVX512]] static void store_past_cache(std::byte* to, const lanes& values) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(values));
  }
};

#endif

/// As `dispatch`, with these primitives.
template <class Kernel>
auto dispatch_lines([[maybe_unused]] instruction_set set, const Kernel& kernel) {
#if defined(__GNUC__) && defined(__x86_64__)
  if (set == instruction_set::avx512) {
    return enter_avx512<avx512_lines>(kernel);
  }
  if (set == instruction_set::avx2) {
    return enter_avx2<avx2_lines>(kernel);
  }
#endif
  return kernel(portable_lines{});
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
