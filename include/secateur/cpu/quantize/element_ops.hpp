#pragma once

#include <algorithm>
#include <cstdint>

#include "secateur/core/range.hpp"
#include "secateur/cpu/quantize/span_kernel.hpp"
#include "secateur/cpu/score/unit_sums.hpp"

// Applies an op to elements and the scales of their units.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Brings the values, the mask and any gradients of a span into the form that its kernel reads.
class span_reader {
 public:
  span_reader(const masked_input<host>& in, const any_view<host>* gradients)
      : in_(in),
        other_(gradients),
        values_(in.values, {}),
        gradients_(gradients != nullptr ? *gradients : in.values, {}) {}

  /// Whether the spans of a pass over the tensor may be longer than a tile.
  static bool is_unbuffered(const masked_input<host>& in, const any_view<host>* gradients) {
    return in.values.is_contiguous() && (gradients == nullptr || gradients->is_contiguous());
  }

  span_job read(const scale_span& scales, std::int64_t first, std::int64_t count) {
    span_job job{scales, in_.values.dtype()};
    job.in[0] = values_.read(first, count).data;
    job.in[1] = other_ != nullptr ? gradients_.read(first, count).data : nullptr;
    if (in_.kept != nullptr && first % 8 == 0 && count % 64 == 0) {
      job.kept = in_.kept + first / 8;
    } else if (in_.kept != nullptr) {
      for (std::int64_t i = 0; i < count; i += 64) {
        store(kept_ + i / 8, kept_of(in_).word_at(first + i));
      }
      job.kept = kept_;
    }
    return job;
  }

 private:
  const masked_input<host>& in_;
  const any_view<host>* other_;
  std::uint8_t kept_[tile_size / 8];
  tile_reader values_;
  tile_reader gradients_;
};

/// Calls `body(span, first, count)` on spans of at most `longest` elements that cover
/// [first, last). Only the last block can be short, and it is a span of its own.
template <class Spans, class Body>
void for_each_span(Spans& spans, std::int64_t first, std::int64_t last, std::int64_t longest,
                   const Body& body) {
  while (first < last) {
    const scale_span span =
        spans.next(std::clamp<std::int64_t>((last - first) / 64 * 64, 64, longest));
    body(span, first, std::min(span.count, last - first));
    first += span.count;
  }
}

/// As above for a whole tensor, in parallel. Each span starts on a block, and is at most a tile
/// unless it is `unbuffered`.
template <class Body>
void for_each_span(cpu& ex, const span_kernel& kernel, const scaled_units& scales, bool unbuffered,
                   const Body& body) {
  const std::int64_t size = scales.units.shape().size();
  parallel_for(ex, {ex, ceil_div(size, 64), 64}, [&](int, std::int64_t begin, std::int64_t end) {
    scale_spans spans = kernel.spans(strip_layout(scales.units), scales.columns, begin * 64);
    for_each_span(spans, begin * 64, std::min(size, end * 64),
                  unbuffered ? round_up(size, 64) : tile_size, body);
    end_streaming();
  });
}

inline void map_spans(cpu& ex, const span_kernel& kernel, const scaled_units& scales,
                      const any_view<host>& out, const masked_input<host>& in,
                      const any_view<host>* gradients = nullptr) {
  const bool is_read =
      out.data() == in.values.data() || (gradients != nullptr && out.data() == gradients->data());
  const store_kind stores =
      is_read ? store_kind::cached : stores_for(ex, out.data(), out.size() * size_of(out.dtype()));
  const bool unbuffered = span_reader::is_unbuffered(in, gradients) && out.is_contiguous();
  for_each_span(ex, kernel, scales, unbuffered,
                [&](const scale_span& span, std::int64_t first, std::int64_t count) {
                  span_reader reader(in, gradients);
                  span_job job = reader.read(span, first, count);
                  write_tile(out, first, count, [&](std::byte* data, bool direct) {
                    job.out = data;
                    job.stores = direct ? stores : store_kind::cached;
                    kernel(job);
                  });
                });
}

template <class Op, class... Gradients>
void map_by_op(cpu& ex, const Op& op, const scaled_units& scales, const any_view<host>& out,
               const masked_input<host>& in, const Gradients&... gradients) {
  constexpr span_data reads =
      sizeof...(Gradients) == 0 ? span_data::values : span_data::values_and_gradients;
  map_spans(ex, span_kernel::of<reads, span_data::values>(ex, op, scales), scales, out, in,
            &gradients...);
}

struct op_terms {
  span_kernel kernel;
  strip_layout layout;
  scale_columns columns;
  const masked_input<host>& in;
  const any_view<host>& gradients;

  /// The `add` of a term_source. Elements that are folded lie in one unit.
  static void add(instruction_set /*set*/, const term_source& source, std::int64_t first,
                  std::int64_t count, double* sums, bool fold, std::int64_t ahead) {
    const auto& self = *static_cast<const op_terms*>(source.field);
    span_reader reader(self.in, &self.gradients);
    const bool unbuffered = span_reader::is_unbuffered(self.in, &self.gradients) &&
                            (self.in.kept == nullptr || first % 8 == 0);
    const std::int64_t longest = unbuffered ? source.longest : tile_size;
    const auto add_span = [&](const scale_span& span, std::int64_t start, std::int64_t length) {
      span_job job = reader.read(span, start, length);
      double* const own = fold ? sums : sums + (start - first);
      alignas(64) double block[64];
      if (length < 64) {
        std::fill(std::copy_n(own, length, block), std::end(block), 0.0);
      }
      job.out = bytes_of(length < 64 ? block : own);
      job.fold = fold;
      job.ahead = ahead > 0 ? ahead * size_of(job.type) : stream_distance;
      self.kernel(job);
      std::copy_n(block, length < 64 ? length : 0, own);
    };
    if (fold) {
      const spans_of_unit spans(self.layout, self.columns, first);
      for_each_span(spans, first, first + count, longest, add_span);
    } else {
      scale_spans spans = self.kernel.spans(self.layout, self.columns, first);
      for_each_span(spans, first, first + count, longest, add_span);
    }
  }
};

template <class Op>
void sum_by_op(cpu& ex, const Op& op, const scaled_units& scales, const masked_input<host>& in,
               const any_view<host>& gradients, double* sums) {
  const op_terms terms{
      span_kernel::of<span_data::values_and_gradients, span_data::sums>(ex, op, scales),
      strip_layout(scales.units), scales.columns, in, gradients};
  sum_all_units(ex,
                {&terms, &scales.units, kept_of(in), std::int64_t{1} << 30, &op_terms::add,
                 [](double sum) { return sum; }},
                sums);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
