#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>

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
  // `out` can be an input, but only word for word.
  constexpr std::int64_t step = 32;
  for (; first + step <= last; first += step) {
    (prefetch<step * 8>(inputs + first * 8), ...);
    SECATEUR_INDEPENDENT
    for (std::int64_t i = 0; i < step; ++i) {
      out[first + i] = map(load<std::uint64_t>(inputs + (first + i) * 8)...);
    }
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
      std::int64_t i = first;
      for (const std::int64_t whole = std::min(last, bits.size() / 64); i + 8 <= whole; i += 8) {
        prefetch<64>(bits.data() + 8 * i);
        (prefetch<64>(others.data() + 8 * i), ...);
        SECATEUR_UNROLL
        for (std::int64_t j = i; j < i + 8; ++j) {
          sum += term(j, load<std::uint64_t>(bits.data() + 8 * j),
                      load<std::uint64_t>(others.data() + 8 * j)...);
        }
      }
      for (; i < last; ++i) {
        sum += term(i, bits.word(i), others.word(i)...);
      }
      return sum;
    });
  });
  return total;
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

/// Calls `visit(unit, done in it, length)` for the parts of lines that make up the `count` elements
/// from `first` on, with the unit that each starts in.
template <class Visitor>
SECATEUR_INLINE void for_each_line_part(const strip_layout& layout, std::int64_t first,
                                        std::int64_t count, const Visitor& visit) {
  std::int64_t line = first / layout.line_step();
  for (std::int64_t column = first % layout.line_step(); count > 0; column = 0, ++line) {
    const std::int64_t length = std::min(count, layout.line_step() - column);
    visit(layout.first_unit_of_line(line) + column / layout.run(), column % layout.run(), length);
    count -= length;
  }
}

/// Writes the bit of each one's unit for the `count` elements from `first` on. What follows the
/// last bit in its word is unspecified.
inline void write_unit_bits(instruction_set set, const strip_layout& layout, bit_reader chosen,
                            std::int64_t first, std::int64_t count, std::uint64_t* words) {
  if (layout.run() == 1) {
    clear_padding(words, count);
    bit_writer out(words, 0);
    return for_each_line_part(layout, first, count,
                              [&](std::int64_t unit, std::int64_t /*done*/, std::int64_t length) {
                                out.append(chosen, unit, length);
                              });
  }
  dispatch(set, [&](auto /*isa*/) {
    const bit_reader bits = chosen;
    std::uint64_t* const out = words;
    const std::int64_t run = layout.run();
    const std::int64_t last_vector = word_count(count) - 8;
    std::int64_t bit = 0;
    std::uint64_t started = 0;
    const auto fill_runs = [&](std::int64_t unit, std::int64_t done, std::int64_t length) {
      const std::int64_t line_end = bit + length;
      for (std::int64_t next = bit - done + run; bit < line_end; next += run, ++unit) {
        const std::int64_t end = std::min(next, line_end);
        const std::uint64_t fill = std::uint64_t{0} - std::uint64_t{bits[unit]};
        // Vectors may reach past the run, since the next one writes over them.
        std::int64_t word = (bit >> 6) + 1;
        for (; word * 64 < end && word <= last_vector; word += 8) {
          std::fill_n(out + word, 8, fill);
        }
        for (; word * 64 < end; ++word) {
          out[word] = fill;
        }
        const std::uint64_t mixed = fill ^ ((fill ^ started) & low_bits(bit & 63));
        out[bit >> 6] = mixed;
        started = end >> 6 == bit >> 6 ? mixed : fill;
        bit = end;
      }
    };
    for_each_line_part(layout, first, count, fill_runs);
  });
}

/// Gives each element the bit of its unit or, if `intersect`, clears it where its unit's is clear.
inline void spread_unit_bits(cpu& ex, bit_reader chosen, const tiling& units, std::uint64_t* words,
                             bool intersect) {
  const std::int64_t size = units.shape().size();
  if (size == 0) {
    return;
  }
  constexpr std::int64_t step = 1024;
  constexpr std::int64_t longest_period = 16384;
  const strip_layout layout(units);
  // Where all lines have the same units, as with input channels, the mask's bytes repeat.
  const std::int64_t line = layout.line_step();
  const std::int64_t period = line / std::gcd(line, 8);
  const bool repeats = period <= longest_period && layout.first_unit_of_line(size / line - 1) == 0;
  const auto spread = [&](int, std::int64_t first, std::int64_t last) {
    const auto write = [&](std::int64_t word, std::int64_t count, std::uint64_t* out) {
      write_unit_bits(ex.instructions(), layout, chosen, word * 64,
                      std::min(count * 64, size - word * 64), out);
    };
    if (!repeats && !intersect) {
      return write(first, last - first, words + first);
    }
    alignas(64) std::uint64_t staged[step + longest_period / 8];
    if (repeats) {
      const std::int64_t needed = std::min(period + 8 * step, 8 * (last - first));
      write(first, ceil_div(std::min(period, needed), 8), staged);
      for (std::int64_t done = period; done < needed; done *= 2) {
        std::copy_n(bytes_of(staged), std::min(done, needed - done), bytes_of(staged) + done);
      }
    }
    for (std::int64_t word = first; word < last; word += step) {
      const std::int64_t count = std::min(step, last - word);
      if (!repeats) {
        write(word, count, staged);
      }
      const std::byte* const bits = bytes_of(staged) + (repeats ? 8 * (word - first) % period : 0);
      if (intersect) {
        dispatch(ex.instructions(), [count, bits, out = words + word](auto /*isa*/) {
          map_word_range(std::bit_and{}, 0, count, out, bytes_of(out), bits);
        });
      } else {
        std::copy_n(bits, 8 * count, bytes_of(words + word));
      }
    }
  };
  parallel_for(ex, {ex, word_count(size), word_cost}, spread);
  words[(size - 1) / 64] &= low_bits((size - 1) % 64 + 1);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
