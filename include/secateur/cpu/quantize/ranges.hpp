#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

#include "secateur/core/range.hpp"
#include "secateur/cpu/access/blocks.hpp"
#include "secateur/cpu/access/strips.hpp"
#include "secateur/cpu/quantize/extremes.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Calls `visit(source, column, count)` for each piece of up to a tile of each line of a strip.
template <class Visitor>
void for_each_piece(const masked_input<host>& in, const strip_layout& layout, const strip& units,
                    const Visitor& visit) {
  tile_reader reader(in.values, kept_of(in));
  const std::int64_t ahead = distance_in(layout, units, size_of(in.values.dtype()));
  for (std::int64_t line = 0; line < units.lines; ++line) {
    const std::int64_t start = layout.line_start(units, line);
    for (std::int64_t column = 0; column < units.width; column += tile_size) {
      const std::int64_t count = std::min(tile_size, units.width - column);
      visit(reader.read(start + column, count, ahead), column, count);
    }
  }
}

inline constexpr float not_a_number = bit_cast<float>(0x7fc00000);

/// A block as floats, with `fill` for what is pruned or lies past `count`. Adds those to `ignored`.
template <class Isa>
SECATEUR_INLINE const std::byte* load_observed(const block_source& source, std::int64_t index,
                                               std::int64_t count, float* buffer,
                                               std::int64_t& ignored, float fill = not_a_number) {
  std::uint64_t kept = ~std::uint64_t{0};
  if (source.kept || count - index < 64) {
    kept = kept_at(source, index) & low_bits(count - index);
    ignored += std::popcount(~kept);
  }
  return load_block<Isa, float>(source, index, kept, fill, buffer);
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

inline std::int64_t fill_columns(instruction_set set, const block_source& source,
                                 std::int64_t count, bool fold, bool fresh,
                                 range_columns& columns) {
  return dispatch(set, [&](auto isa) {
    return range_blocks<decltype(isa)>(source, count, fold, fresh, columns);
  });
}

/// Joins the columns in pairs for as long as no pair spans two runs, and then one by one.
SECATEUR_INLINE void join_pairs(range_columns& columns, std::int64_t count, std::int64_t run,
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

inline void join_columns(instruction_set set, range_columns& columns, std::int64_t count,
                         std::int64_t run, value_range* out) {
  dispatch(set, [&](auto /*isa*/) { join_pairs(columns, count, run, out); });
}

/// Calls `visit` with the integer that is as wide as a type of 16 or 32 bits.
template <class Visitor>
bool visit_bits(dtype type, const Visitor& visit) {
  return type == dtype::float32 ? visit(std::int32_t{}) : visit(std::int16_t{});
}

/// The range of one piece. Adds to `non_finite` how many of its elements are not.
inline value_range range_of_piece(instruction_set set, block_source source, std::int64_t count,
                                  std::int64_t& non_finite) {
  value_range range;
  source.ahead = 0;
  const auto by_bits = [&]<class Bits>(Bits /*unused*/) {
    return join_runs<Bits>(set, source, count, count, true, &range);
  };
  if (source.type == dtype::float64 || !visit_bits(source.type, by_bits)) {
    range = {};
    range_columns columns;
    non_finite += fill_columns(set, source, count, true, true, columns);
    join_columns(set, columns, 64, 64, &range);
  }
  return range;
}

/// The ranges of a strip of any width, whatever it holds. Returns how many elements are not finite.
inline std::int64_t find_with_care(instruction_set set, const masked_input<host>& in,
                                   const strip_layout& layout, const strip& units,
                                   value_range* ranges) {
  const std::int64_t run = layout.run();
  const bool fold = run > 512 || (run >= 64 && run % 16 != 0);
  const std::int64_t most = fold ? 1 : tile_size / run;
  std::fill_n(ranges, units.units, value_range{});
  std::int64_t found = 0;
  for (std::int64_t unit = 0; unit < units.units; unit += most) {
    strip some = units;
    some.first_element += unit * run;
    some.width = std::min(most * run, units.width - unit * run);
    range_columns columns;
    bool fresh = true;
    for_each_piece(in, layout, some,
                   [&](const block_source& source, std::int64_t, std::int64_t count) {
                     found += fill_columns(set, source, count, fold, fresh, columns);
                     fresh = false;
                   });
    join_columns(set, columns, fold ? 64 : some.width, fold ? 64 : run, ranges + unit);
  }
  return found;
}

/// Returns how many unpruned elements are not finite.
template <class Input>
std::int64_t find_unit_ranges(cpu& ex, const Input& in, const tiling& units, value_range* out) {
  const std::int64_t run = strip_layout(units).run();
  strip_plan plan(units, std::max<std::int64_t>(tile_size / run, 1));
  if (in.values.is_contiguous()) {
    plan.widen(ex);
  }
  // Short runs have three extremes for each column, which pays only over several lines.
  const bool by_columns =
      run < 64 && plan.unit_size >= (run == 1 ? 4 : 16 * run) && in.values.is_contiguous();
  const bool by_runs = run >= 64 || (run * size_of(in.values.dtype()) % 64 == 0 &&
                                     in.kept == nullptr && in.values.is_contiguous());
  const bool by_bits = (by_runs || by_columns) && in.values.dtype() != dtype::float64;
  const std::int64_t room = by_columns ? 3 * plan.padded_width() * size_of(in.values.dtype()) : 0;
  const work_split work = plan.work(ex);
  scratch_scope scratch(ex);
  auto* const columns = scratch.take<std::byte>(work.workers * room);
  auto* const later_parts = scratch.take<value_range>((plan.parts - 1) * plan.units);
  std::atomic<std::int64_t> non_finite = 0;
  parallel_for(ex, work, [&](int worker, std::int64_t first, std::int64_t last) {
    const instruction_set set = ex.instructions();
    plan.for_each_strip(first, last, [&](std::int64_t part, const strip& some) {
      value_range* const ranges =
          (part == 0 ? out : later_parts + (part - 1) * plan.units) + some.first_unit;
      const auto find_by_bits = [&]<class Bits>(Bits /*unused*/) {
        return by_columns ? find_in_columns<Bits>(set, in, plan.layout, some,
                                                  columns + worker * room, ranges)
                          : find_in_runs<Bits>(set, in, plan.layout, some, ranges);
      };
      if (some.lines == 0) {
        std::fill_n(ranges, some.units, value_range{});
      } else if (!by_bits || !visit_bits(in.values.dtype(), find_by_bits)) {
        non_finite += find_with_care(set, in, plan.layout, some, ranges);
      }
    });
  });
  const work_split joining(ex, plan.parts > 1 ? plan.units : 0, 8 * plan.parts);
  parallel_for(ex, joining, [&](int, std::int64_t first, std::int64_t last) {
    for (std::int64_t part = 1; part < plan.parts; ++part) {
      std::transform(out + first, out + last, later_parts + (part - 1) * plan.units + first,
                     out + first, [](value_range a, value_range b) { return a.joined(b); });
    }
  });
  return non_finite;
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
