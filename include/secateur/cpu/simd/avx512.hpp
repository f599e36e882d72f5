#pragma once

#if defined(__GNUC__) && defined(__x86_64__) && !defined(SECATEUR_COMPILED)

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "secateur/core/number.hpp"
#include "secateur/cpu/simd/group_turn.hpp"
#include "secateur/cpu/simd/targets.hpp"
#include "secateur/mask/multiply_job.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The primitives of simd/portable.hpp. Some intrinsics are called in their masked form with every
/// lane on, because g++ 12 warns of an uninitialised value inside the plain one.
struct avx512 {
  template <class Key>
  class block {
   public:
    block() = default;

    [[SECATEUR_AVX512]] explicit block(const std::byte* data, Key significant = -1) {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        parts_[i] = _mm512_and_si512(_mm512_loadu_si512(data + 64 * i), splat(significant));
      }
    }

    [[nodiscard, SECATEUR_AVX512]] std::uint64_t above(Key limit) const {
      const __m512i limits = splat(limit);
      return compare<0, count, 0>(&limits);
    }

    [[nodiscard, SECATEUR_AVX512]] std::uint64_t above(const block& other) const {
      return compare<0, count, 1>(other.parts_);
    }

    template <int M, int Gap>
      requires(sizeof(Key) < 8)
    [[nodiscard, SECATEUR_AVX512]] std::uint64_t beats() const {
      static constexpr group_turn<Key, M, Gap> turn;
      const __m512i handicap = whole(turn.handicap);
      const __m512i places =
          whole(sizeof(Key) * M <= 16 ? static_cast<const void*>(turn.bytes) : turn.lanes);
      block own;
      block rival;
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        own.parts_[i] = 2 * Gap == M ? parts_[i] : sum(parts_[i], handicap);
        rival.parts_[i] = sizeof(Key) * M <= 16
                              ? _mm512_shuffle_epi8(parts_[i], places)
                              : _mm512_maskz_permutexvar_epi32(0xffff, places, parts_[i]);
      }
      return own.above(rival);
    }

    [[SECATEUR_AVX512]] void add(Key amount) {
      SECATEUR_UNROLL
      for (__m512i& part : parts_) {
        part = sum(part, splat(amount));
      }
    }

    [[SECATEUR_AVX512]] void raise(block& peak) const {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        __m512i& most = peak.parts_[i];
        if constexpr (sizeof(Key) == 2) {
          most = _mm512_max_epi16(most, parts_[i]);
        } else if constexpr (sizeof(Key) == 4) {
          most = _mm512_maskz_max_epi32(0xffff, most, parts_[i]);
        } else {
          most = _mm512_maskz_max_epi64(0xff, most, parts_[i]);
        }
      }
    }

    [[SECATEUR_AVX512]] void store_kept(std::byte* out, std::uint64_t kept, Key fill) const {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        const std::uint64_t bits = kept >> (i * 64 / count);
        __m512i result = splat(fill);
        if constexpr (sizeof(Key) == 2) {
          result = _mm512_mask_mov_epi16(result, static_cast<__mmask32>(bits), parts_[i]);
        } else if constexpr (sizeof(Key) == 4) {
          result = _mm512_mask_mov_epi32(result, static_cast<__mmask16>(bits), parts_[i]);
        } else {
          result = _mm512_mask_mov_epi64(result, static_cast<__mmask8>(bits), parts_[i]);
        }
        _mm512_storeu_si512(out + 64 * i, result);
      }
    }

   private:
    static constexpr std::size_t count = sizeof(Key);

    [[SECATEUR_AVX512]] static __m512i splat(Key value) {
      if constexpr (sizeof(Key) == 2) {
        return _mm512_set1_epi16(value);
      } else if constexpr (sizeof(Key) == 4) {
        return _mm512_set1_epi32(value);
      } else {
        return _mm512_set1_epi64(value);
      }
    }

    [[SECATEUR_AVX512]] static __m512i whole(const void* data) { return _mm512_loadu_si512(data); }

    [[SECATEUR_AVX512]] static __m512i sum(__m512i a, __m512i b) {
      return sizeof(Key) == 2   ? _mm512_add_epi16(a, b)
             : sizeof(Key) == 4 ? _mm512_add_epi32(a, b)
                                : _mm512_add_epi64(a, b);
    }

    [[SECATEUR_AVX512]] static auto greater(__m512i a, __m512i b) {
      if constexpr (sizeof(Key) == 2) {
        return _mm512_cmpgt_epi16_mask(a, b);
      } else if constexpr (sizeof(Key) == 4) {
        return _mm512_cmpgt_epi32_mask(a, b);
      } else {
        return _mm512_cmpgt_epi64_mask(a, b);
      }
    }

    /// Compares `Parts` vectors from `First` on, and joins the results in mask registers.
    template <std::size_t First, std::size_t Parts, std::size_t Step>
    [[SECATEUR_AVX512]] auto compare(const __m512i* others) const {
      if constexpr (Parts == 1) {
        return greater(parts_[First], others[First * Step]);
      } else {
        const auto low = compare<First, Parts / 2, Step>(others);
        const auto high = compare<First + Parts / 2, Parts / 2, Step>(others);
        if constexpr (sizeof low == 1) {
          return _mm512_kunpackb(high, low);
        } else if constexpr (sizeof low == 2) {
          return _mm512_kunpackw(high, low);
        } else {
          return _mm512_kunpackd(high, low);
        }
      }
    }

    __m512i parts_[count] = {};
  };

  [[SECATEUR_AVX512]] static std::int64_t lowest_bit(std::uint64_t bits) {
    return static_cast<std::int64_t>(_tzcnt_u64(bits));
  }

  template <class Narrow>
  [[SECATEUR_AVX512]] static void widen(const std::byte* data, float* out) {
    SECATEUR_UNROLL
    for (std::size_t i = 0; i < 64; i += 16) {
      const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data + 2 * i));
      if constexpr (std::same_as<Narrow, half>) {
        _mm512_storeu_ps(out + i, _mm512_maskz_cvtph_ps(0xffff, narrow));
      } else {
        // Value j goes to the upper half of lane j, and the mask zeroes the lower.
        const __m512i places = _mm512_maskz_slli_epi32(
            0xffff, _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), 16);
        _mm512_storeu_si512(out + i, _mm512_maskz_permutexvar_epi16(
                                         0xaaaaaaaa, places, _mm512_castsi256_si512(narrow)));
      }
    }
  }

  class sixteen {
   public:
    [[SECATEUR_AVX512]] void load(const float* data) { lanes_ = _mm512_loadu_ps(data); }
    [[SECATEUR_AVX512]] void store(float* data) const { _mm512_storeu_ps(data, lanes_); }

    template <class T>
    [[SECATEUR_AVX512]] void spread(const std::byte* values, std::uint32_t bits,
                                    [[maybe_unused]] const byte_scale& scale) {
      __m512 wide;
      if constexpr (std::same_as<T, float>) {
        wide = _mm512_loadu_ps(values);
      } else if constexpr (std::same_as<T, byte_code>) {
        const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values));
        // In the low bits of 2^23 a byte is a float already.
        wide = _mm512_castsi512_ps(_mm512_maskz_cvtepu8_epi32(0xffff, bytes) ^
                                   _mm512_set1_epi32(static_cast<int>(0x4b000000U | scale.flip)));
        wide = (wide - (0x1p23F + scale.bias)) * scale.step;
      } else {
        const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values));
        wide = std::same_as<T, half>
                   ? _mm512_maskz_cvtph_ps(0xffff, narrow)
                   : _mm512_castsi512_ps(_mm512_maskz_slli_epi32(
                         0xffff, _mm512_maskz_cvtepu16_epi32(0xffff, narrow), 16));
      }
      lanes_ = _mm512_maskz_expand_ps(static_cast<__mmask16>(bits), wide);
    }

    [[SECATEUR_AVX512]] void add_product(const sixteen& a, const sixteen& b) {
      lanes_ = _mm512_fmadd_ps(a.lanes_, b.lanes_, lanes_);
    }

   private:
    __m512 lanes_ = {};
  };

  using floats = float __attribute__((vector_size(64)));
  using doubles = double __attribute__((vector_size(64)));
  static constexpr int registers = 32;
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE

#endif
