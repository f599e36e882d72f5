#pragma once

#include <cstdint>

#include "secateur/core/range.hpp"
#include "secateur/cpu/access/blocks.hpp"
#include "secateur/cpu/score/unit_sums.hpp"

// Applies an op to elements and the scales of their units.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The scales of one block after another, with one entry for each element, so that a single loop
/// serves every kind of unit.
class lane_scales {
 public:
  lane_scales(const strip_layout& layout, scale_columns columns, std::int64_t first)
      : cursor_(layout, first), columns_(columns) {}

  SECATEUR_INLINE scale_columns next() {
    if (cursor_.left() >= 64) {
      const std::int64_t unit = cursor_.unit();
      cursor_.advance(64);
      if (cursor_.unit_steps()) {
        return {columns_.steps + unit, columns_.inverses + unit, columns_.zero_points + unit};
      }
      if (unit != uniform_) {
        uniform_ = unit;
        fill<64>(0, columns_[unit]);
      }
    } else {
      uniform_ = -1;
      for (std::int64_t done = 0; done < 64;) {
        const std::int64_t count = std::min(cursor_.left(), 64 - done);
        if (cursor_.unit_steps()) {
          for (std::int64_t i = 0; i < count; ++i) {
            fill<1>(done + i, columns_[cursor_.unit() + i]);
          }
        } else {
          const unit_scale scale = columns_[cursor_.unit()];
          for (std::int64_t i = 0; i < count; i += 16) {
            fill<16>(done + i, scale);
          }
        }
        cursor_.advance(count);
        done += count;
      }
    }
    return {steps_, inverses_, zero_points_};
  }

 private:
  template <int Count>
  SECATEUR_INLINE void fill(std::int64_t first, unit_scale scale) {
    SECATEUR_INDEPENDENT
    for (std::int64_t i = 0; i < Count; ++i) {
      steps_[first + i] = scale.step;
      inverses_[first + i] = scale.inverse;
      zero_points_[first + i] = scale.zero_point;
    }
  }

  alignas(64) float steps_[64 + 16];
  alignas(64) float inverses_[64 + 16];
  alignas(64) float zero_points_[64 + 16];
  unit_cursor cursor_;
  scale_columns columns_;
  std::int64_t uniform_ = -1;  ///< The unit whose scale all lanes hold, if there is one.
};

template <int Form, class Real, class In, class Op, class Out, class... Pointers>
SECATEUR_INLINE void apply_in_form(const Op& op, scale_columns scales, Out* __restrict out,
                                   Pointers... inputs) {
  SECATEUR_INDEPENDENT
  for (std::int64_t lane = 0; lane < 64; ++lane) {
    out[lane] =
        op.template in_form<Form, Real>(scales[lane], load<In>(inputs + lane * width<In>)...);
  }
}

/// Applies an op to one block of each input, which holds elements of type In.
template <class Real, class In, class Op, class Out, class... Pointers>
SECATEUR_INLINE void apply_to_block(const Op& op, scale_columns scales, Out* out,
                                    Pointers... inputs) {
  if (op.form() == 0) {
    apply_in_form<0, Real, In>(op, scales, out, inputs...);
  } else if (op.form() == 1) {
    apply_in_form<1, Real, In>(op, scales, out, inputs...);
  } else if (op.form() == 2) {
    apply_in_form<2, Real, In>(op, scales, out, inputs...);
  } else {
    apply_in_form<3, Real, In>(op, scales, out, inputs...);
  }
}

/// The first source's mask serves the second too.
template <class Isa, class Real, class Op, class... Sources>
SECATEUR_INLINE void map_blocks(Op op, lane_scales& scales, std::int64_t count, block_sink sink,
                                block_source source, Sources... other) {
  static_assert(sizeof...(Sources) <= 1);
  for (std::int64_t i = 0; i < count; i += 64) {
    alignas(64) Real buffers[1 + sizeof...(Sources)][64];
    alignas(64) Real results[64];
    const std::uint64_t kept = kept_at(source, i);
    const scale_columns lanes = scales.next();
    apply_to_block<Real, Real>(op, lanes, results,
                               load_block<Isa, Real>(source, i, kept, 0, buffers[0]),
                               load_block<Isa, Real>(other, i, kept, 0, buffers[1])...);
    store_block<Isa>(results, sink, i);
  }
}

template <class Op, class... Sources>
void map_tile(instruction_set set, const Op& op, lane_scales& scales, std::int64_t count,
              const block_sink& sink, const Sources&... sources) {
  dispatch_real(set, sink.type, [&]<class Isa, class Real>(Isa /*isa*/, Real /*unused*/) {
    map_blocks<Isa, Real>(op, scales, count, sink, sources...);
  });
}

/// Calls `body(scales, first, count)` on tiles that cover the tensor, each starting on a block.
template <class Body>
void for_each_scaled_tile(cpu& ex, const scaled_units& scales, const Body& body) {
  const std::int64_t size = scales.units.shape().size();
  parallel_for(ex, {ex, ceil_div(size, 64), 64}, [&](int, std::int64_t begin, std::int64_t end) {
    lane_scales lanes(strip_layout(scales.units), scales.columns, begin * 64);
    const std::int64_t last = std::min(size, end * 64);
    for (std::int64_t first = begin * 64; first < last; first += tile_size) {
      body(lanes, first, std::min(tile_size, last - first));
    }
    end_streaming();
  });
}

template <class Op, class... Others>
void map_by_op(cpu& ex, const Op& op, const scaled_units& scales, const any_view<host>& out,
               const masked_input<host>& in, const Others&... others) {
  const bool streamed = is_worth_streaming(ex, out) && out.data() != in.values.data() &&
                        ((out.data() != others.data()) && ...);
  for_each_scaled_tile(ex, scales, [&](lane_scales& lanes, std::int64_t first, std::int64_t count) {
    write_tile(out, first, count, streamed, [&](const block_sink& sink) {
      map_tile(ex.instructions(), op, lanes, count, sink,
               tile_reader(in.values, kept_of(in)).read(first, count),
               tile_reader(others, {}).read(first, count)...);
    });
  });
}

template <class Op>
struct op_terms {
  const Op& op;
  strip_layout layout;
  scale_columns columns;
  const any_view<host>& values;
  const any_view<host>& other;

  /// The `add` of a term_source.
  static void add(instruction_set set, const term_source& source, std::int64_t first,
                  std::int64_t count, double* sums, bool fold, std::int64_t /*ahead*/) {
    const auto& self = *static_cast<const op_terms*>(source.field);
    alignas(64) std::byte buffer[tile_size * sizeof(double)];
    const block_sink terms{buffer, common_dtype(self.values.dtype(), dtype::float32)};
    lane_scales lanes(self.layout, self.columns, first);
    map_tile(set, self.op, lanes, count, terms,
             tile_reader(self.values, source.kept).read(first, count),
             tile_reader(self.other, {}).read(first, count));
    const auto add_term = [](double& sum, double term) { sum += term; };
    dispatch_real(set, terms.type, [&]<class Isa, class Real>(Isa /*isa*/, Real /*unused*/) {
      if (fold) {
        evaluate_blocks<Isa, Real, true>(sums, count, 0, add_term, terms.data);
      } else {
        evaluate_blocks<Isa, Real, false>(sums, count, 0, add_term, terms.data);
      }
    });
  }
};

template <class Op>
void sum_by_op(cpu& ex, const Op& op, const scaled_units& scales, const masked_input<host>& in,
               const any_view<host>& other, double* sums) {
  const op_terms<Op> terms{op, strip_layout(scales.units), scales.columns, in.values, other};
  sum_all_units(ex,
                {&terms, &scales.units, kept_of(in), tile_size, &op_terms<Op>::add,
                 [](double sum) { return sum; }},
                sums);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
