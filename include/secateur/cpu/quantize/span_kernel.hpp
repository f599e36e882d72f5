#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>
#include <type_traits>

#include "secateur/cpu/access/blocks.hpp"
#include "secateur/cpu/quantize/scale_spans.hpp"
#include "secateur/cpu/simd/vectors_x86.hpp"

// The one loop in which an op meets elements. A step's registers are read, masked, scaled, worked
// on and written before the next. The dtype, the mask and the width of codes are branches inside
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

/// Moves one step's registers from and to memory. The branches are laid out for bfloat16, which has
/// the least time to spare.
template <class Vector>
class span_access {
 public:
  using integers = typename Vector::integers;
  static constexpr std::int64_t size = Vector::size;
  static constexpr std::int64_t count = 4;  ///< The registers of a step.

  SECATEUR_INLINE static void read(const span_job& job, int which, std::int64_t i, Vector* step) {
    if constexpr (sizeof(real) == 8) {
      read_as<double>(job, job.in[which] + i * 8, step);
    } else if (job.type == dtype::bfloat16) [[likely]] {
      read_as<bfloat16>(job, job.in[which] + i * 2, step);
    } else if (job.type == dtype::float16) {
      read_as<half>(job, job.in[which] + i * 2, step);
    } else {
      read_as<float>(job, job.in[which] + i * 4, step);
    }
    if (job.kept != nullptr) {
      primitives::keep(step, job.kept + (i >> 3));
    }
  }

  SECATEUR_INLINE static void read(const span_job& job, int /*which*/, std::int64_t i,
                                   integers* step) {
    job.field_bits == 4   ? spread<4>(job.in[0] + (i >> 1), step)
    : job.field_bits == 8 ? spread<8>(job.in[0] + i, step)
                          : spread<16>(job.in[0] + 2 * i, step);
  }

  SECATEUR_INLINE static void write(const span_job& job, std::int64_t i, const Vector* step) {
    integers bits[count];
    if constexpr (sizeof(real) == 4) {
      if (job.type != dtype::float32) [[likely]] {
        if (job.type == dtype::bfloat16) [[likely]] {
          narrow<bfloat16>(step, bits);
        } else {
          narrow<half>(step, bits);
        }
        return put<count / 2>(job, i * 2, bits);
      }
    }
    SECATEUR_UNROLL
    for (std::int64_t k = 0; k < count; ++k) {
      bits[k] = step[k].bits();
    }
    put<count>(job, i * width<real>, bits);
  }

  SECATEUR_INLINE static void write(const span_job& job, std::int64_t i, const integers* step) {
    job.field_bits == 4   ? pack<4>(job, i >> 1, step)
    : job.field_bits == 8 ? pack<8>(job, i, step)
                          : pack<16>(job, 2 * i, step);
  }

  SECATEUR_INLINE static void add(const span_job& job, std::int64_t i, const Vector* step) {
    double* const sums = reinterpret_cast<double*>(job.out) + (job.fold ? i & 63 : i);
    SECATEUR_UNROLL
    for (std::int64_t k = 0; k < count; ++k) {
      primitives::add_to(sums + k * size, step[k]);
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

  template <class T>
  SECATEUR_INLINE static void read_as(const span_job& job, const std::byte* data, Vector* step) {
    prefetch<count * size * sizeof(T)>(data, job.ahead);
    SECATEUR_UNROLL
    for (std::int64_t k = 0; k < count; ++k) {
      if constexpr (sizeof(T) == 2) {
        primitives::template widen<T>(data + k * size * 2, step[k]);
      } else {
        std::memcpy(&step[k].lanes, data + k * width<Vector>, sizeof(Vector));
      }
    }
  }

  template <class Narrow>
  SECATEUR_INLINE static void narrow(const Vector* step, integers* out) {
    SECATEUR_UNROLL
    for (std::int64_t k = 0; k < count; k += 2) {
      primitives::template narrow<Narrow>(step + k, out[k / 2]);
    }
  }

  template <int Bits>
  SECATEUR_INLINE static void spread(const std::byte* data, integers* step) {
    prefetch<count * size * Bits / 8>(data);
    SECATEUR_UNROLL
    for (std::int64_t k = 0; k < count; ++k) {
      primitives::template spread<Bits>(data + k * size * Bits / 8, step[k]);
    }
  }

  template <int Bits>
  SECATEUR_INLINE static void pack(const span_job& job, std::int64_t offset, const integers* step) {
    constexpr std::int64_t filled = Bits > 8 * sizeof(real) / count ? 2 : 1;
    const integers field = (1 << Bits) - 1;
    const integers fields[] = {step[0] & field, step[1] & field, step[2] & field, step[3] & field};
    integers packed[filled];
    primitives::template pack<Bits>(fields, packed);
    put<filled, count * size * Bits / 8 / filled>(job, offset, packed);
  }

  /// Stores the first `Bytes` of each of `Count` vectors.
  template <std::int64_t Count, std::int64_t Bytes = sizeof(Vector)>
  SECATEUR_INLINE static void put(const span_job& job, std::int64_t offset, const integers* from) {
    std::byte* const to = job.out + offset;
    if (job.stores == store_kind::streamed) [[likely]] {
      SECATEUR_UNROLL
      for (std::int64_t k = 0; k < Count; ++k) {
        primitives::template stream<Bytes, true>(to + k * Bytes, from[k]);
      }
    } else if (job.stores == store_kind::streamed_in_pieces) {
      SECATEUR_UNROLL
      for (std::int64_t k = 0; k < Count; ++k) {
        primitives::template stream<Bytes, false>(to + k * Bytes, from[k]);
      }
    } else {
      prefetch<Count * Bytes>(to, stream_distance / 2);
      SECATEUR_UNROLL
      for (std::int64_t k = 0; k < Count; ++k) {
        std::memcpy(to + k * Bytes, &from[k].lanes, Bytes);
      }
    }
  }
};

/// The arithmetic of one step. `units` has the entry of each register's first element.
template <bool ByElement, class VectorOp, class Input, class Result, class... Gradients>
SECATEUR_INLINE void compute_step(const VectorOp& op, const span_form& form, scale_columns columns,
                                  const std::int64_t* units, Input* inputs, Result* results,
                                  const Gradients*... gradients) {
  using access = span_access<typename Input::reals>;
  constexpr std::int64_t count = access::count;
  const auto entries = [&](const float* column, std::int64_t k) SECATEUR_INLINE_LAMBDA {
    return access::template entries<ByElement>(column + units[k]);
  };
  if constexpr (std::is_floating_point_v<typename Input::element>) {
    if (form.divides) [[unlikely]] {
      SECATEUR_UNROLL
      for (std::int64_t k = 0; k < count; ++k) {
        inputs[k] = inputs[k] / entries(columns.steps, k);
      }
    } else {
      SECATEUR_UNROLL
      for (std::int64_t k = 0; k < count; ++k) {
        inputs[k] = inputs[k] * entries(columns.inverses, k);
      }
    }
  }
  SECATEUR_UNROLL
  for (std::int64_t k = 0; k < count; ++k) {
    results[k] = op({entries(columns.steps, k), entries(columns.zero_points, k)}, inputs[k],
                    gradients[k]...);
  }
  if constexpr (VectorOp::overflows) {
    static_assert(count * access::size <=
                  2 * sharing_of(false));  // so there are two entries at most
    if (form.may_overflow && (ByElement || columns.steps[units[0]] > form.safe_step ||
                              columns.steps[units[count - 1]] > form.safe_step)) [[unlikely]] {
      SECATEUR_UNROLL
      for (std::int64_t k = 0; k < count; ++k) {
        results[k] = op.saturated(results[k]);
      }
    }
  }
}

/// Returns whether an element had no code.
template <class Vector, span_data In, span_data Out, bool Floats, class Op>
SECATEUR_INLINE bool run_span(const Op& given, const span_form& form, const span_job& job) {
  using access = span_access<Vector>;
  using integers = typename Vector::integers;
  constexpr std::int64_t size = Vector::size;
  constexpr std::int64_t count = access::count;
  constexpr std::int64_t sharing = sharing_of(Floats);
  const typename Op::template on_vectors<Floats, Vector> op(given);
  std::uint64_t place = job.scales.start;
  integers seen = 0;
  for (std::int64_t i = 0; i < job.scales.count; i += count * size) {
    std::conditional_t<In == span_data::codes, integers, Vector> inputs[count];
    std::conditional_t<Out == span_data::codes, integers, Vector> results[count];
    const auto compute = [&](const auto*... gradients) SECATEUR_INLINE_LAMBDA {
      std::int64_t units[count];
      if (job.scales.by_element) {
        SECATEUR_UNROLL
        for (std::int64_t k = 0; k < count; ++k) {
          units[k] = i + k * size;
        }
        return compute_step<true>(op, form, job.scales.columns, units, inputs, results,
                                  gradients...);
      }
      SECATEUR_UNROLL
      for (std::int64_t k = 0; k < count; ++k) {
        units[k] = static_cast<std::int64_t>(place >> 32U);
        const std::int64_t end = (k + 1) * size;
        if (count * size >= sharing ? end % sharing == 0
                                    : k == count - 1 && (i + end) % sharing == 0) {
          place += job.scales.pace;
        }
      }
      if constexpr (count * size == 64) {  // a shorter step has no time to spare for it
        prefetch<1>(job.scales.columns.steps + units[0], 256);
        prefetch<1>(job.scales.columns.inverses + units[0], 256);
        if constexpr (!Floats) {
          prefetch<1>(job.scales.columns.zero_points + units[0], 256);
        }
      }
      compute_step<false>(op, form, job.scales.columns, units, inputs, results, gradients...);
    };
    access::read(job, 0, i, inputs);
    if constexpr (In == span_data::values_and_gradients) {
      Vector gradients[count];
      access::read(job, 1, i, gradients);
      compute(gradients);
    } else {
      compute();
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
  if constexpr (Out == span_data::codes) {
    typename integers::element lanes[size];
    std::memcpy(lanes, &seen.lanes, sizeof lanes);
    return (std::accumulate(lanes + 1, lanes + size, lanes[0], std::bit_or<>()) & op.missing) != 0;
  } else {
    return false;
  }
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
          return form.float_grid ? run_span<vector, In, Out, true>(op, form, job)
                                 : run_span<vector, In, Out, false>(op, form, job);
        });
  }

  instruction_set set_;
  const void* op_;
  span_form form_;
  function run_;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
