#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "secateur/core/range.hpp"
#include "secateur/cpu/access/strips.hpp"
#include "secateur/cpu/simd/vectors_x86.hpp"

// Brings the scales of every kind of unit into one of two forms that a kernel reads cheaply.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// How many neighbours share an entry of a span. Only float grids have standard groups of 16, and
/// an integer grid pays for the ends of its range with each entry.
constexpr std::int64_t sharing_of(bool float_grid) { return float_grid ? 16 : 32; }

/// The scales of some whole blocks of 64 elements.
struct scale_span {
  scale_columns columns;
  std::int64_t count;
  /// If so, element i has entry i, and otherwise `(start + i / sharing * pace) >> 32`.
  bool by_element;
  std::uint64_t start = 0;
  std::uint64_t pace = 0;
};

constexpr scale_columns from_unit(scale_columns columns, std::int64_t unit) {
  return {columns.steps + unit, columns.inverses + unit, columns.zero_points + unit};
}

/// As `scale_spans` below, for elements that all lie in the unit of the first. It starts sooner.
class spans_of_unit {
 public:
  spans_of_unit(const strip_layout& layout, scale_columns columns, std::int64_t first)
      : columns_(from_unit(columns, layout.first_unit_of_line(first / layout.line_step()) +
                                        first % layout.line_step() / layout.run())) {}

  [[nodiscard]] scale_span next(std::int64_t most) const { return {columns_, most, false}; }

 private:
  scale_columns columns_;
};

/// Gives one span after another, from any element on.
class scale_spans {
 public:
  scale_spans(instruction_set set, const strip_layout& layout, scale_columns columns,
              std::int64_t sharing, std::int64_t first)
      : set_(set),
        layout_(layout),
        cursor_(layout, first),
        columns_(columns),
        sharing_(sharing),
        next_(first) {}

  /// At least one block, and at most `most` elements, a multiple of 64. Past the tensor's end the
  /// scales are any of its own. The span is valid until the next call.
  [[gnu::noinline]] scale_span next(std::int64_t most) {
    const scale_span span = find(most);
    next_ += span.count;
    return span;
  }

 private:
  /// Shorter spans would cost more in calls than writing out their scales does.
  static constexpr std::int64_t shortest = 256;
  static constexpr std::int64_t room = 512;
  /// Up to these two, `pace` is exact: its error over a span stays below 1 / run.
  static constexpr std::int64_t longest_run = 1 << 16;
  static constexpr std::int64_t longest_span = 1 << 23;

  scale_span find(std::int64_t most) {
    const scale_columns here = from_unit(columns_, cursor_.unit());
    const std::int64_t run = layout_.run();
    if (cursor_.left() < most && run >= sharing_ && run <= longest_run && run % sharing_ == 0) {
      const std::int64_t column = next_ % layout_.line_step();
      const std::int64_t rest = layout_.line_step() - column;
      if (column % sharing_ == 0 && rest >= std::min(most, shortest)) {
        const std::int64_t count = std::min({most, rest / 64 * 64, longest_span});
        const auto pace = static_cast<std::uint64_t>(ceil_div(sharing_ << 32, run));
        cursor_ = unit_cursor(layout_, next_ + count);
        return {here, count, false, static_cast<std::uint64_t>(column % run / sharing_) * pace,
                pace};
      }
    }
    if (cursor_.left() >= std::min(most, shortest)) {
      const std::int64_t count = std::min(most, cursor_.left() / 64 * 64);
      cursor_.advance(count);
      return {here, count, cursor_.unit_steps()};
    }
    const std::int64_t count = dispatch(
        set_, [&](auto isa) { return write_out<simd_vector<decltype(isa), float>>(most); });
    return {{written_[0], written_[1], written_[2]}, count, true};
  }

  /// An entry for each element, up to the block in which a long piece starts.
  template <class Floats>
  SECATEUR_INLINE std::int64_t write_out(std::int64_t most) {
    const std::int64_t run = layout_.run();
    const std::int64_t line = layout_.line_step();
    std::int64_t rest = line - next_ % line;
    std::int64_t count = std::min(most, room);
    for (std::int64_t done = 0; done < count;) {
      if (cursor_.left() >= shortest + 64) {
        count = round_up(done, 64);
      }
      const scale_columns from = from_unit(columns_, cursor_.unit());
      const std::int64_t first = done;
      const std::int64_t length = std::min(cursor_.left(), count - done);
      if (cursor_.unit_steps()) {
        copy<Floats>(from, length, done);
        cursor_.advance(length);
        done += length;
      } else {
        // Whole runs may follow on the line. The cursor is kept out of their loop, which is faster.
        repeat<Floats>(from[0], length, done);
        const std::int64_t end = std::min(count, done + rest);
        std::int64_t runs = 0;
        for (done += length; done + run <= end && run < shortest; done += run) {
          repeat<Floats>(from[++runs], run, done);
        }
        for (cursor_.advance(length); runs > 0; --runs) {
          cursor_.advance(run);
        }
      }
      rest = rest == done - first ? line : rest - (done - first);
    }
    return count;
  }

  /// May write one vector too many.
  template <class Floats>
  SECATEUR_INLINE void repeat(unit_scale scale, std::int64_t count, std::int64_t at) {
    const Floats copies[] = {scale.step, scale.inverse, scale.zero_point};
    for (std::int64_t i = 0; i < count; i += Floats::size) {
      SECATEUR_UNROLL
      for (int column = 0; column < 3; ++column) {
        std::memcpy(written_[column] + at + i, &copies[column].lanes, sizeof(Floats));
      }
    }
  }

  template <class Floats>
  SECATEUR_INLINE void copy(scale_columns from, std::int64_t count, std::int64_t at) {
    const float* const columns[] = {from.steps, from.inverses, from.zero_points};
    std::int64_t i = 0;
    for (; i + Floats::size <= count; i += Floats::size) {
      SECATEUR_UNROLL
      for (int column = 0; column < 3; ++column) {
        typename Floats::native wide;
        std::memcpy(&wide, columns[column] + i, sizeof wide);
        std::memcpy(written_[column] + at + i, &wide, sizeof wide);
      }
    }
    for (; i < count; ++i) {
      SECATEUR_UNROLL
      for (int column = 0; column < 3; ++column) {
        written_[column][at + i] = columns[column][i];
      }
    }
  }

  alignas(64) float written_[3][room + 16];
  instruction_set set_;
  strip_layout layout_;
  unit_cursor cursor_;
  scale_columns columns_;
  std::int64_t sharing_;
  std::int64_t next_;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
