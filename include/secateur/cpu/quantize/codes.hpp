#pragma once

#include <cstdint>
#include <cstring>
#include <optional>

#include "secateur/cpu/quantize/element_ops.hpp"

// 64 codes of b bits make 8 * b bytes, so threads that start on a block share no byte. Kernels read
// and write fields of 4, 8 or 16 bits; codes of another width pass through a tile of the widest.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

constexpr int field_bits_of(int bits) { return bits == 4 || bits == 8 ? bits : 16; }

/// What the two functions below may write or read past their own bytes.
inline constexpr std::int64_t code_slack = 16;

/// Moves codes of fewer than 16 bits together, from fields of 16. Eight of them make `bits` bytes.
inline void close_gaps(const std::byte* fields, std::int64_t count, int bits, std::byte* out) {
  const std::uint64_t even = low_bits(bits) * 0x100000001U;
  const auto four = [&](const std::byte* from) {
    const auto word = load<std::uint64_t>(from);
    const std::uint64_t pairs = (word & even) | (word >> 16U & even) << bits;
    return (pairs & 0xffffffffU) | pairs >> 32U << (2 * bits);
  };
  for (std::int64_t i = 0; i < count; i += 8, fields += 16, out += bits) {
    const std::uint64_t second = four(fields + 8);
    store(out, four(fields) | second << (4 * bits));
    store(out + 8, second >> (64 - 4 * bits));
  }
}

/// The reverse.
inline void open_gaps(const std::byte* in, std::int64_t count, int bits, std::byte* fields) {
  const std::uint64_t even = low_bits(bits) * 0x100000001U;
  for (std::int64_t i = 0; i < count; i += 4) {
    const std::uint64_t word = load<std::uint64_t>(in + i * bits / 8) >> (i * bits % 8);
    const std::uint64_t pairs = (word & 0xffffffffU) | word >> (2 * bits) << 32U;
    store(fields + 2 * i, (pairs & even) | (pairs >> bits & even) << 16U);
  }
}

/// Only a NaN can lack a code. Gives the last index if there is none from `first` on.
inline std::int64_t first_kept_nan(const masked_input<host>& in, std::int64_t first) {
  const bit_reader kept = kept_of(in);
  const auto has_code = [&](std::int64_t i) {
    return (kept && !kept[i]) ||
           bit_cast<std::int64_t>(magnitude{}(in.values[i])) <= infinity_key(dtype::float64);
  };
  while (first + 1 < in.values.size() && has_code(first)) {
    ++first;
  }
  return first;
}

/// Returns the first index that has no code.
inline std::optional<std::int64_t> pack_spans(cpu& ex, const span_kernel& kernel, int bits,
                                              const scaled_units& scales,
                                              const masked_input<host>& in, std::byte* codes) {
  const bool fits = field_bits_of(bits) == bits;
  const store_kind stores = stores_for(ex, codes, in.values.size() / 8 * bits);
  lowest_index with_nan;
  for_each_span(ex, kernel, scales, fits && in.values.is_contiguous(),
                [&](const scale_span& span, std::int64_t first, std::int64_t count) {
                  alignas(64) std::byte buffer[tile_size * 2 + code_slack];
                  std::byte* const target = codes + first / 8 * bits;
                  const bool direct = fits && count % 64 == 0;
                  span_reader reader(in, nullptr);
                  span_job job = reader.read(span, first, count);
                  job.out = direct ? target : buffer;
                  job.stores = direct ? stores : store_kind::cached;
                  job.field_bits = field_bits_of(bits);
                  if (kernel(job)) {
                    with_nan.offer(first);
                  }
                  if (!direct) {
                    alignas(64) std::byte closed[sizeof buffer];
                    if (!fits) {
                      close_gaps(buffer, count, bits, closed);
                    }
                    const std::int64_t bytes = ceil_div(count * bits, 8);
                    std::memcpy(target, fits ? buffer : closed, static_cast<std::size_t>(bytes));
                    target[bytes - 1] &= std::byte{0xff} >> (bytes * 8 - count * bits);
                  }
                });
  const std::optional<std::int64_t> first = with_nan.value();
  return first ? first_kept_nan(in, *first) : first;
}

template <class Op>
std::optional<std::int64_t> pack_by_op(cpu& ex, const Op& op, const scaled_units& scales,
                                       const masked_input<host>& in, std::byte* codes) {
  return pack_spans(ex, span_kernel::of<span_data::values, span_data::codes>(ex, op, scales),
                    op.format.bits, scales, in, codes);
}

inline void unpack_spans(cpu& ex, const span_kernel& kernel, int bits, const scaled_units& scales,
                         const std::byte* codes, const any_view<host>& out) {
  const bool fits = field_bits_of(bits) == bits;
  const store_kind stores = stores_for(ex, out.data(), out.size() * size_of(out.dtype()));
  for_each_span(ex, kernel, scales, fits && out.is_contiguous(),
                [&](const scale_span& span, std::int64_t first, std::int64_t count) {
                  alignas(64) std::byte padded[tile_size * 2 + code_slack];
                  alignas(64) std::byte fields[tile_size * 2];
                  const std::byte* in = codes + first / 8 * bits;
                  if (first + span.count + (fits ? 0 : 64) > out.size()) {
                    std::memset(padded, 0,
                                static_cast<std::size_t>(span.count / 8 * bits + code_slack));
                    std::memcpy(padded, in, static_cast<std::size_t>(ceil_div(count * bits, 8)));
                    in = padded;
                  }
                  if (!fits) {
                    open_gaps(in, span.count, bits, fields);
                    in = fields;
                  }
                  span_job job{span, out.dtype(), {in}};
                  job.field_bits = field_bits_of(bits);
                  write_tile(out, first, count, [&](std::byte* data, bool direct) {
                    job.out = data;
                    job.stores = direct ? stores : store_kind::cached;
                    kernel(job);
                  });
                });
}

template <class Op>
void unpack_by_op(cpu& ex, const Op& op, const scaled_units& scales, const std::byte* codes,
                  const any_view<host>& out) {
  unpack_spans(ex, span_kernel::of<span_data::codes, span_data::values>(ex, op, scales),
               op.format.bits, scales, codes, out);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
