#pragma once

#include <cstddef>
#include <type_traits>

#include "secateur/cpu/dispatch.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Each of 64 bytes of integers becomes the higher, or else the lower, of itself and its partner in
/// `more`. They have 16 or 32 bits, and are unsigned for the lower. Clang does not vectorise the
/// plain loop once it has unrolled it.
template <bool Higher, class Isa, class Integer>
SECATEUR_INLINE void keep_extreme(Isa /*isa*/, Integer* lanes, const std::byte* more) {
  SECATEUR_INDEPENDENT
  for (std::size_t i = 0; i < 64 / sizeof(Integer); ++i) {
    const auto other = load<Integer>(more + i * sizeof(Integer));
    lanes[i] = Higher ? at_least(lanes[i], other) : at_most(lanes[i], other);
  }
}

#if defined(__GNUC__) && defined(__x86_64__) && !defined(SECATEUR_COMPILED)

template <bool Higher, class Integer>
[[SECATEUR_AVX2]] void keep_extreme(avx2 /*isa*/, Integer* lanes, const std::byte* more) {
  SECATEUR_UNROLL
  for (std::size_t i = 0; i < 2; ++i) {
    auto* const own = reinterpret_cast<__m256i*>(lanes) + i;
    const __m256i a = _mm256_loadu_si256(own);
    const __m256i b = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(more) + i);
    if constexpr (std::is_signed_v<Integer>) {
      _mm256_storeu_si256(own,
                          sizeof(Integer) == 2 ? _mm256_max_epi16(a, b) : _mm256_max_epi32(a, b));
    } else if constexpr (Higher) {
      _mm256_storeu_si256(own,
                          sizeof(Integer) == 2 ? _mm256_max_epu16(a, b) : _mm256_max_epu32(a, b));
    } else {
      _mm256_storeu_si256(own,
                          sizeof(Integer) == 2 ? _mm256_min_epu16(a, b) : _mm256_min_epu32(a, b));
    }
  }
}

template <bool Higher, class Integer>
[[SECATEUR_AVX512]] void keep_extreme(avx512 /*isa*/, Integer* lanes, const std::byte* more) {
  const __m512i a = _mm512_loadu_si512(lanes);
  const __m512i b = _mm512_loadu_si512(more);
  constexpr bool narrow = sizeof(Integer) == 2;
  if constexpr (std::is_signed_v<Integer>) {
    _mm512_storeu_si512(lanes,
                        narrow ? _mm512_max_epi16(a, b) : _mm512_maskz_max_epi32(0xffff, a, b));
  } else if constexpr (Higher) {
    _mm512_storeu_si512(lanes,
                        narrow ? _mm512_max_epu16(a, b) : _mm512_maskz_max_epu32(0xffff, a, b));
  } else {
    _mm512_storeu_si512(lanes,
                        narrow ? _mm512_min_epu16(a, b) : _mm512_maskz_min_epu32(0xffff, a, b));
  }
}

#endif

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
