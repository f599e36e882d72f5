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

/// For each byte of a mask and each lane, the index that brings the lane's value there. For a
/// permutation it is 8 plus the value's number, or 0 if pruned. For a shuffle of bfloat16 it names
/// the two bytes of the upper half, and a byte with its top bit set gives zero.
template <class T>
struct spread_table {
  constexpr spread_table() {
    constexpr bool shuffled = std::same_as<T, bfloat16>;
    for (unsigned bits = 0; bits < 256; ++bits) {
      std::uint32_t next = shuffled ? 0x0100ffff : 8;
      for (unsigned lane = 0; lane < 8; ++lane) {
        places[bits][lane] = shuffled ? 0xffffffff : 0;
        if ((bits >> lane & 1U) != 0) {
          places[bits][lane] = next;
          next += shuffled ? 0x02020000 : 1;
        }
      }
    }
  }

  alignas(32) std::uint32_t places[256][8] = {};
};

template <class T>
inline constexpr spread_table<T> spreads;

/// The primitives of simd/portable.hpp.
struct avx2 {
  template <class Key>
  class block {
   public:
    block() = default;

    [[SECATEUR_AVX2]] explicit block(const std::byte* data, Key significant = -1) {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        parts_[i] = _mm256_and_si256(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(data) + i),
                                     splat(significant));
      }
    }

    [[nodiscard, SECATEUR_AVX2]] std::uint64_t above(Key limit) const {
      const __m256i limits = splat(limit);
      return compare<0>(&limits);
    }

    [[nodiscard, SECATEUR_AVX2]] std::uint64_t above(const block& other) const {
      return compare<1>(other.parts_);
    }

    template <int M, int Gap>
      requires(sizeof(Key) < 8)
    [[nodiscard, SECATEUR_AVX2]] std::uint64_t beats() const {
      static constexpr group_turn<Key, M, Gap> turn;
      const __m256i handicap = whole(turn.handicap);
      const __m256i places =
          whole(sizeof(Key) * M <= 16 ? static_cast<const void*>(turn.bytes) : turn.lanes);
      block own;
      block rival;
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        own.parts_[i] = 2 * Gap == M ? parts_[i] : sum(parts_[i], handicap);
        rival.parts_[i] = sizeof(Key) * M <= 16 ? _mm256_shuffle_epi8(parts_[i], places)
                                                : _mm256_permutevar8x32_epi32(parts_[i], places);
      }
      return own.above(rival);
    }

    [[SECATEUR_AVX2]] void add(Key amount) {
      SECATEUR_UNROLL
      for (__m256i& part : parts_) {
        part = sum(part, splat(amount));
      }
    }

    [[SECATEUR_AVX2]] void raise(block& peak) const {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        __m256i& most = peak.parts_[i % 2];
        if constexpr (sizeof(Key) == 2) {
          most = _mm256_max_epi16(most, parts_[i]);
        } else if constexpr (sizeof(Key) == 4) {
          most = _mm256_max_epi32(most, parts_[i]);
        } else {
          most = _mm256_blendv_epi8(most, parts_[i], greater(parts_[i], most));
        }
      }
    }

    [[SECATEUR_AVX2]] void store_kept(std::byte* out, std::uint64_t kept, Key fill) const {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        // One broadcast serves as many vectors as a lane has bits for, or with a shuffle more.
        const std::size_t shift = i * lanes % (8 * sizeof(Key));
        const __m256i bits = sizeof(Key) == 2
                                 ? _mm256_set1_epi64x(static_cast<long long>(kept))
                                 : splat(static_cast<Key>(kept >> (i * lanes - shift)));
        __m256i pruned;
        if constexpr (sizeof(Key) == 2) {
          const __m256i own = _mm256_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048,
                                                4096, 8192, 16384, -32768);
          const __m256i sixteen =
              _mm256_shuffle_epi8(bits, _mm256_set1_epi16(static_cast<short>(0x0100 + 0x0202 * i)));
          pruned = _mm256_cmpeq_epi16(_mm256_and_si256(sixteen, own), _mm256_setzero_si256());
        } else if constexpr (sizeof(Key) == 4) {
          const __m256i own = _mm256_slli_epi32(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128),
                                                static_cast<int>(shift));
          pruned = _mm256_cmpeq_epi32(_mm256_and_si256(bits, own), _mm256_setzero_si256());
        } else {
          const __m256i own =
              _mm256_slli_epi64(_mm256_setr_epi64x(1, 2, 4, 8), static_cast<int>(shift));
          pruned = _mm256_cmpeq_epi64(_mm256_and_si256(bits, own), _mm256_setzero_si256());
        }
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(out) + i,
                            _mm256_or_si256(_mm256_andnot_si256(pruned, parts_[i]),
                                            _mm256_and_si256(pruned, splat(fill))));
      }
    }

   private:
    static constexpr std::size_t lanes = 32 / sizeof(Key);
    static constexpr std::size_t count = 64 / lanes;

    [[SECATEUR_AVX2]] static __m256i splat(Key value) {
      if constexpr (sizeof(Key) == 2) {
        return _mm256_set1_epi16(value);
      } else if constexpr (sizeof(Key) == 4) {
        return _mm256_set1_epi32(value);
      } else {
        return _mm256_set1_epi64x(value);
      }
    }

    [[SECATEUR_AVX2]] static __m256i whole(const void* data) {
      return _mm256_loadu_si256(static_cast<const __m256i*>(data));
    }

    [[SECATEUR_AVX2]] static __m256i sum(__m256i a, __m256i b) {
      return sizeof(Key) == 2   ? _mm256_add_epi16(a, b)
             : sizeof(Key) == 4 ? _mm256_add_epi32(a, b)
                                : _mm256_add_epi64(a, b);
    }

    [[SECATEUR_AVX2]] static __m256i greater(__m256i a, __m256i b) {
      if constexpr (sizeof(Key) == 2) {
        return _mm256_cmpgt_epi16(a, b);
      } else if constexpr (sizeof(Key) == 4) {
        return _mm256_cmpgt_epi32(a, b);
      } else {
        return _mm256_cmpgt_epi64(a, b);
      }
    }

    template <std::size_t Step>
    [[SECATEUR_AVX2]] std::uint64_t compare(const __m256i* others) const {
      __m256i flags[count];
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        flags[i] = greater(parts_[i], others[i * Step]);
      }
      if constexpr (sizeof(Key) == 8) {
        std::uint64_t bits = 0;
        SECATEUR_UNROLL
        for (std::size_t i = 0; i < count; ++i) {
          bits |= static_cast<std::uint64_t>(_mm256_movemask_pd(_mm256_castsi256_pd(flags[i])))
                  << (4 * i);
        }
        return bits;
      } else {
        return pack(flags) | pack(flags + count / 2) << 32U;
      }
    }

    /// One bit for each of 32 lanes. The packs work within 128-bit halves; the permute undoes that.
    [[SECATEUR_AVX2]] static std::uint64_t pack(const __m256i* flags) {
      __m256i bytes;
      if constexpr (sizeof(Key) == 2) {
        bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(flags[0], flags[1]), 0xd8);
      } else {
        bytes =
            _mm256_permutevar8x32_epi32(_mm256_packs_epi16(_mm256_packs_epi32(flags[0], flags[1]),
                                                           _mm256_packs_epi32(flags[2], flags[3])),
                                        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
      }
      return static_cast<std::uint32_t>(_mm256_movemask_epi8(bytes));
    }

    __m256i parts_[count] = {};
  };

  [[SECATEUR_AVX2]] static std::int64_t lowest_bit(std::uint64_t bits) {
    return static_cast<std::int64_t>(_tzcnt_u64(bits));
  }

  template <class Narrow>
  [[SECATEUR_AVX2]] static void widen(const std::byte* data, float* out) {
    SECATEUR_UNROLL
    for (std::size_t i = 0; i < 64; i += 8) {
      const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(data + 2 * i));
      if constexpr (std::same_as<Narrow, half>) {
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(narrow));
      } else {
        // Value j goes to the upper half of lane j; an index with its top bit set gives zero.
        const __m256i places = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1,
                                                 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
        _mm256_storeu_ps(out + i, _mm256_castsi256_ps(_mm256_shuffle_epi8(
                                      _mm256_broadcastsi128_si256(narrow), places)));
      }
    }
  }

  class sixteen {
   public:
    [[SECATEUR_AVX2]] void load(const float* data) {
      low_ = _mm256_loadu_ps(data);
      high_ = _mm256_loadu_ps(data + 8);
    }
    [[SECATEUR_AVX2]] void store(float* data) const {
      _mm256_storeu_ps(data, low_);
      _mm256_storeu_ps(data + 8, high_);
    }

    /// Each byte of a step's bits, as the offset of its row in a table. It has as many bits set.
    struct lookup {
      std::uint16_t low, high;
    };

    /// For 8 steps. Scalar code would spend more on these than on the product.
    [[SECATEUR_AVX2]] static void look_up(const std::uint16_t* bits, lookup* out) {
      const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bits));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out),
                          _mm256_slli_epi16(_mm256_cvtepu8_epi16(bytes), 5));
    }

    /// Moves `values` past those that it takes.
    template <class T>
    [[SECATEUR_AVX2]] void spread(const std::byte*& values, const lookup& bits,
                                  const byte_scale& scale) {
      low_ = eight<T>(values, bits.low, scale);
      high_ = eight<T>(values, bits.high, scale);
    }

    [[SECATEUR_AVX2]] void add_product(const sixteen& a, const sixteen& b) {
      low_ = _mm256_fmadd_ps(a.low_, b.low_, low_);
      high_ = _mm256_fmadd_ps(a.high_, b.high_, high_);
    }

   private:
    template <class T>
    [[SECATEUR_AVX2]] static __m256 eight(const std::byte*& next, std::uint64_t offset,
                                          [[maybe_unused]] const byte_scale& scale) {
      const std::byte* const values = next;
      const auto* const narrow = reinterpret_cast<const __m128i*>(values);
      const auto& table = spreads<std::conditional_t<std::same_as<T, bfloat16>, T, float>>;
      const __m256i places = _mm256_load_si256(
          reinterpret_cast<const __m256i*>(reinterpret_cast<const char*>(&table) + offset));
      // g++ would count 16 bits, and so wait for the count before, or else clear a register first.
      // Naming `places` puts this after their load, so that the offset needs no copy.
      asm("popcnt %0, %0" : "+r"(offset) : "x"(places) : "cc");
      next += offset * sizeof(T);
      __m256i wide = {};
      if constexpr (std::same_as<T, float>) {
        wide = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(values));
        asm("" : "+x"(wide));  // on Zen 3 a permutation from memory is slower than the two apart
      } else if constexpr (std::same_as<T, byte_code>) {
        // In the low bits of 2^23 a byte is a float already.
        wide = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(detail::load<long long>(values))) ^
               _mm256_set1_epi32(static_cast<int>(0x4b000000U | scale.flip));
        wide =
            _mm256_castps_si256((_mm256_castsi256_ps(wide) - (0x1p23F + scale.bias)) * scale.step);
      } else if constexpr (std::same_as<T, half>) {
        wide = _mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128(narrow)));
      } else {
        return _mm256_castsi256_ps(
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(narrow)), places));
      }
      // The permutation reads three bits of each place, and the sign clears lanes whose place is 0.
      return _mm256_castsi256_ps(
          _mm256_sign_epi32(_mm256_permutevar8x32_epi32(wide, places), places));
    }

    __m256 low_ = {};
    __m256 high_ = {};
  };

  using floats = float __attribute__((vector_size(32)));
  using doubles = double __attribute__((vector_size(32)));
  static constexpr int registers = 16;
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE

#endif
