#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "secateur/cpu/access/blocks.hpp"
#include "secateur/cpu/quantize/scale_spans.hpp"
#include "secateur/cpu/simd/vectors_x86.hpp"

// The one loop in which an op meets elements. Four registers are read, masked, scaled, worked on
// and written before the next four. The dtype, the mask and the width of codes are branches inside
// it, which always go the same way and multiply no templates.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Where a span's elements come from and go to. All is contiguous, and whole blocks long.
struct span_job {
  scale_span scales;
  dtype type;                            ///< Of the values and gradients, read or written.
  const std::byte* in[2] = {};           ///< Values and perhaps gradients, or codes.
  const std::uint8_t* kept = nullptr;    ///< The span's first bit is the first of a byte.
  std::int64_t ahead = stream_distance;  ///< How many bytes on the caller will read next.
  std::byte* out = nullptr;              ///< Values, codes or sums.
  store_kind stores = store_kind::cached;
  bool fold = false;   ///< Element i is added to sum i % 64, not to sum i.
  int field_bits = 0;  ///< What a code takes in memory: 4, 8 or 16.
};

/// What holds for all spans of a call.
struct span_form {
  bool float_grid;
  bool divides;
  float safe_step;
  bool may_overflow;  ///< False if no step is above the safe one.
};

/// What a kernel reads or writes.
enum class span_data : std::uint8_t { values, values_and_gradients, codes, sums };

template <class Vector>
class span_access {
 public:
  using integers = typename Vector::integers;
  static constexpr std::int64_t size = Vector::size;

  SECATEUR_INLINE static void read(const span_job& job, int which, std::int64_t i, Vector* four) {
    if (sizeof(real) == 8 || job.type == dtype::float32) {
      const std::byte* const data = job.in[which] + i * width<real>;
      prefetch<4 * sizeof(Vector)>(data, job.ahead);
      SECATEUR_UNROLL
      for (std::size_t k = 0; k < 4; ++k) {
        std::memcpy(&four[k].lanes, data + k * sizeof(Vector), sizeof(Vector));
      }
    } else if constexpr (sizeof(real) == 4) {
      const std::byte* const data = job.in[which] + i * 2;
      prefetch<2 * sizeof(Vector)>(data, job.ahead);
      job.type == dtype::bfloat16 ? widen<bfloat16>(data, four) : widen<half>(data, four);
    }
    if (job.kept != nullptr) {
      primitives::keep(four, job.kept + (i >> 3));
    }
  }

  SECATEUR_INLINE static void read(const span_job& job, int /*which*/, std::int64_t i,
                                   integers* four) {
    job.field_bits == 4   ? spread<4>(job.in[0] + (i >> 1), four)
    : job.field_bits == 8 ? spread<8>(job.in[0] + i, four)
                          : spread<16>(job.in[0] + 2 * i, four);
  }

  SECATEUR_INLINE static void write(const span_job& job, std::int64_t i, const Vector* four) {
    if (sizeof(real) == 8 || job.type == dtype::float32) {
      const integers bits[] = {four[0].bits(), four[1].bits(), four[2].bits(), four[3].bits()};
      put<4 * sizeof(Vector)>(job, i * width<real>, bits);
    } else if constexpr (sizeof(real) == 4) {
      integers two[2];
      job.type == dtype::bfloat16 ? narrow<bfloat16>(four, two) : narrow<half>(four, two);
      put<2 * sizeof(Vector)>(job, i * 2, two);
    }
  }

  SECATEUR_INLINE static void write(const span_job& job, std::int64_t i, const integers* four) {
    job.field_bits == 4   ? pack<4>(job, i >> 1, four)
    : job.field_bits == 8 ? pack<8>(job, i, four)
                          : pack<16>(job, 2 * i, four);
  }

  SECATEUR_INLINE static void add(const span_job& job, std::int64_t i, const Vector* four) {
    double* const sums = reinterpret_cast<double*>(job.out) + (job.fold ? i & 63 : i);
    SECATEUR_UNROLL
    for (int k = 0; k < 4; ++k) {
      primitives::add_to(sums + k * size, four[k]);
    }
  }

  /// The entries of a column of scales for one vector.
  template <bool ByElement>
  SECATEUR_INLINE static Vector entries(const float* first) {
    if constexpr (!ByElement) {
      return *first;
    } else if constexpr (sizeof(real) == 4) {
      Vector result;
      std::memcpy(&result.lanes, first, sizeof result);
      return result;
    } else {
      return typename Vector::native{first[0], first[1]};
    }
  }

 private:
  using real = typename Vector::element;
  using primitives = typename Vector::primitives;

  template <class Narrow>
  SECATEUR_INLINE static void widen(const std::byte* data, Vector* four) {
    SECATEUR_UNROLL
    for (int k = 0; k < 4; ++k) {
      primitives::template widen<Narrow>(data + k * size * 2, four[k]);
    }
  }

  template <class Narrow>
  SECATEUR_INLINE static void narrow(const Vector* four, integers* two) {
    primitives::template narrow<Narrow>(four, two[0]);
    primitives::template narrow<Narrow>(four + 2, two[1]);
  }

  template <int Bits>
  SECATEUR_INLINE static void spread(const std::byte* data, integers* four) {
    prefetch<size * Bits / 2>(data);
    SECATEUR_UNROLL
    for (int k = 0; k < 4; ++k) {
      primitives::template spread<Bits>(data + k * size * Bits / 8, four[k]);
    }
  }

  template <int Bits>
  SECATEUR_INLINE static void pack(const span_job& job, std::int64_t offset, const integers* four) {
    const integers field = (1 << Bits) - 1;
    const integers fields[] = {four[0] & field, four[1] & field, four[2] & field, four[3] & field};
    integers packed[2];
    primitives::template pack<Bits>(fields, packed);
    put<size * Bits / 2>(job, offset, packed);
  }

  template <std::size_t Bytes>
  SECATEUR_INLINE static void put(const span_job& job, std::int64_t offset, const integers* from) {
    constexpr std::size_t each = std::min(Bytes, sizeof(Vector));
    std::byte* const to = job.out + offset;
    if (job.stores == store_kind::streamed) {
      SECATEUR_UNROLL
      for (std::size_t k = 0; k < Bytes / each; ++k) {
        primitives::template stream<each, true>(to + k * each, from[k]);
      }
    } else if (job.stores == store_kind::streamed_in_pieces) {
      SECATEUR_UNROLL
      for (std::size_t k = 0; k < Bytes / each; ++k) {
        primitives::template stream<each, false>(to + k * each, from[k]);
      }
    } else {
      prefetch<Bytes>(to, stream_distance / 2);
      SECATEUR_UNROLL
      for (std::size_t k = 0; k < Bytes / each; ++k) {
        std::memcpy(to + k * each, &from[k].lanes, each);
      }
    }
  }
};

/// Returns whether an element had no code.
template <class Vector, span_data In, span_data Out, bool ByElement, class VectorOp>
SECATEUR_INLINE bool run_span_in_form(const VectorOp& op, const span_form& form,
                                      const span_job& job) {
  using access = span_access<Vector>;
  using integers = typename Vector::integers;
  constexpr std::int64_t size = Vector::size;
  constexpr std::int64_t sharing = sharing_of(VectorOp::on_float_grid);
  const scale_columns columns = job.scales.columns;
  std::uint64_t place = job.scales.start;
  integers seen = 0;
  for (std::int64_t i = 0; i < job.scales.count; i += 4 * size) {
    std::int64_t units[4];
    SECATEUR_UNROLL
    for (std::int64_t k = 0; k < 4; ++k) {
      units[k] = ByElement ? i + k * size : static_cast<std::int64_t>(place >> 32U);
      const std::int64_t end = (k + 1) * size;
      if (4 * size >= sharing ? end % sharing == 0 : k == 3 && (i + end) % sharing == 0) {
        place += job.scales.pace;
      }
    }
    std::conditional_t<In == span_data::codes, integers, Vector> inputs[4];
    [[maybe_unused]] Vector gradients[4];
    access::read(job, 0, i, inputs);
    if constexpr (In != span_data::codes) {
      if (form.divides) {
        SECATEUR_UNROLL
        for (int k = 0; k < 4; ++k) {
          inputs[k] = inputs[k] / access::template entries<ByElement>(columns.steps + units[k]);
        }
      } else {
        SECATEUR_UNROLL
        for (int k = 0; k < 4; ++k) {
          inputs[k] = inputs[k] * access::template entries<ByElement>(columns.inverses + units[k]);
        }
      }
    }
    if constexpr (In == span_data::values_and_gradients) {
      access::read(job, 1, i, gradients);
    }
    std::conditional_t<Out == span_data::codes, integers, Vector> results[4];
    SECATEUR_UNROLL
    for (int k = 0; k < 4; ++k) {
      const typename VectorOp::scale unit{
          access::template entries<ByElement>(columns.steps + units[k]),
          access::template entries<ByElement>(columns.zero_points + units[k])};
      if constexpr (In == span_data::values_and_gradients) {
        results[k] = op(unit, inputs[k], gradients[k]);
      } else {
        results[k] = op(unit, inputs[k]);
      }
    }
    if constexpr (VectorOp::overflows) {
      static_assert(4 * size <= 2 * sharing);  // so the first and last entry are all there are
      if (form.may_overflow && (ByElement || columns.steps[units[0]] > form.safe_step ||
                                columns.steps[units[3]] > form.safe_step)) {
        SECATEUR_UNROLL
        for (Vector& result : results) {
          result = op.saturated(result);
        }
      }
    }
    if constexpr (Out == span_data::codes) {
      seen = seen | ((results[0] | results[1]) | (results[2] | results[3]));
    }
    if constexpr (Out == span_data::sums) {
      access::add(job, i, results);
    } else {
      access::write(job, i, results);
    }
  }
  bits_of<typename Vector::element> lanes[size];
  std::memcpy(lanes, &seen.lanes, sizeof lanes);
  bits_of<typename Vector::element> any = 0;
  for (const auto lane : lanes) {
    any |= lane;
  }
  return (any & VectorOp::missing) != 0;
}

template <class Vector, span_data In, span_data Out, bool Floats, class Op>
SECATEUR_INLINE bool run_span_on_grid(const Op& op, const span_form& form, const span_job& job) {
  const typename Op::template on_vectors<Floats, Vector> vector_op(op);
  return job.scales.by_element ? run_span_in_form<Vector, In, Out, true>(vector_op, form, job)
                               : run_span_in_form<Vector, In, Out, false>(vector_op, form, job);
}

/// An op and its kernel, so that the loops around them are built once. The op must outlive it.
class span_kernel {
 public:
  template <span_data In, span_data Out, class Op>
  static span_kernel of(cpu& ex, const Op& op, const scaled_units& scales) {
    const span_form form{(op.form() & op.format.floats) != 0, (op.form() & op.format.divides) != 0,
                         safe_step(op),
                         Out != span_data::values || may_exceed(scales, safe_step(op))};
    return {ex.instructions(), &op, form, &run<Op, In, Out>};
  }

  /// Returns whether an element had no code.
  bool operator()(const span_job& job) const { return run_(*this, job); }

  /// The scales from one element on, in the form that this kernel reads.
  [[nodiscard]] scale_spans spans(const strip_layout& layout, scale_columns columns,
                                  std::int64_t first) const {
    return {set_, layout, columns, sharing_of(form_.float_grid), first};
  }

 private:
  using function = bool (*)(const span_kernel& self, const span_job& job);

  span_kernel(instruction_set set, const void* op, span_form form, function call)
      : set_(set), op_(op), form_(form), run_(call) {}

  /// Looks only if the steps are few.
  static bool may_exceed(const scaled_units& scales, float step) {
    const std::int64_t units = scales.units.grid().size();
    return units > scales.units.shape().size() / 1024 ||
           std::any_of(scales.columns.steps, scales.columns.steps + units,
                       [=](float one) { return one > step; });
  }

  template <class Op, span_data In, span_data Out>
  static bool run(const span_kernel& self, const span_job& given) {
    return dispatch_real(
        self.set_, given.type,
        [&]<class Isa, class Real>(Isa /*isa*/, Real /*unused*/) SECATEUR_INLINE_LAMBDA {
          using vector = simd_vector<Isa, Real>;
          const Op& op = *static_cast<const Op*>(self.op_);
          const span_form form = self.form_;  // copies, so that stores cannot seem to change them
          const span_job job = given;
          return form.float_grid ? run_span_on_grid<vector, In, Out, true>(op, form, job)
                                 : run_span_on_grid<vector, In, Out, false>(op, form, job);
        });
  }

  instruction_set set_;
  const void* op_;
  span_form form_;
  function run_;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
