#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "secateur/cpu/dispatch.hpp"
#include "secateur/cpu/threads/parallel.hpp"
#include "secateur/mask/multiply_job.hpp"

// A step spreads a row's next values over 16 lanes by 16 bits of its mask, and multiplies them into
// 16 running sums. Those are added up in one order at the end, so neither the threads nor the tiles
// change a result.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// A step reads 16 values however few it uses. The last ones are read from this padded copy.
template <class T>
struct padded_tail {
  explicit padded_tail(const bitmask_product<host>& product)
      : start(std::max<std::int64_t>(product.stored - product_step, 0)) {
    if (product.stored > 0) {
      std::memcpy(values, product.values + start * sizeof(T), (product.stored - start) * sizeof(T));
    }
  }

  std::int64_t start;
  std::byte values[2 * product_step * sizeof(T)] = {};
};

/// Whether the lanes are spread by a table, whose places are found for many steps at once.
template <class Lanes>
concept has_lookup = requires { typename Lanes::lookup; };

template <class Lanes, int Rows, std::int64_t Steps>
struct lookups {};

template <has_lookup Lanes, int Rows, std::int64_t Steps>
struct lookups<Lanes, Rows, Steps> {
  alignas(64) typename Lanes::lookup of[Rows][Steps];
};

/// `Rows` rows times `Batch` vectors. Past the last of either, a tile repeats it.
template <class Isa, class T, int Rows, int Batch>
class product_tile {
 public:
  SECATEUR_INLINE product_tile(const bitmask_product<host>& product, const padded_tail<T>& tail,
                               std::int64_t row, std::int64_t vector)
      : product_(product), tail_(tail), vector_(vector) {
    for (int r = 0; r < Rows; ++r) {
      rows_[r] = std::min(row + r, product.rows - 1);
      positions_[r] = product.offsets[rows_[r]];
      units_[r] = product.first_scale(rows_[r]);
    }
    for (int b = 0; b < Batch; ++b) {
      in_[b] = product.in + std::min(vector + b, product.batch - 1) * product.in_stride;
    }
  }

  SECATEUR_INLINE void run() {
    lanes sums[Rows][Batch];
    const std::int64_t steps = ceil_div(product_.columns, product_step);
    const std::int64_t scale_steps =
        product_.has_scales ? ceil_div(product_.columns_per_scale, product_step) : steps;
    std::int64_t bits_end = 0;
    std::int64_t scale_end = 0;
    for (std::int64_t step = 0; step < steps;) {
      if (step == bits_end) {
        fetch_bits(step);
        bits_end = std::min(steps, step + segment);
        look_up(bits_end - step);
      }
      if (step == scale_end) {
        fetch_scales();
        scale_end += scale_steps;
      }
      step = add_steps(sums, step, std::min(bits_end, scale_end));
    }
    alignas(64) float totals[Rows][Batch][product_step];
    SECATEUR_UNROLL
    for (int i = 0; i < Rows * Batch; ++i) {
      sums[i / Batch][i % Batch].store(totals[i / Batch][i % Batch]);
    }
    for (int b = 0; b < Batch && vector_ + b < product_.batch; ++b) {
      for (int r = 0; r < Rows && rows_[0] + r < product_.rows; ++r) {
        product_.put(vector_ + b, rows_[r], total_of(totals[r][b]));
      }
    }
  }

 private:
  using lanes = typename Isa::sixteen;
  static constexpr std::int64_t segment = 128;

  /// Hides the width from g++, whose 16-bit popcnt would wait for the count of the row before.
  SECATEUR_INLINE static std::uint64_t widened(std::uint64_t bits) {
#ifdef __GNUC__
    asm("" : "+r"(bits));
#endif
    return bits;
  }

  /// Rows need not start on a byte, so their bits are copied to where they do.
  SECATEUR_INLINE void fetch_bits(std::int64_t step) {
    const std::int64_t left = product_.columns - step * product_step;
    for (int r = 0; r < Rows; ++r) {
      const std::int64_t first = rows_[r] * product_.columns + step * product_step;
      const std::uint8_t* const bytes = product_.kept.data() + first / 8;
      prefetch<sizeof bits_[r]>(bytes, left > segment * product_step
                                           ? 2 * segment
                                           : (left + (Rows - 1) * product_.columns) / 8);
      if (first % 8 == 0 && first + segment * product_step <= product_.kept.size()) {
        std::memcpy(bits_[r], bytes, sizeof bits_[r]);
        if (left < segment * product_step) {
          bits_[r][left / product_step] &= low_bits(left % product_step);
        }
        continue;
      }
      for (std::int64_t at = 0; at < std::min(left, segment * product_step); at += 64) {
        store(bits_[r] + at / product_step, bits_between(product_.kept, first + at, first + left));
      }
    }
  }

  /// May go past the last step; those results are not used.
  SECATEUR_INLINE void look_up([[maybe_unused]] std::int64_t steps) {
    if constexpr (has_lookup<lanes>) {
      for (std::int64_t step = 0; step < steps; step += 8) {
        SECATEUR_UNROLL
        for (int r = 0; r < Rows; ++r) {
          lanes::look_up(bits_[r] + step, lookups_.of[r] + step);
        }
      }
    }
  }

  SECATEUR_INLINE void fetch_scales() {
    if constexpr (std::same_as<T, byte_code>) {
      for (int r = 0; r < Rows; ++r) {
        scales_[r] = product_.scale(units_[r]++);
      }
    }
  }

  /// Goes as far towards `last` as no row can read past the values, and returns where it stopped.
  SECATEUR_INLINE std::int64_t add_steps(lanes (&sums)[Rows][Batch], std::int64_t first,
                                         std::int64_t last) {
    const std::byte* starts[Rows];
    const std::byte* next[Rows];
    byte_scale scales[Rows];
    SECATEUR_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const std::int64_t safe = (product_.stored - positions_[r]) / product_step;
      starts[r] = safe > 0 ? product_.values + positions_[r] * sizeof(T)
                           : tail_.values + (positions_[r] - tail_.start) * sizeof(T);
      last = safe > 0 ? std::min(last, first + safe) : last;
      next[r] = starts[r];
      scales[r] = scales_[r];
    }
    const std::int64_t origin = first - first % segment;
    std::int64_t step = first;
    // With one vector there is so little arithmetic that a prefetch for every step would show.
    // Floats can take a line a step, though, and beside the work of a table it is worth it.
    constexpr int again = has_lookup<lanes> && sizeof(T) == 4 ? 512 : 0;
    for (; Batch == 1 && step + 1 < last; step += 2) {
      add_step<512>(sums, next, scales, step, origin);
      add_step<again>(sums, next, scales, step + 1, origin);
    }
    for (; step < last; ++step) {
      add_step<1024>(sums, next, scales, step, origin);
    }
    SECATEUR_UNROLL
    for (int r = 0; r < Rows; ++r) {
      positions_[r] += (next[r] - starts[r]) / std::int64_t{sizeof(T)};
    }
    return last;
  }

  /// Prefetches `Ahead` bytes ahead, unless that is 0. `origin` is the step at which `bits_` start.
  template <int Ahead>
  SECATEUR_INLINE void add_step(lanes (&sums)[Rows][Batch], const std::byte* (&next)[Rows],
                                const byte_scale (&scales)[Rows], std::int64_t step,
                                std::int64_t origin) const {
    lanes inputs[Batch];
    SECATEUR_UNROLL
    for (int b = 0; b < Batch; ++b) {
      inputs[b].load(in_[b] + step * product_step);
    }
    SECATEUR_UNROLL
    for (int r = 0; r < Rows; ++r) {
      if constexpr (Ahead > 0) {
        prefetch<1>(next[r], Ahead);
      }
      lanes weights;
      if constexpr (has_lookup<lanes>) {
        weights.template spread<T>(next[r], lookups_.of[r][step - origin], scales[r]);
      } else {
        const std::uint64_t bits = widened(bits_[r][step - origin]);
        weights.template spread<T>(next[r], static_cast<std::uint32_t>(bits), scales[r]);
        next[r] += std::popcount(bits) * sizeof(T);
      }
      SECATEUR_UNROLL
      for (int b = 0; b < Batch; ++b) {
        sums[r][b].add_product(weights, inputs[b]);
      }
    }
  }

  SECATEUR_INLINE static float total_of(const float* parts) {
    float quarters[4];
    for (int i = 0; i < 4; ++i) {
      quarters[i] = (parts[i] + parts[i + 8]) + (parts[i + 4] + parts[i + 12]);
    }
    return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
  }

  const bitmask_product<host>& product_;
  const padded_tail<T>& tail_;
  std::int64_t vector_;
  std::int64_t rows_[Rows];
  std::int64_t positions_[Rows];
  std::int64_t units_[Rows];
  const float* in_[Batch];
  byte_scale scales_[Rows];
  alignas(64) std::uint16_t bits_[Rows][segment];
  lookups<lanes, Rows, segment> lookups_;
};

template <class T>
void multiply_bitmask(cpu& ex, const bitmask_product<host>& product) {
  constexpr int band = 4;
  const padded_tail<T> tail(product);
  const work_split work(ex, ceil_div(product.rows, band),
                        band * product.columns * ceil_div(product.batch, 4));
  parallel_for(ex, work, [&](int, std::int64_t first, std::int64_t last) {
    dispatch(ex.instructions(), [&product, &tail, first, last]<class Isa>(Isa) {
      // As many sums as the registers hold.
      constexpr int width = sizeof(typename Isa::floats);
      constexpr int alone = width >= 32 ? band : 1;
      constexpr int batched = width == 64 ? band : 1;
      const std::int64_t end = std::min(last * band, product.rows);
      for (std::int64_t top = first * band; top < end; top += band) {
        for (std::int64_t vector = 0; vector < product.batch; vector += 4) {
          const bool single = vector + 1 == product.batch;
          for (std::int64_t row = top; row < std::min(top + band, end);
               row += single ? alone : batched) {
            if (single) {
              product_tile<Isa, T, alone, 1>(product, tail, row, vector).run();
            } else {
              product_tile<Isa, T, batched, 4>(product, tail, row, vector).run();
            }
          }
        }
      }
    });
  });
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
