#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "secateur/core/range.hpp"
#include "secateur/cpu/access/blocks.hpp"
#include "secateur/cpu/access/strips.hpp"
#include "secateur/cpu/simd/extremes.hpp"

// Ranges from stored bits, which order as magnitudes do on each side of zero. Nothing is widened or
// tested until the end, where a value that was not finite shows as an end that is not.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Three integers for each lane, which between them hold its lowest and highest number.
template <class Bits, std::int64_t Lanes = 64>
struct extremes {
  using unsigned_bits = std::make_unsigned_t<Bits>;
  static constexpr Bits lowest = std::numeric_limits<Bits>::min();

  SECATEUR_INLINE void clear() {
    SECATEUR_INDEPENDENT
    for (std::int64_t lane = 0; lane < Lanes; ++lane) {
      signed_max[lane] = lowest;
      unsigned_max[lane] = 0;
      unsigned_min[lane] = std::numeric_limits<unsigned_bits>::max();
    }
  }

  /// Joins `Lanes` integers into each of the three.
  template <class Isa>
  SECATEUR_INLINE void join(const void* to_signed_max, const void* to_max, const void* to_min) {
    SECATEUR_UNROLL
    for (std::int64_t lane = 0; lane < Lanes; lane += 64 / width<Bits>) {
      const std::int64_t offset = lane * width<Bits>;
      keep_extreme<true>(Isa{}, signed_max + lane,
                         static_cast<const std::byte*>(to_signed_max) + offset);
      keep_extreme<true>(Isa{}, unsigned_max + lane,
                         static_cast<const std::byte*>(to_max) + offset);
      keep_extreme<false>(Isa{}, unsigned_min + lane,
                          static_cast<const std::byte*>(to_min) + offset);
    }
  }

  /// Takes in those of 64 elements whose bit is set. Element i goes to lane i mod `Lanes`.
  template <class Isa>
  SECATEUR_INLINE void take(const std::byte* data, std::uint64_t kept) {
    if (kept == ~std::uint64_t{0}) [[likely]] {
      SECATEUR_UNROLL
      for (std::int64_t i = 0; i < 64 * width<Bits>; i += Lanes * width<Bits>) {
        join<Isa>(data + i, data + i, data + i);
      }
      return;
    }
    alignas(64) Bits blended[3][64];
    const block_of<Isa, Bits> values(data);
    values.store_kept(bytes_of(blended[0]), kept, lowest);
    values.store_kept(bytes_of(blended[1]), kept, 0);
    values.store_kept(bytes_of(blended[2]), kept, -1);
    SECATEUR_UNROLL
    for (std::int64_t i = 0; i < 64; i += Lanes) {
      join<Isa>(blended[0] + i, blended[1] + i, blended[2] + i);
    }
  }

  /// Takes in `line_streams` lines of `Lanes` elements, `step` bytes apart.
  template <class Isa>
  SECATEUR_INLINE void take_lines(const std::byte* data, std::int64_t step, std::int64_t ahead) {
    for (std::int64_t lane = 0; lane < Lanes; lane += 64 / width<Bits>, data += 64) {
      extremes<Bits, 64 / width<Bits>> own;
      own.clear();
      SECATEUR_UNROLL
      for (int line = 0; line < line_streams; ++line) {
        const std::byte* const more = data + line * step;
        prefetch<64>(more, ahead);
        own.template join<Isa>(more, more, more);
      }
      keep_extreme<true>(Isa{}, signed_max + lane, bytes_of(own.signed_max));
      keep_extreme<true>(Isa{}, unsigned_max + lane, bytes_of(own.unsigned_max));
      keep_extreme<false>(Isa{}, unsigned_min + lane, bytes_of(own.unsigned_min));
    }
  }

  /// Puts the extremes of all lanes in one lane of `out`.
  SECATEUR_INLINE void reduce(extremes<Bits>& out, std::int64_t place) const {
    Bits signed_most = lowest;
    unsigned_bits most = 0;
    unsigned_bits least = std::numeric_limits<unsigned_bits>::max();
    for (std::int64_t lane = 0; lane < Lanes; ++lane) {
      signed_most = at_least(signed_most, signed_max[lane]);
      most = at_least(most, unsigned_max[lane]);
      least = at_most(least, unsigned_min[lane]);
    }
    out.signed_max[place] = signed_most;
    out.unsigned_max[place] = most;
    out.unsigned_min[place] = least;
  }

  /// Writes each lane's range, with +0 for -0. Returns false if any lane met a value that is not
  /// finite.
  template <class Isa>
  SECATEUR_INLINE bool to_ranges(dtype type, value_range* __restrict ranges) const {
    constexpr auto sign = static_cast<unsigned_bits>(lowest);
    const auto infinity = static_cast<unsigned_bits>(sizeof(Bits) == 4         ? 0x7f800000
                                                     : type == dtype::bfloat16 ? 0x7f80
                                                                               : 0x7c00);
    alignas(64) unsigned_bits ends[2][64];
    unsigned_bits largest = 0;
    for (std::int64_t lane = 0; lane < 64; ++lane) {
      const auto signed_most = static_cast<unsigned_bits>(signed_max[lane]);
      const unsigned_bits most = unsigned_max[lane];
      const unsigned_bits least = unsigned_min[lane];
      const unsigned_bits low = most >= sign ? most : least;
      const unsigned_bits high = signed_most >= sign ? least : signed_most;
      ends[0][lane] = least > most ? infinity : low;
      ends[1][lane] = least > most ? infinity | sign : high;
      largest =
          at_least(largest, at_least<unsigned_bits>(most & (sign - 1), signed_most & (sign - 1)));
    }
    alignas(64) float wide[2][64];
    const std::byte* reals[2];
    for (int end = 0; end < 2; ++end) {
      reals[end] = bytes_of(ends[end]);
      if constexpr (sizeof(Bits) == 2) {
        if (type == dtype::bfloat16) {
          Isa::template widen<bfloat16>(reals[end], wide[end]);
        } else {
          Isa::template widen<half>(reals[end], wide[end]);
        }
        reals[end] = bytes_of(wide[end]);
      }
    }
    SECATEUR_INDEPENDENT
    for (std::int64_t lane = 0; lane < 64; ++lane) {
      ranges[lane].low = load<float>(reals[0] + 4 * lane) + 0.0F;
      ranges[lane].high = load<float>(reals[1] + 4 * lane) + 0.0F;
    }
    return largest < infinity;
  }

  alignas(64) Bits signed_max[Lanes];
  alignas(64) unsigned_bits unsigned_max[Lanes];
  alignas(64) unsigned_bits unsigned_min[Lanes];
};

/// One range for every `run` elements, of which there are at most 64 runs. It joins those that are
/// there unless they are `fresh`. Only a source of fewer than 64 elements is read past its end.
template <class Isa, class Bits>
SECATEUR_INLINE bool take_runs(block_source source, std::int64_t count, std::int64_t run,
                               bool fresh, value_range* ranges) {
  extremes<Bits> of_runs;
  of_runs.clear();
  std::int64_t runs = 0;
  for (std::int64_t start = 0; start < count; start += run, ++runs) {
    const std::int64_t end = std::min(count, start + run);
    constexpr std::int64_t step = 64 / width<Bits>;
    extremes<Bits, step> lanes;
    lanes.clear();
    const bool whole = !source.kept && (end - start) % step == 0;
    for (std::int64_t i = start; whole && i < end; i += step) {
      const std::byte* const data = source.data + i * width<Bits>;
      prefetch<64>(data, source.ahead);
      lanes.template join<Isa>(data, data, data);
    }
    for (std::int64_t next = start; !whole && next < end; next += 64) {
      // The last block overlaps the one before it.
      const std::int64_t i = std::max<std::int64_t>(std::min(next, end - 64), 0);
      std::uint64_t kept = kept_at(source, i);
      if (end - start < 64) [[unlikely]] {
        kept &= low_bits(end - i) & ~low_bits(start - i);
      }
      prefetch<64 * sizeof(Bits)>(source.data + next * width<Bits>, source.ahead);
      lanes.template take<Isa>(source.data + i * width<Bits>, kept);
    }
    lanes.reduce(of_runs, runs);
  }
  alignas(64) std::byte room[64 * sizeof(value_range)];
  auto* const found = fresh && runs == 64 ? ranges : reinterpret_cast<value_range*>(room);
  const bool finite = of_runs.template to_ranges<Isa>(source.type, found);
  for (std::int64_t i = 0; found != ranges && i < runs; ++i) {
    ranges[i] = fresh ? found[i] : ranges[i].joined(found[i]);
  }
  return finite;
}

template <class Bits>
bool join_runs(instruction_set set, const block_source& source, std::int64_t count,
               std::int64_t run, bool fresh, value_range* ranges) {
  return dispatch(set, [&](auto isa) {
    return take_runs<decltype(isa), Bits>(source, count, run, fresh, ranges);
  });
}

/// How many bytes ahead to prefetch when a strip is read line by line.
inline std::int64_t distance_in(const strip_layout& layout, const strip& units,
                                std::int64_t element_bytes) {
  const std::int64_t line_bytes = layout.line_step() * element_bytes;
  return units.lines > 1 && units.width <= tile_size
             ? std::max(line_bytes, stream_distance / line_bytes * line_bytes)
             : stream_distance;
}

// These two write the ranges of a strip that has lines, or return false for a value that is not
// finite.

/// A strip that is not contiguous has one unit, or at most 64 within a tile.
template <class Bits>
bool find_in_runs(instruction_set set, const masked_input<host>& in, const strip_layout& layout,
                  const strip& units, value_range* ranges) {
  tile_reader reader(in.values, kept_of(in));
  const std::int64_t run = layout.run();
  const bool in_place = in.values.is_contiguous();
  const std::int64_t longest = in_place ? 64 * run : tile_size;
  const std::int64_t ahead = distance_in(layout, units, width<Bits>);
  for (std::int64_t line = 0; line < units.lines; ++line) {
    const std::int64_t start = layout.line_start(units, line);
    for (std::int64_t column = 0, unit = 0; column < units.width;
         column += longest, unit += in_place ? 64 : 0) {
      const std::int64_t first = start + column;
      const std::int64_t count = std::min(longest, units.width - column);
      const block_source source = in_place && count >= 64
                                      ? block_source{in.values.data() + first * width<Bits>,
                                                     in.values.dtype(), kept_of(in), first, ahead}
                                      : reader.read(first, count, ahead);
      const bool fresh = line == 0 && (in_place || column == 0);
      if (!join_runs<Bits>(set, source, count, run, fresh, ranges + unit)) {
        return false;
      }
    }
  }
  return true;
}

/// For a contiguous tensor. `room` takes the extremes of the strip's columns, in whole blocks.
template <class Bits>
bool find_in_columns(instruction_set set, const masked_input<host>& in, const strip_layout& layout,
                     const strip& units, std::byte* room, value_range* ranges) {
  auto* const columns = reinterpret_cast<extremes<Bits>*>(room);
  const std::byte* const data = in.values.data();
  const bit_reader kept = kept_of(in);
  const std::int64_t size = layout.size();
  const std::int64_t run = layout.run();
  return dispatch(set, [=, &layout, &units, type = in.values.dtype()]<class Isa>(Isa /*isa*/) {
    for (std::int64_t column = 0; column < units.width; column += 64) {
      columns[column / 64].clear();
    }
    layout.for_each_group(units, line_streams, [&](line_group at) SECATEUR_INLINE_LAMBDA {
      const bool streams = !kept && at.lines == line_streams;
      for (std::int64_t column = 0; column < at.width; column += 64) {
        extremes<Bits>& own = columns[column / 64];
        const std::int64_t ahead = at.distance<Bits>(column);
        if (streams && column + 64 <= at.width) {
          own.template take_lines<Isa>(data + (at.first + column) * width<Bits>,
                                       at.step * width<Bits>, ahead);
          continue;
        }
        const std::uint64_t inside = low_bits(at.width - column);
        for (std::int64_t line = 0, i = at.first + column; line < at.lines; ++line, i += at.step) {
          const std::byte* block = data + i * width<Bits>;
          prefetch<64 * sizeof(Bits)>(block, ahead);
          alignas(64) std::byte last[64 * sizeof(Bits)];
          if (i + 64 > size) [[unlikely]] {
            std::memset(last, 0, sizeof last);
            std::copy(block, data + size * width<Bits>, last);
            block = last;
          }
          own.template take<Isa>(block, kept ? kept.word_at(i) & inside : inside);
        }
      }
    });
    bool finite = true;
    value_range range;
    for (std::int64_t column = 0, unit = 0, left = run; column < units.width; column += 64) {
      value_range found[64];
      const bool direct = run == 1 && column + 64 <= units.width;
      finite &= columns[column / 64].template to_ranges<Isa>(type, direct ? ranges + unit : found);
      unit += direct ? 64 : 0;
      for (std::int64_t i = 0; !direct && i < std::min<std::int64_t>(64, units.width - column);
           ++i) {
        ranges[unit] = range = range.joined(found[i]);
        if (--left == 0) {
          range = {};
          left = run;
          ++unit;
        }
      }
    }
    return finite;
  });
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
