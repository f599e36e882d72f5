#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "secateur/cpu/access/bits.hpp"
#include "secateur/cpu/simd/transposes.hpp"

// Turns the columns of part of a mask into runs of bits.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Part of a mask: `columns` bits from each of `rows` places that are `step` bits apart.
struct bit_matrix {
  bit_reader bits;
  std::int64_t first;
  std::int64_t step;
  std::int64_t rows;
  std::int64_t columns;
};

/// Takes 512 rows at a time as eight squares, one in each lane of a vector.
template <class Isa>
SECATEUR_INLINE void copy_wide_columns(Isa isa, bit_matrix in, std::uint64_t* out,
                                       std::int64_t pitch) {
  alignas(64) std::uint64_t squares[64 * 8] = {};
  for (std::int64_t row = 0; row < in.rows; row += 512) {
    const std::int64_t rows = std::min<std::int64_t>(512, in.rows - row);
    for (std::int64_t column = 0; column < in.columns; column += 64) {
      for (std::int64_t square = 0; square * 64 < rows; ++square) {
        in.bits.copy_spaced_words(in.first + (row + square * 64) * in.step + column, in.step,
                                  std::min<std::int64_t>(64, rows - square * 64), squares + square,
                                  8);
      }
      const std::int64_t columns = std::min<std::int64_t>(64, in.columns - column);
      transpose_bits(isa, squares, 8);
      for (std::int64_t i = 0; i < columns; ++i) {
        std::memcpy(out + (column + i) * pitch + row / 64, squares + i * 8, 64);
      }
    }
  }
}

#if defined(__GNUC__) && defined(__x86_64__) && !defined(SECATEUR_COMPILED)

/// For a step of up to 16, where eight rows lie within 16 bytes and always at the same places. A
/// shuffle gives each row a lane, and a product moves nine of its bits to the top. It reads 16
/// bytes from the start of each eighth row, up to a whole number of 32 rows.
[[SECATEUR_AVX2]] inline void copy_narrow_columns(const bit_matrix& matrix, std::uint64_t* out,
                                                  std::int64_t pitch) {
  const std::int64_t step = matrix.step;
  const std::int64_t rows = matrix.rows;
  for (std::int64_t column = 0; column < matrix.columns; column += 9) {
    const std::int64_t columns = std::min<std::int64_t>(9, matrix.columns - column);
    alignas(16) std::uint16_t patterns[2][8];
    for (std::int64_t i = 0; i < 8; ++i) {
      const std::int64_t start = (matrix.first + column) % 8 + i * step;
      patterns[0][i] = static_cast<std::uint16_t>(start / 8 * 0x0101 + 0x0100);
      patterns[1][i] = static_cast<std::uint16_t>(1U << (16 - columns - start % 8));
    }
    const auto* const both = reinterpret_cast<const __m128i*>(patterns);
    const __m256i places = _mm256_broadcastsi128_si256(_mm_load_si128(both));
    const __m256i factors = _mm256_broadcastsi128_si256(_mm_load_si128(both + 1));
    const std::uint8_t* in = matrix.bits.byte_of(matrix.first + column);
    for (std::int64_t row = 0; row < rows; row += 32, in += 4 * step) {
      prefetch<64>(in, stream_distance / 2);
      __m256i lanes[2];
      SECATEUR_UNROLL
      for (std::int64_t i = 0; i < 2; ++i) {
        const __m256i bytes =
            _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(in + (i + 2) * step),
                                reinterpret_cast<const __m128i*>(in + i * step));
        lanes[i] = _mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, places), factors);
      }
      std::byte* const target = reinterpret_cast<std::byte*>(out + column * pitch) + row / 8;
      for (std::int64_t at = (columns - 1) * pitch * 8; at >= 0; at -= pitch * 8) {
        store(target + at, _mm256_movemask_epi8(_mm256_packs_epi16(lanes[0], lanes[1])));
        lanes[0] = _mm256_add_epi16(lanes[0], lanes[0]);
        lanes[1] = _mm256_add_epi16(lanes[1], lanes[1]);
      }
    }
  }
}

#endif

/// Column j becomes the bits from `out + j * pitch` on. Each needs room for a whole number of 512
/// rows, and what follows its last bit is unspecified.
inline void copy_bit_columns(instruction_set set, const bit_matrix& in, std::uint64_t* out,
                             std::int64_t pitch) {
#if defined(__GNUC__) && defined(__x86_64__) && !defined(SECATEUR_COMPILED)
  if (set != instruction_set::portable && in.step <= 16 &&
      in.bits.holds(in.first + (in.rows + 32) * in.step + 128)) {
    return copy_narrow_columns(in, out, pitch);
  }
#endif
  dispatch(set, [&](auto isa) { copy_wide_columns(isa, in, out, pitch); });
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
