#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "secateur/cpu/access/strips.hpp"
#include "secateur/cpu/score/evaluate.hpp"
#include "secateur/cpu/score/term_lines.hpp"

// Sums over units. The order of the additions follows from the shape and the unit alone, so the
// instruction set, the threads and the strides cannot change a bit.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// A summed_field with its functors erased, so that the loops below are built once.
struct term_source {
  const void* field;
  const tiling* units;
  bit_reader kept;
  std::int64_t longest;  ///< The most elements that one call of `add` takes.
  /// sums[fold ? i % 64 : i] += term(first + i). The next call starts `ahead` elements on,
  /// or 0 if it simply continues.
  void (*add)(instruction_set set, const term_source& self, std::int64_t first, std::int64_t count,
              double* sums, bool fold, std::int64_t ahead);
  double (*finish)(double sum);
  /// Set if the elements can be read where they lie. As `add_term_lines`.
  void (*add_lines)(instruction_set set, const term_source& self, const line_group& at,
                    double* sums) = nullptr;
  std::int64_t group = 1;  ///< How many lines of a matrix are best read side by side.
};

template <class T, class Field>
void add_terms(instruction_set set, const term_source& source, std::int64_t first,
               std::int64_t count, double* sums, bool fold, std::int64_t /*ahead*/) {
  const auto& field = *static_cast<const Field*>(source.field);
  operand_tiles<T, decltype(field.inputs)> tiles(set, field.inputs, source.kept, first, count);
  const std::int64_t whole = count / 64 * 64;
  add_term_lines<T>(set, field.term, tiles.data, {},
                    {0, fold ? 64 : whole, fold ? whole / 64 : 1, 64, tile_size}, sums);
  if (whole < count) {
    tiles.keep_last_block(whole, count);
    sums += fold ? 0 : whole;
    alignas(64) double before[64];
    copy_sums<portable>(sums, before);
    add_term_lines<T>(set, field.term, tiles.data, {}, {0, count - whole, 1, 0, 0}, sums);
    std::copy(before + (count - whole), before + 64, sums + (count - whole));
  }
}

template <class T, class Field>
void add_lines_in_place(instruction_set set, const term_source& source, const line_group& at,
                        double* sums) {
  const auto& field = *static_cast<const Field*>(source.field);
  const std::byte* data[decltype(field.inputs)::count];
  std::transform(std::begin(field.inputs.views), std::end(field.inputs.views), data,
                 [](const any_view<host>& view) { return view.data(); });
  add_term_lines<T>(set, field.term, data, source.kept, at, sums);
}

template <class Operands, class Term, class Finish>
term_source terms_of(instruction_set set, const summed_field<Operands, Term, Finish>& field,
                     bit_reader kept) {
  using form = summed_field<Operands, Term, Finish>;
  term_source terms{&field,    &field.units, kept,
                    tile_size, nullptr,      [](double sum) { return Finish{}(sum); }};
  const auto read_as = [&]<class T>(T /*unused*/) {
    terms.add = &add_terms<T, form>;
    if (std::all_of(std::begin(field.inputs.views), std::end(field.inputs.views),
                    [](const any_view<host>& view) {
                      return view.is_contiguous() && view.dtype() == dtype_of<T>;
                    })) {
      terms.add_lines = &add_lines_in_place<T, form>;
      terms.group = ceil_div(line_streams, std::int64_t{Operands::count});
    }
  };
  visit_dtype<typename Operands::element_type>(field.inputs.element(), [&]<class T>(T /*unused*/) {
    set == instruction_set::portable ? read_as(real_of<T>{}) : read_as(T{});
  });
  return terms;
}

/// Whether `add_lines` exists, and would stay inside the tensor.
inline bool lies_in_place(const term_source& terms, std::int64_t size, const line_group& at) {
  return terms.add_lines != nullptr &&
         at.first + (at.lines - 1) * at.step + round_up(at.width, 64) <= size;
}

/// Adds elements of one line a tile at a time. The arguments are those of `add`.
inline void add_tiles(instruction_set set, const term_source& terms, std::int64_t first,
                      std::int64_t count, double* sums, bool fold, std::int64_t ahead) {
  for (std::int64_t i = 0; i < count; i += terms.longest) {
    terms.add(set, terms, first + i, std::min(terms.longest, count - i), fold ? sums : sums + i,
              fold, count > terms.longest ? 0 : ahead);
  }
}

/// From this length on, a run is summed along itself; shorter runs are summed across lines.
inline constexpr std::int64_t long_run = 64;

/// Element i of a line goes to lane i mod 64, and the lanes are then added in a fixed tree.
template <class Isa>
SECATEUR_INLINE double sum_along(instruction_set set, const term_source& terms,
                                 const strip_layout& layout, const strip& unit) {
  alignas(64) double sums[64];
  SECATEUR_UNROLL
  for (std::size_t i = 0; i < 64; i += sizeof(typename Isa::doubles) / sizeof(double)) {
    const typename Isa::doubles zeros = {};
    std::memcpy(sums + i, &zeros, sizeof zeros);
  }
  const std::int64_t ahead = unit.lines > 1 && unit.width < tile_size ? layout.line_step() : 0;
  const std::int64_t whole = unit.width / 64 * 64;
  for (std::int64_t line = 0; line < unit.lines; ++line) {
    const std::int64_t start = layout.line_start(unit, line);
    const line_group blocks{start, 64, whole / 64, 64, ahead == 0 ? stream_distance / 2 : ahead};
    const line_group tail{start + whole, unit.width - whole, 1, 0, blocks.ahead};
    const std::int64_t done = terms.add_lines != nullptr ? whole : 0;
    if (done > 0) {
      terms.add_lines(set, terms, blocks, sums);
    }
    if (tail.width > 0 && lies_in_place(terms, layout.size(), tail)) {
      alignas(64) double all[64];
      copy_sums<Isa>(sums, all);
      terms.add_lines(set, terms, tail, all);
      SECATEUR_INDEPENDENT
      for (std::int64_t lane = 0; lane < 64; ++lane) {
        const std::int64_t taken = -std::int64_t{lane < tail.width};
        store(sums + lane, (load<std::int64_t>(all + lane) & taken) |
                               (load<std::int64_t>(sums + lane) & ~taken));
      }
    } else {
      add_tiles(set, terms, start + done, unit.width - done, sums, true, ahead);
    }
  }
  for (std::int64_t i = 8; i < 64; i += 8) {
    SECATEUR_INDEPENDENT
    for (std::int64_t lane = 0; lane < 8; ++lane) {
      sums[lane] += sums[i + lane];
    }
  }
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

/// Each column of the strip is summed down its lines, and each unit's columns from left to right.
/// `columns` has room for the strip's width in whole blocks.
inline void sum_across(instruction_set set, const term_source& terms, const strip_layout& layout,
                       const strip& units, double* columns, double* out) {
  std::fill_n(columns, round_up(units.width, 64), 0.0);
  layout.for_each_group(units, terms.group, [&](const line_group& at) {
    if (lies_in_place(terms, layout.size(), at)) {
      return terms.add_lines(set, terms, at, columns);
    }
    for (std::int64_t line = 0; line < at.lines; ++line) {
      add_tiles(set, terms, at.first + line * at.step, at.width, columns, false,
                units.lines > 1 ? at.step : 0);
    }
  });
  if (layout.run() == 1) {
    std::copy_n(columns, units.units, out);
    return;
  }
  for (std::int64_t unit = 0, column = 0; unit < units.units; ++unit) {
    double sum = 0;
    for (const std::int64_t end = std::min(column + layout.run(), units.width); column < end;) {
      sum += columns[column++];
    }
    out[unit] = sum;
  }
}

/// The most units in one strip.
inline std::int64_t summed_together(const strip_layout& layout) {
  return layout.run() >= long_run ? 1 : tile_size / layout.run();
}

inline void sum_strip(instruction_set set, const term_source& terms, const strip_layout& layout,
                      const strip& units, double* columns, double* out) {
  if (layout.run() >= long_run) {
    *out = dispatch(set,
                    [&](auto isa) { return sum_along<decltype(isa)>(set, terms, layout, units); });
  } else {
    sum_across(set, terms, layout, units, columns, out);
  }
}

/// The unfinished sums of the units [first, first + count).
inline void sum_units(instruction_set set, const term_source& terms, std::int64_t first,
                      std::int64_t count, double* out) {
  const strip_layout layout(*terms.units);
  alignas(64) double columns[tile_size];
  for (std::int64_t done = 0; done < count;) {
    const strip units =
        layout.strip_at(first + done, std::min(summed_together(layout), count - done));
    sum_strip(set, terms, layout, units, columns, out + done);
    done += units.units;
  }
}

/// The score of every unit.
inline void sum_all_units(cpu& ex, const term_source& terms, double* out) {
  strip_plan plan(*terms.units, summed_together(strip_layout(*terms.units)));
  std::int64_t room = 0;
  if (plan.layout.run() < long_run) {
    plan.widen(ex);
    room = plan.padded_width();
  }
  const work_split work = plan.work(ex);
  scratch_scope scratch(ex);
  auto* const columns = scratch.take<double>(work.workers * room);
  auto* const later_parts = scratch.take<double>((plan.parts - 1) * plan.units);
  parallel_for(ex, work, [&](int worker, std::int64_t first, std::int64_t last) {
    plan.for_each_strip(first, last, [&](std::int64_t part, const strip& units) {
      double* const sums = part == 0 ? out : later_parts + (part - 1) * plan.units;
      sum_strip(ex.instructions(), terms, plan.layout, units, columns + worker * room,
                sums + units.first_unit);
    });
  });
  parallel_for(
      ex, {ex, plan.units, 8 * plan.parts}, [&](int, std::int64_t first, std::int64_t last) {
        for (std::int64_t part = 1; part < plan.parts; ++part) {
          std::transform(out + first, out + last, later_parts + (part - 1) * plan.units + first,
                         out + first, std::plus{});
        }
        std::transform(out + first, out + last, out + first, terms.finish);
      });
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
