#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "secateur/cpu/access/elements.hpp"
#include "secateur/cpu/access/strips.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// A word of a mask is about as much work as this many weights.
inline constexpr std::int64_t word_cost = 2;

template <class Map, class... Pointers>
SECATEUR_INLINE void map_word_range(const Map& map, std::int64_t first, std::int64_t last,
                                    std::uint64_t* out, Pointers... inputs) {
  // Results wait in a local array, so the compiler may vectorise although `out` can be an input.
  constexpr std::int64_t step = 8;
  for (; first + step <= last; first += step) {
    std::uint64_t results[step];
    SECATEUR_UNROLL
    for (std::int64_t i = 0; i < step; ++i) {
      results[i] = map(load<std::uint64_t>(inputs + (first + i) * 8)...);
    }
    std::memcpy(out + first, results, sizeof results);
  }
  for (; first < last; ++first) {
    out[first] = map(load<std::uint64_t>(inputs + first * 8)...);
  }
}

template <class Map, class... Views>
void map_mask_words(cpu& ex, Map map, const writable_mask_view<host>& out, const Views&... inputs) {
  const std::int64_t whole = out.size() / 64;
  parallel_for(ex, {ex, whole, word_cost}, [&](int, std::int64_t first, std::int64_t last) {
    map_word_range(map, first, last, out.words(), inputs.data()...);
  });
  if (out.size() % 64 != 0) {
    out.words()[whole] = map(inputs.word(whole)...) & low_bits(out.size() % 64);
  }
}

template <class Term, class First, class... Rest>
std::uint64_t sum_mask_words(cpu& ex, Term term, const First& bits, const Rest&... others) {
  std::atomic<std::uint64_t> total = 0;
  const work_split work(ex, word_count(bits.size()), word_cost);
  parallel_for(ex, work, [&](int, std::int64_t first, std::int64_t last) {
    total += dispatch(ex.instructions(), [&](auto /*isa*/) {
      std::uint64_t sum = 0;
      for (std::int64_t i = first; i < last; ++i) {
        sum += term(i, bits.word(i), others.word(i)...);
      }
      return sum;
    });
  });
  return total;
}

template <class Bits>
void apply_tile(instruction_set set, bit_reader kept, const any_view<host>& in,
                const any_view<host>& out, std::int64_t first, std::int64_t count) {
  alignas(64) std::byte buffer[tile_size * sizeof(Bits)];
  const std::byte* const values = gather<Bits>(in.data(), in, first, count, buffer);
  scatter<Bits>(out.writable_data(), out, first, count, [&](std::byte* target) {
    blend<Bits>(set, values, -1, kept, first, count, 0, target);
  });
}

template <class Bits>
void apply_mask(cpu& ex, bit_reader kept, const any_view<host>& in, const any_view<host>& out) {
  parallel_tiles(ex, in.size(), [&](std::int64_t first, std::int64_t count) {
    apply_tile<Bits>(ex.instructions(), kept, in, out, first, count);
  });
}

/// The tiles of all the tensors are one range of work.
template <class InputAt>
void apply_masks(cpu& ex, std::int64_t tensors, const InputAt& input_at) {
  scratch_scope scratch(ex);
  auto* const starts = scratch.take<std::int64_t>(tensors + 1);
  starts[0] = 0;
  for (std::int64_t t = 0; t < tensors; ++t) {
    starts[t + 1] = starts[t] + ceil_div(input_at(t).values.size(), tile_size);
  }
  const work_split work(ex, starts[tensors], tile_size);
  parallel_for(ex, work, [&](int, std::int64_t tile, std::int64_t last) {
    auto t = std::upper_bound(starts, starts + tensors, tile) - starts - 1;
    for (; tile < last; tile = starts[++t]) {
      const masked_input<host> in = input_at(t);
      const std::int64_t end = std::min(in.values.size(), (last - starts[t]) * tile_size);
      visit_dtype(in.values.dtype(), [&]<class T>(T /*unused*/) {
        for (std::int64_t first = (tile - starts[t]) * tile_size; first < end; first += tile_size) {
          apply_tile<bits_of<T>>(ex.instructions(), kept_of(in), in.values, in.values, first,
                                 std::min(tile_size, end - first));
        }
      });
    }
  });
}

template <class Bits>
void pack_nonzero(cpu& ex, const std::byte* data, const layout& view, Bits significant,
                  std::uint64_t* words) {
  parallel_tiles(ex, view.size(), [&](std::int64_t first, std::int64_t count) {
    alignas(64) std::byte buffer[tile_size * sizeof(Bits)];
    const std::byte* const values = gather<Bits>(data, view, first, count, buffer);
    const auto flag = [values, significant](std::int64_t i) {
      return (load<Bits>(values + i * width<Bits>) & significant) != 0;
    };
    dispatch(ex.instructions(), [&](auto isa) {
      for (std::int64_t i = 0; i < count; i += 64) {
        std::int16_t flags[64] = {};
        if (count - i >= 64) {
          for (std::int64_t lane = 0; lane < 64; ++lane) {
            flags[lane] = flag(i + lane);
          }
        } else {
          for (std::int64_t lane = 0; lane < count - i; ++lane) {
            flags[lane] = flag(i + lane);
          }
        }
        words[(first + i) / 64] = block_of<decltype(isa), std::int16_t>(bytes_of(flags)).above(0);
      }
    });
  });
}

template <class Bits>
void unpack_bits(cpu& ex, bit_reader kept, Bits one, std::byte* data, const layout& view) {
  using wide = std::conditional_t<sizeof(Bits) == 1, std::int16_t, Bits>;
  alignas(64) wide ones[tile_size];
  std::fill_n(ones, tile_size, one);
  parallel_tiles(ex, view.size(), [&](std::int64_t first, std::int64_t count) {
    scatter<Bits>(data, view, first, count, [&](std::byte* target) {
      if constexpr (sizeof(Bits) == 1) {
        alignas(64) wide flags[tile_size];
        blend<wide>(ex.instructions(), bytes_of(ones), -1, kept, first, count, 0, bytes_of(flags));
        std::transform(flags, flags + count, target, [](wide flag) { return std::byte(flag); });
      } else {
        blend<wide>(ex.instructions(), bytes_of(ones), -1, kept, first, count, 0, target);
      }
    });
  });
}

/// Sets the bit of each unit in which `kept` has any element.
inline void find_units_with_bits(cpu& ex, bit_reader kept, const tiling& units,
                                 std::uint64_t* result) {
  const std::int64_t count = units.grid().size();
  if (count == 0) {
    return;
  }
  const strip_layout layout(units);
  clear_padding(result, count);
  const work_split work(ex, ceil_div(count, 64), units.block().size() * word_cost);
  parallel_for(ex, work, [&](int, std::int64_t first, std::int64_t last) {
    bit_writer out(result, first * 64);
    for (std::int64_t unit = first * 64, end = std::min(count, last * 64); unit < end;) {
      const strip some = layout.strip_at(unit, std::min<std::int64_t>(64, end - unit));
      std::uint64_t found = 0;
      for (std::int64_t line = 0; line < some.lines && found != low_bits(some.units); ++line) {
        const std::int64_t start = layout.line_start(some, line);
        if (layout.run() == 1) {
          found |= kept.word_at(start) & low_bits(some.units);
          continue;
        }
        for (std::int64_t i = 0; i < some.units; ++i) {
          const std::int64_t length = std::min(layout.run(), some.width - i * layout.run());
          found |= std::uint64_t{kept.any(start + i * layout.run(), length)} << i;
        }
      }
      out.append(found, some.units);
      unit += some.units;
    }
  });
}

/// Appends, for the elements [first, last), the bit of each one's unit.
inline void append_unit_bits(const strip_layout& layout, bit_reader chosen, std::int64_t first,
                             std::int64_t last, bit_writer& out) {
  while (first < last) {
    const std::int64_t column = first % layout.line_step();
    const std::int64_t end = std::min(last, first - column + layout.line_step());
    std::int64_t unit =
        layout.first_unit_of_line(first / layout.line_step()) + column / layout.run();
    if (layout.run() == 1) {
      out.append(chosen, unit, end - first);
    } else {
      for (std::int64_t length = layout.run() - column % layout.run(); first < end;
           first += length, length = layout.run()) {
        out.repeat(chosen[unit++], std::min(length, end - first));
      }
    }
    first = end;
  }
}

/// Gives each element the bit of its unit or, if `intersect`, clears it where its unit's is clear.
inline void spread_unit_bits(cpu& ex, bit_reader chosen, const tiling& units, std::uint64_t* words,
                             bool intersect) {
  const std::int64_t size = units.shape().size();
  if (size == 0) {
    return;
  }
  const strip_layout layout(units);
  parallel_for(ex, {ex, word_count(size), word_cost},
               [&](int, std::int64_t word, std::int64_t last) {
                 constexpr std::int64_t step = 1024;
                 for (; word < last; word += step) {
                   const std::int64_t count = std::min(step, last - word);
                   const std::int64_t end = std::min(size, (word + count) * 64);
                   std::uint64_t staged[step];
                   std::uint64_t* const target = intersect ? staged : words + word;
                   clear_padding(target, end - word * 64);
                   {
                     bit_writer out(target, 0);
                     append_unit_bits(layout, chosen, word * 64, end, out);
                   }
                   for (std::int64_t i = 0; intersect && i < count; ++i) {
                     words[word + i] &= staged[i];
                   }
                 }
               });
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
