#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "secateur/cpu/dispatch.hpp"

// Transposes of elements and of bits. A stage zips the first half of some vectors with the second,
// and as many stages as there are halvings transpose them.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// The side of a square whose rows are one cache line long.
template <class Bits>
inline constexpr std::int64_t square_side = 64 / sizeof(Bits);

/// The same for rows of 16 bytes, which the vectors of every processor hold.
template <class Bits>
inline constexpr std::int64_t small_square_side = 16 / sizeof(Bits);

/// Loads as many vectors as 16 bytes hold elements, and transposes each 16 bytes of them.
template <class Bits, class Zipper, class Vector>
SECATEUR_INLINE void zip_rows(const std::byte* in, std::int64_t pitch, Vector* rows) {
  constexpr std::int64_t count = 16 / sizeof(Bits);
  SECATEUR_UNROLL
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(rows + i, in + i * pitch, sizeof(Vector));
  }
  SECATEUR_UNROLL
  for (std::int64_t stage = 1; stage < count; stage *= 2) {
    Vector zipped[count];
    SECATEUR_UNROLL
    for (std::int64_t i = 0; i < count / 2; ++i) {
      Zipper::template zip<Bits>(rows[i], rows[i + count / 2], zipped + 2 * i);
    }
    SECATEUR_UNROLL
    for (std::int64_t i = 0; i < count; ++i) {
      rows[i] = zipped[i];
    }
  }
}

/// For vectors of 16 bytes. Compilers see the shuffle in a list of lanes.
struct plain_zipper {
  template <class Bits, class Vector>
  SECATEUR_INLINE static void zip(Vector a, Vector b, Vector* out) {
    if constexpr (sizeof(Bits) == 2) {
      out[0] = Vector{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
      out[1] = Vector{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
    } else if constexpr (sizeof(Bits) == 4) {
      out[0] = Vector{a[0], b[0], a[1], b[1]};
      out[1] = Vector{a[2], b[2], a[3], b[3]};
    } else {
      out[0] = Vector{a[0], b[0]};
      out[1] = Vector{a[1], b[1]};
    }
  }
};

template <class Bits>
struct small_square_row {
#ifdef __GNUC__
  using type [[gnu::vector_size(16)]] = Bits;
#else
  using type = std::array<Bits, 16 / sizeof(Bits)>;
#endif
};

/// Transposes a small square of elements of 2, 4 or 8 bytes. Pitches are in bytes, and any
/// alignment will do.
template <class Bits>
SECATEUR_INLINE void transpose_small_square(const std::byte* in, std::int64_t in_pitch,
                                            std::byte* out, std::int64_t out_pitch) {
  typename small_square_row<Bits>::type rows[small_square_side<Bits>];
  zip_rows<Bits, plain_zipper>(in, in_pitch, rows);
  SECATEUR_UNROLL
  for (std::int64_t i = 0; i < small_square_side<Bits>; ++i) {
    std::memcpy(out + i * out_pitch, rows + i, 16);
  }
}

/// The same for a whole square.
template <class Bits, class Isa>
SECATEUR_INLINE void transpose_square(Isa /*isa*/, const std::byte* in, std::int64_t in_pitch,
                                      std::byte* out, std::int64_t out_pitch) {
  constexpr std::int64_t side = small_square_side<Bits>;
  for (std::int64_t part = 0; part < 16; ++part) {
    transpose_small_square<Bits>(in + part / 4 * side * in_pitch + part % 4 * 16, in_pitch,
                                 out + part % 4 * side * out_pitch + part / 4 * 16, out_pitch);
  }
}

#if defined(__GNUC__) && defined(__x86_64__) && !defined(SECATEUR_COMPILED)

struct x86_zipper {
  template <class Bits>
  [[SECATEUR_AVX2]] static void zip(const __m256i& a, const __m256i& b, __m256i* out) {
    constexpr std::size_t size = sizeof(Bits);
    out[0] = size == 2   ? _mm256_unpacklo_epi16(a, b)
             : size == 4 ? _mm256_unpacklo_epi32(a, b)
                         : _mm256_unpacklo_epi64(a, b);
    out[1] = size == 2   ? _mm256_unpackhi_epi16(a, b)
             : size == 4 ? _mm256_unpackhi_epi32(a, b)
                         : _mm256_unpackhi_epi64(a, b);
  }

  template <class Bits>
  [[SECATEUR_AVX512]] static void zip(const __m512i& a, const __m512i& b, __m512i* out) {
    constexpr std::size_t size = sizeof(Bits);
    out[0] = size == 2   ? _mm512_unpacklo_epi16(a, b)
             : size == 4 ? _mm512_maskz_unpacklo_epi32(0xffff, a, b)
                         : _mm512_maskz_unpacklo_epi64(0xff, a, b);
    out[1] = size == 2   ? _mm512_unpackhi_epi16(a, b)
             : size == 4 ? _mm512_maskz_unpackhi_epi32(0xffff, a, b)
                         : _mm512_maskz_unpackhi_epi64(0xff, a, b);
  }

  /// The same for whole quarters.
  [[SECATEUR_AVX512]] static void zip_quarters(const __m512i& a, const __m512i& b, __m512i* out) {
    out[0] = _mm512_permutex2var_epi64(a, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), b);
    out[1] = _mm512_permutex2var_epi64(a, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), b);
  }
};

template <class Bits>
[[SECATEUR_AVX2]] void transpose_square(avx2 /*isa*/, const std::byte* in, std::int64_t in_pitch,
                                        std::byte* out, std::int64_t out_pitch) {
  constexpr std::int64_t count = 16 / sizeof(Bits);
  for (std::int64_t corner = 0; corner < 4; ++corner) {
    const std::byte* const from = in + corner / 2 * 2 * count * in_pitch + corner % 2 * 32;
    std::byte* const to = out + corner % 2 * 2 * count * out_pitch + corner / 2 * 32;
    __m256i upper[count];
    __m256i lower[count];
    zip_rows<Bits, x86_zipper>(from, in_pitch, upper);
    zip_rows<Bits, x86_zipper>(from + count * in_pitch, in_pitch, lower);
    SECATEUR_UNROLL
    for (std::int64_t i = 0; i < count; ++i) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i * out_pitch),
                          _mm256_permute2x128_si256(upper[i], lower[i], 0x20));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + (count + i) * out_pitch),
                          _mm256_permute2x128_si256(upper[i], lower[i], 0x31));
    }
  }
}

template <class Bits>
[[SECATEUR_AVX512]] void transpose_square(avx512 /*isa*/, const std::byte* in,
                                          std::int64_t in_pitch, std::byte* out,
                                          std::int64_t out_pitch) {
  constexpr std::int64_t count = 16 / sizeof(Bits);
  __m512i bands[4][count];
  SECATEUR_UNROLL
  for (std::int64_t band = 0; band < 4; ++band) {
    zip_rows<Bits, x86_zipper>(in + band * count * in_pitch, in_pitch, bands[band]);
  }
  SECATEUR_UNROLL
  for (std::int64_t i = 0; i < count; ++i) {
    __m512i once[4];
    __m512i twice[4];
    x86_zipper::zip_quarters(bands[0][i], bands[2][i], once);
    x86_zipper::zip_quarters(bands[1][i], bands[3][i], once + 2);
    x86_zipper::zip_quarters(once[0], once[2], twice);
    x86_zipper::zip_quarters(once[1], once[3], twice + 2);
    SECATEUR_UNROLL
    for (std::int64_t quarter = 0; quarter < 4; ++quarter) {
      _mm512_storeu_si512(out + (quarter * count + i) * out_pitch, twice[quarter]);
    }
  }
}

#endif

/// One register's worth of words.
template <class Isa>
struct word_lanes {
#ifdef __GNUC__
  using type [[gnu::vector_size(sizeof(typename Isa::doubles))]] = std::uint64_t;
#else
  using type = std::uint64_t;
#endif
};

/// Three of the six stages of transposing bits, on eight rows that are `Step` apart.
template <class Isa, int Step>
SECATEUR_INLINE void swap_bits(std::uint64_t* words, std::int64_t pitch) {
  typename word_lanes<Isa>::type rows[8];
  SECATEUR_UNROLL
  for (std::int64_t i = 0; i < 8; ++i) {
    std::memcpy(rows + i, words + i * Step * pitch, sizeof *rows);
  }
  SECATEUR_UNROLL
  for (int half = 1; half < 8; half *= 2) {
    const int shift = half * Step;
    const std::uint64_t low = ~std::uint64_t{0} / ((std::uint64_t{1} << shift) + 1);
    SECATEUR_UNROLL
    for (int i = 0; i < 8; ++i) {
      if ((i & half) == 0) {
        const auto swapped = (rows[i] >> shift ^ rows[i + half]) & low;
        rows[i] ^= swapped << shift;
        rows[i + half] ^= swapped;
      }
    }
  }
  SECATEUR_UNROLL
  for (std::int64_t i = 0; i < 8; ++i) {
    std::memcpy(words + i * Step * pitch, rows + i, sizeof *rows);
  }
}

/// Transposes eight squares of 64 x 64 bits in place. Row r of square s is `words[r * pitch + s]`.
template <class Isa>
SECATEUR_INLINE void transpose_bits(Isa /*isa*/, std::uint64_t* words, std::int64_t pitch) {
  for (std::size_t square = 0; square < 8; square += sizeof(typename word_lanes<Isa>::type) / 8) {
    for (std::int64_t row = 0; row < 8; ++row) {
      swap_bits<Isa, 1>(words + square + 8 * row * pitch, pitch);
    }
    for (std::int64_t row = 0; row < 8; ++row) {
      swap_bits<Isa, 8>(words + square + row * pitch, pitch);
    }
  }
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
