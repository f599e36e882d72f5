#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "secateur/core/field.hpp"
#include "secateur/cpu/access/elements.hpp"
#include "secateur/cpu/access/strips.hpp"
#include "secateur/cpu/score/evaluate.hpp"
#include "secateur/cpu/simd/double_pairs.hpp"

// The one loop of every sum. It adds several lines to 64 sums while they stay in registers.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Compilers make a string instruction of a plain copy, which is slow to start.
template <class Isa>
SECATEUR_INLINE void copy_sums(const double* from, double* to) {
  using vector = typename Isa::doubles;
  SECATEUR_UNROLL
  for (std::size_t i = 0; i < 64; i += sizeof(vector) / sizeof(double)) {
    vector some;
    std::memcpy(&some, from + i, sizeof some);
    std::memcpy(to + i, &some, sizeof some);
  }
}

template <class Isa, class Term>
inline constexpr bool adds_pairs = double_pair<Isa>::lanes > 0 &&
                                   (std::is_same_v<Term, magnitude> || squares_product<Term>);

/// Adds `Lines` terms, `step` bytes apart, to each of one pair's worth of sums. Conversions and
/// additions share their ports, so a fused multiply-add takes the addition's place wherever its
/// product is exact.
template <class Isa, class T, class Term, int Lines, std::size_t Count>
SECATEUR_INLINE void add_pairs(double* sums, const double_pair<Isa>& ones,
                               const std::byte* const (&inputs)[Count], std::int64_t offset,
                               std::int64_t step) {
  constexpr bool magnitudes = std::is_same_v<Term, magnitude>;
  constexpr int half_way = double_pair<Isa>::lanes / 2;
  double_pair<Isa> total;
  std::memcpy(&total.low, sums, sizeof total.low);
  std::memcpy(&total.high, sums + half_way, sizeof total.high);
  SECATEUR_UNROLL
  for (int line = 0; line < Lines; ++line, offset += step) {
    double_pair<Isa> root;
    if constexpr (Count == 2 && std::is_same_v<T, half>) {
      root.multiply_halves(inputs[0] + offset, inputs[1] + offset);
    } else {
      root.template widen<T, magnitudes>(inputs[0] + offset);
      if constexpr (Count == 2) {
        double_pair<Isa> other;
        other.template widen<T, false>(inputs[1] + offset);
        root.low *= other.low;
        root.high *= other.high;
      }
    }
    if constexpr (Count * sizeof(T) <= 4) {
      total.add_product(root, magnitudes ? ones : root);
    } else {
      root.low *= root.low;
      root.high *= root.high;
      total.low += root.low;
      total.high += root.high;
    }
  }
  std::memcpy(sums, &total.low, sizeof total.low);
  std::memcpy(sums + half_way, &total.high, sizeof total.high);
}

template <class Isa, class T, class Term, std::size_t... I>
SECATEUR_INLINE void add_blocks(const Term& term, const std::byte* const* inputs, bit_reader kept,
                                line_group at, double* sums, std::index_sequence<I...> /*unused*/) {
  constexpr std::int64_t lanes = double_pair<Isa>::lanes;
  const std::byte* const data[] = {inputs[I]...};
  [[maybe_unused]] double_pair<Isa> ones;
  if constexpr (adds_pairs<Isa, Term>) {
    const volatile double one = 1;  // or the compiler would make an addition again
    ones.low = ones.high = typename Isa::doubles{} + double{one};
    constexpr int lines = line_streams / sizeof...(I);
    if (!kept && at.lines == lines && at.width > 64) {
      // Memory is fastest when each line has load instructions of its own for the hardware to
      // follow.
      for (std::int64_t column = 0; column < at.width; column += lanes) {
        const std::int64_t offset = (at.first + column) * width<T>;
        const std::int64_t step = at.step * width<T>;
        if (column * width<T> % 64 == 0) {
          const std::int64_t ahead = at.distance<T>(column);
          SECATEUR_UNROLL
          for (int line = 0; line < lines; ++line) {
            (prefetch<64>(data[I] + offset + line * step, ahead), ...);
          }
        }
        add_pairs<Isa, T, Term, lines>(sums + column, ones, data, offset, step);
      }
      return;
    }
  }
  const auto add = [&term](double& sum, auto... values) {
    const auto value = static_cast<double>(term(static_cast<double>(values)...));
    sum += value;
  };
  // Any other term may be costly, so it is spared the lanes past the end of a line.
  const std::int64_t in_blocks = adds_pairs<Isa, Term> ? at.width : at.width & -64;
  for (std::int64_t line = 0; line < at.lines && in_blocks < at.width; ++line) {
    for (std::int64_t column = in_blocks; column < at.width; ++column) {
      const std::int64_t index = at.first + line * at.step + column;
      const bool is_kept = !kept || kept[index];
      add(sums[column],
          (is_kept ? static_cast<real_of<T>>(load<T>(data[I] + index * width<T>)) : 0)...);
    }
  }
  for (std::int64_t column = 0; column < in_blocks; column += 64) {
    const std::int64_t ahead = at.distance<T>(column);
    alignas(64) double own[64];
    copy_sums<Isa>(sums + column, own);
    for (std::int64_t line = 0, index = at.first + column; line < at.lines;
         ++line, index += at.step) {
      const std::byte* blocks[] = {data[I] + index * width<T>...};
      (prefetch<64 * sizeof(T)>(blocks[I], ahead), ...);
      alignas(64) std::byte blended[sizeof...(I)][64 * sizeof(T)];
      if (kept) [[unlikely]] {
        const std::uint64_t bits = kept.word_at(index);
        (block_of<Isa, bits_of<T>>(blocks[I]).store_kept(blended[I], bits, 0), ...);
        ((blocks[I] = blended[I]), ...);
      }
      if constexpr (adds_pairs<Isa, Term>) {
        SECATEUR_UNROLL
        for (std::int64_t lane = 0; lane < 64; lane += lanes) {
          add_pairs<Isa, T, Term, 1>(own + lane, ones, blocks, lane * width<T>, 0);
        }
      } else {
        update_block(own, add, real_block<Isa, T>(blocks[I])...);
      }
    }
    copy_sums<Isa>(own, sums + column);
  }
}

/// Adds the terms of each line in turn to `sums`, one for each column, with pruned elements as +0.
/// It may read and write whole blocks of 64. The portable set must be given 16-bit types as floats.
template <class T, std::size_t Count, class Term>
void add_term_lines(instruction_set set, const Term& term, const std::byte* const (&inputs)[Count],
                    bit_reader kept, const line_group& at, double* sums) {
  const auto kernel = [&](auto isa) {
    add_blocks<decltype(isa), T>(term, inputs, kept, at, sums, std::make_index_sequence<Count>{});
  };
  if constexpr (std::is_same_v<T, double>) {
    portable::enter(kernel);  // weights are seldom double, so one loop serves
  } else {
    dispatch<sizeof(T) != 2>(set, kernel);
  }
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
