#pragma once
#pragma GCC system_header

// The intrinsics of AVX2 and AVX-512 in plain C++: SIMDe's, and below them what its version 0.7.4
// lacks. A kernel that uses a new one fails to compile until that has a line here.

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <bit>
#include <functional>
#include <lanes.hpp>

using __mmask8 = unsigned char;
using __mmask16 = unsigned short;
using __mmask32 = unsigned;
using __mmask64 = unsigned long long;

// SIMDe rounds these twice.
#undef _mm256_fmadd_pd
#undef _mm256_fmadd_ps
#undef _mm256_fnmadd_ps
#undef _mm512_fmadd_pd
#undef _mm512_fmadd_ps
#undef _mm512_fnmadd_ps
#define _mm256_fmadd_pd stand_in::fused<__m256d>
#define _mm256_fmadd_ps stand_in::fused<__m256>
#define _mm256_fnmadd_ps(a, b, c) _mm256_fmadd_ps(-(a), b, c)
#define _mm512_fmadd_pd stand_in::fused<__m512d>
#define _mm512_fmadd_ps stand_in::fused<__m512>
#define _mm512_fnmadd_ps(a, b, c) _mm512_fmadd_ps(-(a), b, c)

// SIMDe forgets that a sign of 0 gives 0.
#undef _mm256_sign_epi8
#undef _mm256_sign_epi16
#undef _mm256_sign_epi32
#define _mm256_sign_epi8 stand_in::with_sign<signed char>
#define _mm256_sign_epi16 stand_in::with_sign<short>
#define _mm256_sign_epi32 stand_in::with_sign<int>

#define _tzcnt_u64 std::countr_zero<std::uint64_t>
#define _mm512_stream_si512 _mm512_store_si512
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

#define _mm512_kunpackb(high, low) __mmask16(__mmask8(high) << 8U | __mmask8(low))
#define _mm512_kunpackw(high, low) (__mmask32{__mmask16(high)} << 16U | __mmask16(low))
#define _mm512_kunpackd(high, low) (__mmask64{__mmask32(high)} << 32U | __mmask32(low))

#define _mm512_cmpgt_epi16_mask(a, b) __mmask32(stand_in::compare<short>(a, b, std::greater{}))
#define _mm512_cmpgt_epu16_mask(a, b) \
  __mmask32(stand_in::compare<unsigned short>(a, b, std::greater{}))

#define _mm512_maskz_cvtps_pd(k, a) \
  _mm512_maskz_mov_pd(k, (stand_in::convert<float, double, 64>(a)))
#define _mm512_maskz_cvtepi32_ps(k, a) \
  _mm512_maskz_mov_ps(k, (stand_in::convert<int, float, 64>(a)))
#define _mm512_maskz_cvtepi8_epi32(k, a) \
  _mm512_maskz_mov_epi32(k, __m512i(stand_in::convert<signed char, int, 64>(a)))
#define _mm512_maskz_cvtepu8_epi32(k, a) \
  _mm512_maskz_mov_epi32(k, __m512i(stand_in::convert<unsigned char, int, 64>(a)))
#define _mm512_maskz_cvtepu16_epi32(k, a) \
  _mm512_maskz_mov_epi32(k, __m512i(stand_in::convert<unsigned short, int, 64>(a)))
#define _mm512_maskz_cvtph_ps(k, a) _mm512_maskz_mov_ps(k, stand_in::from_halves(a))
#define _mm512_maskz_cvtps_ph(k, a, to_nearest) \
  _mm256_maskz_mov_epi16(k, __m256i(stand_in::convert<float, _Float16, 32>(a)))

#define _mm512_maskz_extractf32x8_ps(k, a, half) \
  _mm256_maskz_mov_ps(                           \
      k, _mm256_castsi256_ps(_mm512_extracti64x4_epi64(_mm512_castps_si512(a), half)))
#define _mm512_maskz_expand_ps(k, a) stand_in::expand<float>(k, a)
#define _mm512_maskz_permutevar_ps(k, a, b) _mm512_maskz_mov_ps(k, stand_in::permute_in_fours(a, b))
#define _mm512_maskz_slli_epi32(k, a, count) _mm512_maskz_mov_epi32(k, _mm512_slli_epi32(a, count))
