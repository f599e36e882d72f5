#pragma once

#include <concepts>
#include <cstddef>

#include "secateur/cpu/dispatch.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Two registers of doubles, for the terms of the built-in sums. A set that has none leaves those
/// to the compiler, as it does any other term.
template <class Isa>
struct double_pair {
  static constexpr int lanes = 0;
};

#if defined(__GNUC__) && defined(__x86_64__) && !defined(SECATEUR_COMPILED)

template <>
struct double_pair<avx2> {
  static constexpr int lanes = 8;

  /// Stored elements at any alignment; if `Magnitudes`, without their signs.
  template <class T, bool Magnitudes>
  [[SECATEUR_AVX2]] void widen(const std::byte* data) {
    constexpr int magnitude_bits = std::same_as<T, bfloat16> ? 0x7fff7fff : 0x7fffffff;
    constexpr int significant = Magnitudes ? magnitude_bits : -1;
    if constexpr (std::same_as<T, half>) {
      take(_mm256_castps_si256(_mm256_cvtph_ps(bytes_at(data))) & _mm256_set1_epi32(significant));
    } else if constexpr (std::same_as<T, bfloat16>) {
      // A conversion takes four floats, and making eight at once would cost a shuffle to part them.
      const __m128i narrow = bytes_at(data) & _mm_set1_epi32(significant);
      take(_mm_unpacklo_epi16(_mm_setzero_si128(), narrow),
           _mm_unpackhi_epi16(_mm_setzero_si128(), narrow));
    } else {
      take(bytes_at(data) & _mm_set1_epi32(significant),
           bytes_at(data + 16) & _mm_set1_epi32(significant));
    }
  }

  /// The products of halves, which are exact in float.
  [[SECATEUR_AVX2]] void multiply_halves(const std::byte* a, const std::byte* b) {
    take(_mm256_castps_si256(_mm256_cvtph_ps(bytes_at(a)) * _mm256_cvtph_ps(bytes_at(b))));
  }

  /// With one rounding.
  [[SECATEUR_AVX2]] void add_product(const double_pair& a, const double_pair& b) {
    low = _mm256_fmadd_pd(a.low, b.low, low);
    high = _mm256_fmadd_pd(a.high, b.high, high);
  }

  avx2::doubles low, high;

 private:
  [[SECATEUR_AVX2]] static __m128i bytes_at(const std::byte* data) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(data));
  }
  [[SECATEUR_AVX2]] void take(__m128i first, __m128i second) {
    low = _mm256_cvtps_pd(_mm_castsi128_ps(first));
    high = _mm256_cvtps_pd(_mm_castsi128_ps(second));
  }
  [[SECATEUR_AVX2]] void take(__m256i floats) {
    take(_mm256_castsi256_si128(floats), _mm256_extracti128_si256(floats, 1));
  }
};

template <>
struct double_pair<avx512> {
  static constexpr int lanes = 16;

  template <class T, bool Magnitudes>
  [[SECATEUR_AVX512]] void widen(const std::byte* data) {
    const __m512i significant = _mm512_set1_epi32(Magnitudes ? 0x7fffffff : -1);
    if constexpr (std::same_as<T, half>) {
      take(_mm512_castps_si512(halves_at(data)) & significant);
    } else if constexpr (std::same_as<T, bfloat16>) {
      // Value j goes to the upper half of lane j, and the lower half is cleared.
      const __m512i places = _mm512_maskz_slli_epi32(
          0xffff, _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), 16);
      take(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, places,
                                          _mm512_castsi256_si512(bytes_at(data))) &
           significant);
    } else {
      take(_mm512_loadu_si512(data) & significant);
    }
  }

  [[SECATEUR_AVX512]] void multiply_halves(const std::byte* a, const std::byte* b) {
    take(_mm512_castps_si512(halves_at(a) * halves_at(b)));
  }

  [[SECATEUR_AVX512]] void add_product(const double_pair& a, const double_pair& b) {
    low = _mm512_fmadd_pd(a.low, b.low, low);
    high = _mm512_fmadd_pd(a.high, b.high, high);
  }

  avx512::doubles low, high;

 private:
  [[SECATEUR_AVX512]] static __m256i bytes_at(const std::byte* data) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data));
  }
  [[SECATEUR_AVX512]] static __m512 halves_at(const std::byte* data) {
    return _mm512_maskz_cvtph_ps(0xffff, bytes_at(data));
  }
  [[SECATEUR_AVX512]] void take(__m512i floats) {
    low = _mm512_maskz_cvtps_pd(
        0xff, _mm256_castsi256_ps(_mm512_maskz_extracti64x4_epi64(0xf, floats, 0)));
    high = _mm512_maskz_cvtps_pd(
        0xff, _mm256_castsi256_ps(_mm512_maskz_extracti64x4_epi64(0xf, floats, 1)));
  }
};

#endif

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
