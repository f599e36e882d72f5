#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "secateur/cpu/simd/vectors.hpp"

#if defined(__GNUC__) && defined(__x86_64__) && !defined(SECATEUR_COMPILED)

// The primitives of simd/vectors.hpp.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

template <>
struct vector_primitives<avx2, float> {
  using reals = simd_vector<avx2, float>;
  using integers = reals::integers;

  [[SECATEUR_AVX2]] static void fill(reals& out, float value) { out.lanes = _mm256_set1_ps(value); }
  [[SECATEUR_AVX2]] static void fill(integers& out, std::int32_t value) {
    set(out, _mm256_set1_epi32(value));
  }

  [[SECATEUR_AVX2]] static void raise(reals& value, const reals& least) {
    value.lanes = _mm256_max_ps(least.lanes, value.lanes);
  }
  [[SECATEUR_AVX2]] static void lower(reals& value, const reals& most) {
    value.lanes = _mm256_min_ps(most.lanes, value.lanes);
  }
  template <bool Equal>
  [[SECATEUR_AVX2]] static void keep_where_equal(reals& value, const reals& a, const reals& b) {
    value.lanes = _mm256_and_ps(value.lanes,
                                _mm256_cmp_ps(a.lanes, b.lanes, Equal ? _CMP_EQ_OQ : _CMP_NEQ_UQ));
  }

  [[SECATEUR_AVX2]] static void keep(reals* four, const std::uint8_t* kept) {
    // The sign instruction clears a lane for 0, and keeps it for a positive number.
    const __m256i bits = _mm256_set1_epi32(load<std::int32_t>(kept));
    SECATEUR_UNROLL
    for (int i = 0; i < 4; ++i) {
      const __m256i own =
          _mm256_slli_epi32(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128), i % 2 * 8);
      const __m256i pair = i < 2 ? bits : _mm256_srli_epi32(bits, 16);
      set(four[i], _mm256_sign_epi32(raw(four[i]), _mm256_and_si256(pair, own)));
    }
  }

  template <class Narrow>
  [[SECATEUR_AVX2]] static void widen(const std::byte* data, reals& out) {
    const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(data));
    if constexpr (std::same_as<Narrow, half>) {
      out.lanes = _mm256_cvtph_ps(narrow);
    } else {
      const __m256i places = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1,
                                               0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
      set(out, _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(narrow), places));
    }
  }

  template <class Narrow>
  [[SECATEUR_AVX2]] static void narrow(const reals* two, integers& out) {
    if constexpr (std::same_as<Narrow, half>) {
      set(out, _mm256_set_m128i(_mm256_cvtps_ph(two[1].lanes, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(two[0].lanes, _MM_FROUND_TO_NEAREST_INT)));
    } else {
      // With the upper and the lower halves apart, 16 values are rounded at once.
      const __m256i apart = _mm256_broadcastsi128_si256(
          _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
      const __m256i first = _mm256_shuffle_epi8(raw(two[0]), apart);
      const __m256i second = _mm256_shuffle_epi8(raw(two[1]), apart);
      const __m256i upper = _mm256_unpackhi_epi64(first, second);
      const __m256i lower = _mm256_unpacklo_epi64(first, second);
      // Its top bit is set if the lower half is above 0x8000, or at it under an odd upper half.
      const __m256i odd = _mm256_and_si256(upper, _mm256_set1_epi16(1));
      const __m256i carry =
          _mm256_avg_epu16(_mm256_or_si256(lower, odd), _mm256_set1_epi16(0x7ffe));
      set(out,
          _mm256_permute4x64_epi64(_mm256_add_epi16(upper, _mm256_srli_epi16(carry, 15)), 0xd8));
    }
  }

  template <int Bits>
  [[SECATEUR_AVX2]] static void spread(const std::byte* data, integers& out) {
    if constexpr (Bits == 4) {
      set(out, _mm256_and_si256(_mm256_srlv_epi32(_mm256_set1_epi32(load<std::int32_t>(data)),
                                                  _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28)),
                                _mm256_set1_epi32(15)));
    } else if constexpr (Bits == 8) {
      set(out, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(data))));
    } else {
      set(out, _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(data))));
    }
  }

  /// The packs work within 128-bit halves, which a permutation undoes.
  template <int Bits>
  [[SECATEUR_AVX2]] static void pack(const integers* four, integers* out) {
    const __m256i first = _mm256_packus_epi32(raw(four[0]), raw(four[1]));
    const __m256i second = _mm256_packus_epi32(raw(four[2]), raw(four[3]));
    if constexpr (Bits == 16) {
      set(out[0], _mm256_permute4x64_epi64(first, 0xd8));
      set(out[1], _mm256_permute4x64_epi64(second, 0xd8));
    } else if constexpr (Bits == 8) {
      set(out[0], _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second),
                                              _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    } else {
      const __m256i pairs =
          _mm256_maddubs_epi16(_mm256_packus_epi16(first, second), _mm256_set1_epi16(0x1001));
      const __m256i bytes = _mm256_packus_epi16(pairs, pairs);
      set(out[0], _mm256_castsi128_si256(_mm_unpacklo_epi16(_mm256_castsi256_si128(bytes),
                                                            _mm256_extracti128_si256(bytes, 1))));
    }
  }

  [[SECATEUR_AVX2]] static void add_to(double* sums, const reals& terms) {
    const __m128 halves[] = {_mm256_castps256_ps128(terms.lanes),
                             _mm256_extractf128_ps(terms.lanes, 1)};
    SECATEUR_UNROLL
    for (std::size_t i = 0; i < 2; ++i) {
      _mm256_storeu_pd(sums + 4 * i,
                       _mm256_add_pd(_mm256_loadu_pd(sums + 4 * i), _mm256_cvtps_pd(halves[i])));
    }
  }

  template <std::size_t Bytes, bool Whole>
  [[SECATEUR_AVX2]] static void stream(std::byte* to, const integers& values) {
    if constexpr (Whole && Bytes == 32) {
      return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), raw(values));
    }
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(raw(values)));
    if constexpr (Bytes == 32) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + 1,
                       _mm256_extracti128_si256(raw(values), 1));
    }
  }

 private:
  template <class Vector>
  [[SECATEUR_AVX2]] static __m256i raw(const Vector& vector) {
    return __m256i(vector.lanes);
  }
  template <class Vector>
  [[SECATEUR_AVX2]] static void set(Vector& vector, __m256i bits) {
    vector.lanes = typename Vector::native(bits);
  }
};

/// As in simd/avx512.hpp, some intrinsics are called in their masked form with every lane on.
template <>
struct vector_primitives<avx512, float> {
  using reals = simd_vector<avx512, float>;
  using integers = reals::integers;

  [[SECATEUR_AVX512]] static void fill(reals& out, float value) {
    out.lanes = _mm512_set1_ps(value);
  }
  [[SECATEUR_AVX512]] static void fill(integers& out, std::int32_t value) {
    set(out, _mm512_set1_epi32(value));
  }

  [[SECATEUR_AVX512]] static void raise(reals& value, const reals& least) {
    value.lanes = _mm512_maskz_max_ps(0xffff, least.lanes, value.lanes);
  }
  [[SECATEUR_AVX512]] static void lower(reals& value, const reals& most) {
    value.lanes = _mm512_maskz_min_ps(0xffff, most.lanes, value.lanes);
  }
  template <bool Equal>
  [[SECATEUR_AVX512]] static void keep_where_equal(reals& value, const reals& a, const reals& b) {
    value.lanes = _mm512_maskz_mov_ps(
        _mm512_cmp_ps_mask(a.lanes, b.lanes, Equal ? _CMP_EQ_OQ : _CMP_NEQ_UQ), value.lanes);
  }

  [[SECATEUR_AVX512]] static void keep(reals* four, const std::uint8_t* kept) {
    SECATEUR_UNROLL
    for (std::size_t i = 0; i < 4; ++i) {
      four[i].lanes = _mm512_maskz_mov_ps(load<std::uint16_t>(kept + 2 * i), four[i].lanes);
    }
  }

  template <class Narrow>
  [[SECATEUR_AVX512]] static void widen(const std::byte* data, reals& out) {
    const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data));
    if constexpr (std::same_as<Narrow, half>) {
      out.lanes = _mm512_maskz_cvtph_ps(0xffff, narrow);
    } else {
      const __m512i places = raw(lane_numbers() << 16);
      set(out, _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, places, _mm512_castsi256_si512(narrow)));
    }
  }

  template <class Narrow>
  [[SECATEUR_AVX512]] static void narrow(const reals* two, integers& out) {
    if constexpr (std::same_as<Narrow, half>) {
      const __m256i first = _mm512_maskz_cvtps_ph(0xffff, two[0].lanes, _MM_FROUND_TO_NEAREST_INT);
      const __m256i second = _mm512_maskz_cvtps_ph(0xffff, two[1].lanes, _MM_FROUND_TO_NEAREST_INT);
      set(out, _mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(first), second, 1));
    } else {
      const __m512i upper = halves<1>(raw(two[0]), raw(two[1]));
      const __m512i odd = _mm512_and_si512(upper, _mm512_set1_epi16(1));
      const __mmask32 up = _mm512_cmpgt_epu16_mask(
          _mm512_or_si512(halves<0>(raw(two[0]), raw(two[1])), odd), _mm512_set1_epi16(-0x8000));
      set(out, _mm512_mask_add_epi16(upper, up, upper, _mm512_set1_epi16(1)));
    }
  }

  template <int Bits>
  [[SECATEUR_AVX512]] static void spread(const std::byte* data, integers& out) {
    if constexpr (Bits == 4) {
      const __m128i pairs = _mm_cvtsi64_si128(load<std::int64_t>(data));
      set(out,
          _mm512_maskz_cvtepu8_epi32(0xffff, _mm_unpacklo_epi8(pairs, _mm_srli_epi16(pairs, 4))));
      out = out & 15;
    } else if constexpr (Bits == 8) {
      set(out, _mm512_maskz_cvtepu8_epi32(0xffff,
                                          _mm_loadu_si128(reinterpret_cast<const __m128i*>(data))));
    } else {
      set(out, _mm512_maskz_cvtepu16_epi32(
                   0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data))));
    }
  }

  template <int Bits>
  [[SECATEUR_AVX512]] static void pack(const integers* four, integers* out) {
    if constexpr (Bits == 16) {
      set(out[0], halves<0>(raw(four[0]), raw(four[1])));
      set(out[1], halves<0>(raw(four[2]), raw(four[3])));
    } else {
      const __m512i bytes = _mm512_maskz_permutexvar_epi32(
          0xffff, _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
          _mm512_packus_epi16(_mm512_packus_epi32(raw(four[0]), raw(four[1])),
                              _mm512_packus_epi32(raw(four[2]), raw(four[3]))));
      if constexpr (Bits == 8) {
        set(out[0], bytes);
      } else {
        const __m512i pairs = _mm512_maddubs_epi16(bytes, _mm512_set1_epi16(0x1001));
        set(out[0], _mm512_castsi256_si512(_mm512_maskz_cvtepi16_epi8(0xffffffff, pairs)));
      }
    }
  }

  [[SECATEUR_AVX512]] static void add_to(double* sums, const reals& terms) {
    const __m256 halves[] = {_mm512_maskz_extractf32x8_ps(0xff, terms.lanes, 0),
                             _mm512_maskz_extractf32x8_ps(0xff, terms.lanes, 1)};
    SECATEUR_UNROLL
    for (std::size_t i = 0; i < 2; ++i) {
      _mm512_storeu_pd(sums + 8 * i, _mm512_add_pd(_mm512_loadu_pd(sums + 8 * i),
                                                   _mm512_maskz_cvtps_pd(0xff, halves[i])));
    }
  }

  template <std::size_t Bytes, bool Whole>
  [[SECATEUR_AVX512]] static void stream(std::byte* to, const integers& values) {
    if constexpr (Whole && Bytes == 64) {
      return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), raw(values));
    }
    auto* const quarters = reinterpret_cast<__m128i*>(to);
    _mm_stream_si128(quarters, _mm512_maskz_extracti32x4_epi32(0xff, raw(values), 0));
    _mm_stream_si128(quarters + 1, _mm512_maskz_extracti32x4_epi32(0xff, raw(values), 1));
    if constexpr (Bytes == 64) {
      _mm_stream_si128(quarters + 2, _mm512_maskz_extracti32x4_epi32(0xff, raw(values), 2));
      _mm_stream_si128(quarters + 3, _mm512_maskz_extracti32x4_epi32(0xff, raw(values), 3));
    }
  }

 private:
  template <class Vector>
  [[SECATEUR_AVX512]] static __m512i raw(const Vector& vector) {
    return __m512i(vector.lanes);
  }
  template <class Vector>
  [[SECATEUR_AVX512]] static void set(Vector& vector, __m512i bits) {
    vector.lanes = typename Vector::native(bits);
  }

  SECATEUR_INLINE static integers lane_numbers() {
    return integers::native{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  }

  /// The lower (0) or upper (1) 16 bits of each lane of two vectors.
  template <int Which>
  [[SECATEUR_AVX512]] static __m512i halves(__m512i first, __m512i second) {
    const integers places = lane_numbers() * 0x40004 + (0x20000 + Which * 0x10001);
    return _mm512_permutex2var_epi16(first, raw(places), second);
  }
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE

#endif
