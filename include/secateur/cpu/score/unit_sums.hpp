#pragma once

#include <algorithm>
#include <cstdint>

#include "secateur/cpu/access/strips.hpp"
#include "secateur/cpu/score/evaluate.hpp"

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
};

template <class T, class Field>
void add_terms(instruction_set set, const term_source& source, std::int64_t first,
               std::int64_t count, double* sums, bool fold, std::int64_t ahead) {
  const auto& field = *static_cast<const Field*>(source.field);
  const operand_tiles<T, decltype(field.inputs)> tiles(set, field.inputs, source.kept, first,
                                                       count);
  const auto add = [&term = field.term](double& sum, auto... values) {
    // A magnitude is exact in any type, and takes half the instructions before widening.
    using argument =
        std::conditional_t<std::is_same_v<decltype(Field::term), magnitude>, real_of<T>, double>;
    const auto value = static_cast<double>(term(static_cast<argument>(values)...));
    sum += value;
  };
  const std::int64_t distance = ahead == 0 ? stream_distance : ahead * width<T>;
  if (fold) {
    evaluate<true>(set, tiles, count, add, sums, distance);
  } else {
    evaluate(set, tiles, count, add, sums, distance);
  }
}

template <class Operands, class Term, class Finish>
term_source terms_of(instruction_set set, const summed_field<Operands, Term, Finish>& field,
                     bit_reader kept) {
  using form = summed_field<Operands, Term, Finish>;
  const bool widens = set == instruction_set::portable;
  const dtype read =
      widens ? common_dtype(field.inputs.element(), dtype::float32) : field.inputs.element();
  const auto add = visit_dtype<typename Operands::element_type>(
      field.inputs.element(), [&]<class T>(T /*unused*/) {
        return widens ? &add_terms<real_of<T>, form> : &add_terms<T, form>;
      });
  const bool in_place =
      !kept && std::all_of(std::begin(field.inputs.views), std::end(field.inputs.views),
                           [&](const any_view<host>& view) {
                             return view.is_contiguous() && view.dtype() == read;
                           });
  return {&field, &field.units,
          kept,   in_place ? std::int64_t{1} << 30 : tile_size,
          add,    [](double sum) { return Finish{}(sum); }};
}

/// From this length on, a run is summed along itself; shorter runs are summed across lines.
inline constexpr std::int64_t long_run = 64;

/// Element i of a line goes to lane i mod 64, and the lanes are then added in a fixed tree.
inline double sum_along(instruction_set set, const term_source& terms, const strip_layout& layout,
                        const strip& unit) {
  alignas(64) double sums[64] = {};
  for (std::int64_t line = 0; line < unit.lines; ++line) {
    const std::int64_t start = layout.line_start(unit, line);
    for (std::int64_t i = 0; i < unit.width; i += terms.longest) {
      terms.add(set, terms, start + i, std::min(terms.longest, unit.width - i), sums, true,
                unit.lines > 1 && unit.width < tile_size ? layout.line_step() : 0);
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
inline void sum_across(instruction_set set, const term_source& terms, const strip_layout& layout,
                       const strip& units, double* out) {
  alignas(64) double columns[tile_size];
  std::fill_n(columns, units.width, 0.0);
  for (std::int64_t line = 0; line < units.lines; ++line) {
    terms.add(set, terms, layout.line_start(units, line), units.width, columns, false,
              units.lines > 1 ? layout.line_step() : 0);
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
                      const strip& units, double* out) {
  if (layout.run() >= long_run) {
    *out = sum_along(set, terms, layout, units);
  } else {
    sum_across(set, terms, layout, units, out);
  }
}

/// The unfinished sums of the units [first, first + count).
inline void sum_units(instruction_set set, const term_source& terms, std::int64_t first,
                      std::int64_t count, double* out) {
  const strip_layout layout(*terms.units);
  for (std::int64_t done = 0; done < count;) {
    const strip units =
        layout.strip_at(first + done, std::min(summed_together(layout), count - done));
    sum_strip(set, terms, layout, units, out + done);
    done += units.units;
  }
}

/// The score of every unit.
inline void sum_all_units(cpu& ex, const term_source& terms, double* out) {
  const strip_plan plan(*terms.units, summed_together(strip_layout(*terms.units)));
  scratch_scope scratch(ex);
  auto* const later_parts = scratch.take<double>((plan.parts - 1) * plan.units);
  parallel_for(ex, plan.work(ex), [&](int, std::int64_t first, std::int64_t last) {
    plan.for_each_strip(first, last, [&](std::int64_t part, const strip& units) {
      double* const sums = part == 0 ? out : later_parts + (part - 1) * plan.units;
      sum_strip(ex.instructions(), terms, plan.layout, units, sums + units.first_unit);
    });
  });
  for (std::int64_t part = 1; part < plan.parts; ++part) {
    for (std::int64_t unit = 0; unit < plan.units; ++unit) {
      out[unit] += later_parts[(part - 1) * plan.units + unit];
    }
  }
  std::transform(out, out + plan.units, out, terms.finish);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
