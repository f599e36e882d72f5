#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

#include "secateur/core/range.hpp"
#include "secateur/cpu/access/blocks.hpp"
#include "secateur/cpu/access/strips.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Calls `visit(source, column, count)` for each piece of up to a tile of each line of a strip.
template <class Visitor>
void for_each_piece(const masked_input<host>& in, const strip_layout& layout, const strip& units,
                    const Visitor& visit) {
  tile_reader reader(in.values, kept_of(in));
  const std::int64_t line_bytes = layout.line_step() * size_of(in.values.dtype());
  const std::int64_t ahead = units.lines > 1 && units.width <= tile_size
                                 ? std::max(line_bytes, stream_distance / line_bytes * line_bytes)
                                 : stream_distance;
  for (std::int64_t line = 0; line < units.lines; ++line) {
    const std::int64_t start = layout.line_start(units, line);
    for (std::int64_t column = 0; column < units.width; column += tile_size) {
      const std::int64_t count = std::min(tile_size, units.width - column);
      visit(reader.read(start + column, count, ahead), column, count);
    }
  }
}

/// A block as floats, with NaN for what is pruned or lies past `count`. Adds those to `ignored`.
template <class Isa>
SECATEUR_INLINE const std::byte* load_observed(const block_source& source, std::int64_t index,
                                               std::int64_t count, float* buffer,
                                               std::int64_t& ignored) {
  std::uint64_t kept = ~std::uint64_t{0};
  if (source.kept || count - index < 64) {
    kept = kept_at(source, index) & low_bits(count - index);
    ignored += std::popcount(~kept);
  }
  return load_block<Isa, float>(source, index, kept, bit_cast<float>(0x7fc00000), buffer);
}

/// The lowest and highest value in each column.
struct range_columns {
  alignas(64) float lows[tile_size];
  alignas(64) float highs[tile_size];
};

/// Element i goes to column i, or to column i % 64 if `fold`. If `fresh`, the columns start empty.
/// Returns how many elements are not finite.
template <class Isa>
SECATEUR_INLINE std::int64_t range_blocks(block_source source, std::int64_t count, bool fold,
                                          bool fresh, range_columns& columns) {
  alignas(64) std::int32_t skipped[64] = {};
  std::int64_t ignored = 0;
  for (std::int64_t i = 0; i < count; i += 64) {
    alignas(64) float buffer[64];
    const std::byte* const values = load_observed<Isa>(source, i, count, buffer, ignored);
    float* const lows = columns.lows + (fold ? 0 : i);
    float* const highs = columns.highs + (fold ? 0 : i);
    if (fresh && (i == 0 || !fold)) {
      SECATEUR_INDEPENDENT
      for (std::int64_t lane = 0; lane < 64; ++lane) {
        lows[lane] = value_range{}.low;
        highs[lane] = value_range{}.high;
      }
    }
    SECATEUR_INDEPENDENT
    for (std::int64_t lane = 0; lane < 64; ++lane) {
      // All bits set is a NaN, which no comparison takes.
      const auto bits = load<std::int32_t>(values + lane * 4);
      const std::int32_t skip = (0x7f7fffff - (bits & 0x7fffffff)) >> 31;
      const auto value = bit_cast<float>(bits | skip);
      skipped[lane] -= skip;
      lows[lane] = at_most(lows[lane], value);
      highs[lane] = at_least(highs[lane], value);
    }
  }
  std::int32_t total = 0;
  for (const std::int32_t count_in_lane : skipped) {
    total += count_in_lane;
  }
  return total - ignored;
}

/// Joins the columns in pairs for as long as no pair spans two runs, and then one by one.
template <class Isa>
SECATEUR_INLINE void join_columns(range_columns& columns, std::int64_t count, std::int64_t run,
                                  value_range* out) {
  for (; run % 2 == 0; run /= 2, count = (count + 1) / 2) {
    const std::int64_t padded = (count + 31) & ~31;
    std::fill(columns.lows + count, columns.lows + padded, value_range{}.low);
    std::fill(columns.highs + count, columns.highs + padded, value_range{}.high);
    for (std::int64_t i = 0; i < padded; i += 32) {
      float lows[16];
      float highs[16];
      for (std::int64_t lane = 0; lane < 16; ++lane) {
        lows[lane] = at_most(columns.lows[i + 2 * lane], columns.lows[i + 2 * lane + 1]);
        highs[lane] = at_least(columns.highs[i + 2 * lane], columns.highs[i + 2 * lane + 1]);
      }
      std::memcpy(columns.lows + i / 2, lows, sizeof lows);
      std::memcpy(columns.highs + i / 2, highs, sizeof highs);
    }
  }
  for (std::int64_t column = 0; column < count;) {
    value_range range;
    for (const std::int64_t end = std::min(count, column + run); column < end; ++column) {
      range = range.joined({columns.lows[column], columns.highs[column]});
    }
    *out = out->joined({range.low + 0.0F, range.high + 0.0F});
    ++out;
  }
}

/// The range of 64 or more stored numbers, from their bits, which order as magnitudes do on each
/// side of zero. If any of them is not finite, neither is one of its ends.
template <class T>
SECATEUR_INLINE value_range range_from_bits(const std::byte* data, std::int64_t count) {
  using signed_bits = bits_of<T>;
  using unsigned_bits = std::make_unsigned_t<signed_bits>;
  auto signed_max = load<signed_bits>(data);
  auto unsigned_max = load<unsigned_bits>(data);
  auto unsigned_min = unsigned_max;
  const auto take = [&](const std::byte* from, std::uint32_t blocks) {
    for (std::size_t i = 0; i < std::size_t{blocks} * 64; ++i) {
      const auto bits = load<unsigned_bits>(from + i * sizeof(T));
      signed_max = at_least(signed_max, static_cast<signed_bits>(bits));
      unsigned_max = at_least(unsigned_max, bits);
      unsigned_min = at_most(unsigned_min, bits);
    }
  };
  take(data, static_cast<std::uint32_t>(count / 64));
  if (count % 64 != 0) {
    take(data + (count - 64) * width<T>, 1);
  }
  return {
      bit_cast<T>(static_cast<signed_bits>(unsigned_max) < 0 ? unsigned_max : unsigned_min) + 0.0F,
      (signed_max < 0 ? bit_cast<T>(unsigned_min) : bit_cast<T>(signed_max)) + 0.0F};
}

/// Joins an unmasked piece into `ranges`, one for every `run` elements. Returns false, perhaps part
/// of the way through, if it needs the care of `range_blocks`.
template <class T>
SECATEUR_INLINE bool join_runs(block_source source, std::int64_t count, std::int64_t run,
                               value_range* ranges) {
  constexpr std::int64_t step = 1024 / width<T>;
  for (std::int64_t start = 0; start < count; start += run, ++ranges) {
    const std::int64_t end = std::min(count, start + run);
    if (end - start < 64) {
      return false;
    }
    for (std::int64_t next = start; next < end; next += step) {
      const std::int64_t first = std::min(next, end - 64);
      const std::int64_t length = std::min(step, end - first);
      for (std::int64_t i = 0; i < length; i += 64) {
        prefetch<64 * sizeof(T)>(source.data + (first + i) * width<T>, source.ahead);
      }
      const value_range own = range_from_bits<T>(source.data + first * width<T>, length);
      if (!is_finite(own.low) || !is_finite(own.high)) {
        return false;
      }
      *ranges = ranges->joined(own);
    }
  }
  return true;
}

template <class Isa>
SECATEUR_INLINE bool join_runs_of_any_type(block_source source, std::int64_t count,
                                           std::int64_t run, value_range* ranges) {
  return source.type == dtype::float32    ? join_runs<float>(source, count, run, ranges)
         : source.type == dtype::bfloat16 ? join_runs<bfloat16>(source, count, run, ranges)
                                          : join_runs<half>(source, count, run, ranges);
}

/// Returns how many unpruned elements are not finite.
template <class Input>
std::int64_t find_unit_ranges(cpu& ex, const Input& in, const tiling& units, value_range* out) {
  const std::int64_t run = strip_layout(units).run();
  const bool fold = run > 512 || (run >= 64 && run % 16 != 0);
  const bool by_bits = run >= 64 && in.kept == nullptr && in.values.dtype() != dtype::float64;
  const strip_plan plan(units, fold ? 1 : tile_size / run);
  scratch_scope scratch(ex);
  auto* const later_parts = scratch.take<value_range>((plan.parts - 1) * plan.units);
  std::atomic<std::int64_t> non_finite = 0;
  parallel_for(ex, plan.work(ex), [&](int, std::int64_t first, std::int64_t last) {
    std::int64_t found = 0;
    plan.for_each_strip(first, last, [&](std::int64_t part, const strip& some) {
      value_range* const ranges =
          (part == 0 ? out : later_parts + (part - 1) * plan.units) + some.first_unit;
      std::fill_n(ranges, some.units, value_range{});
      range_columns columns;
      bool fresh = true;
      for_each_piece(
          in, plan.layout, some, [&](const block_source& source, std::int64_t, std::int64_t count) {
            if (by_bits && dispatch(ex.instructions(), [&](auto isa) {
                  return join_runs_of_any_type<decltype(isa)>(source, count, run, ranges);
                })) {
              return;
            }
            found += dispatch(ex.instructions(), [&](auto isa) {
              return range_blocks<decltype(isa)>(source, count, fold, fresh, columns);
            });
            fresh = false;
          });
      if (!fresh) {
        dispatch(ex.instructions(), [&](auto isa) {
          join_columns<decltype(isa)>(columns, fold ? 64 : some.width, fold ? 64 : run, ranges);
        });
      }
    });
    non_finite += found;
  });
  for (std::int64_t i = 0; i < (plan.parts - 1) * plan.units; ++i) {
    out[i % plan.units] = out[i % plan.units].joined(later_parts[i]);
  }
  return non_finite;
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
