#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>

#include "secateur/cpu/quantize/element_ops.hpp"

// 64 codes of b bits make 8 * b bytes, so threads that start on a block share no byte.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Keeps the low bits of each code, as many as a Field has.
template <class Field>
SECATEUR_INLINE void pack_fields(const std::int32_t* codes, Field* __restrict fields) {
  for (int lane = 0; lane < 64; ++lane) {
    fields[lane] = static_cast<Field>(codes[lane]);
  }
}

SECATEUR_INLINE void pack_block(const std::int32_t* codes, int bits, std::byte* out) {
  alignas(64) std::uint8_t bytes[64];
  if (bits == 8) {
    pack_fields(codes, bytes);
    std::memcpy(out, bytes, 64);
  } else if (bits == 4) {
    pack_fields(codes, bytes);
    std::uint8_t pairs[32];
    for (std::size_t i = 0; i < 32; ++i) {
      const auto pair = load<std::uint16_t>(bytes + 2 * i);
      pairs[i] = static_cast<std::uint8_t>(pair | pair >> 4U);
    }
    std::memcpy(out, pairs, 32);
  } else if (bits == 16) {
    std::uint16_t words[64];
    pack_fields(codes, words);
    std::memcpy(out, words, 128);
  } else {
    // Four codes fit a word; two such words are then joined into `bits` bytes.
    for (int lane = 0; lane < 64; lane += 8, out += bits) {
      std::uint64_t halves[2] = {};
      for (int i = 0; i < 8; ++i) {
        halves[i / 4] |= static_cast<std::uint64_t>(codes[lane + i] & 0xffff) << (i % 4 * bits);
      }
      store(out, halves[0] | halves[1] << (4 * bits));
      store(out + 8, halves[1] >> (64 - 4 * bits));
    }
  }
}

/// What a block may write or read past its own bytes.
inline constexpr std::int64_t code_slack = 16;

SECATEUR_INLINE void unpack_block(const std::byte* in, int bits, std::int32_t* __restrict codes) {
  if (bits == 8) {
    for (int lane = 0; lane < 64; ++lane) {
      codes[lane] = load<std::uint8_t>(in + lane);
    }
  } else if (bits == 4) {
    for (std::size_t i = 0; i < 32; ++i) {
      const std::int32_t pair = load<std::uint8_t>(in + i);
      codes[2 * i] = pair & 15;
      codes[2 * i + 1] = pair >> 4;
    }
  } else {
    for (int lane = 0; lane < 64; ++lane) {
      codes[lane] =
          load<std::int32_t>(in + lane * bits / 8) >> (lane * bits % 8) & ((1 << bits) - 1);
    }
  }
}

/// Returns the first index that has no code, or `count`.
template <class Isa, class Real, class Op>
SECATEUR_INLINE std::int64_t pack_blocks(Op op, lane_scales& scales, std::int64_t count,
                                         block_source source, std::byte* out) {
  const int bits = op.format.bits;
  for (std::int64_t i = 0; i < count; i += 64, out += std::int64_t{8} * bits) {
    alignas(64) Real buffer[64];
    alignas(64) std::int32_t codes[64];
    const scale_columns lanes = scales.next();
    apply_to_block<Real, Real>(op, lanes, codes,
                               load_block<Isa, Real>(source, i, kept_at(source, i), 0, buffer));
    if (count - i < 64) [[unlikely]] {
      std::fill(codes + (count - i), codes + 64, 0);
    }
    if (const std::uint64_t bad = block_of<Isa, std::int32_t>(bytes_of(codes)).above(no_code - 1)) {
      return i + std::countr_zero(bad);
    }
    prefetch<64>(out, stream_distance / 4);
    pack_block(codes, bits, out);
  }
  return count;
}

template <class Op>
std::optional<std::int64_t> pack_by_op(cpu& ex, const Op& op, const scaled_units& scales,
                                       const masked_input<host>& in, std::byte* codes) {
  const int bits = op.format.bits;
  lowest_index nan;
  for_each_scaled_tile(ex, scales, [&](lane_scales& lanes, std::int64_t first, std::int64_t count) {
    alignas(64) std::byte buffer[tile_size * 2 + code_slack];
    std::byte* const target = codes + first / 8 * bits;
    const bool direct = count % 64 == 0 && (bits == 4 || bits == 8 || bits == 16);
    tile_reader reader(in.values, kept_of(in));
    const block_source source = reader.read(first, count);
    std::int64_t done = 0;
    dispatch_real(
        ex.instructions(), source.type, [&]<class Isa, class Real>(Isa /*isa*/, Real /*unused*/) {
          done = pack_blocks<Isa, Real>(op, lanes, count, source, direct ? target : buffer);
        });
    if (done < count) {
      nan.offer(first + done);
    } else if (!direct) {
      std::memcpy(target, buffer, static_cast<std::size_t>(ceil_div(count * bits, 8)));
    }
  });
  return nan.value();
}

template <class Isa, class Real, class Op>
SECATEUR_INLINE void unpack_blocks(Op op, lane_scales& scales, std::int64_t count,
                                   const std::byte* in, block_sink sink) {
  const int bits = op.format.bits;
  for (std::int64_t i = 0; i < count; i += 64, in += std::int64_t{8} * bits) {
    alignas(64) std::int32_t codes[64];
    alignas(64) Real results[64];
    prefetch<64>(in);
    unpack_block(in, bits, codes);
    apply_to_block<Real, std::int32_t>(op, scales.next(), results, bytes_of(codes));
    store_block<Isa>(results, sink, i);
  }
}

template <class Op>
void unpack_by_op(cpu& ex, const Op& op, const scaled_units& scales, const std::byte* codes,
                  const any_view<host>& out) {
  const int bits = op.format.bits;
  const bool streamed = is_worth_streaming(ex, out);
  for_each_scaled_tile(ex, scales, [&](lane_scales& lanes, std::int64_t first, std::int64_t count) {
    alignas(64) std::byte buffer[tile_size * 2 + code_slack];
    const std::byte* in = codes + first / 8 * bits;
    if (first + count + 64 > out.size()) {
      std::memset(buffer, 0, static_cast<std::size_t>(round_up(count, 64) / 8 * bits + code_slack));
      std::memcpy(buffer, in, static_cast<std::size_t>(ceil_div(count * bits, 8)));
      in = buffer;
    }
    write_tile(out, first, count, streamed, [&](const block_sink& sink) {
      dispatch_real(ex.instructions(), sink.type,
                    [&]<class Isa, class Real>(Isa /*isa*/, Real /*unused*/) {
                      unpack_blocks<Isa, Real>(op, lanes, count, in, sink);
                    });
    });
  });
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
