#pragma once

#include <algorithm>
#include <cstdint>

#include "secateur/core/unit.hpp"
#include "secateur/cpu/threads/parallel.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Neighbouring units along the fastest axis. Their elements are `lines` row-major ranges of
/// `width` elements each; on every line, each unit in turn has `run` of them, and the last has the
/// rest.
struct strip {
  std::int64_t first_unit = 0;
  std::int64_t units = 0;
  std::int64_t first_element = 0;
  std::int64_t width = 0;
  std::int64_t lines = 1;
  std::int64_t extents[max_rank] = {};  ///< Of the units on the slower axes.
};

/// How many lines, of all operands together, a kernel reads side by side.
inline constexpr int line_streams = 8;

/// Evenly spaced lines that a kernel takes together, block of columns by block. All is in elements.
struct line_group {
  /// How many bytes ahead of a column to prefetch: along its line, and then in the next group.
  template <class T>
  [[nodiscard]] SECATEUR_INLINE std::int64_t distance(std::int64_t column) const {
    constexpr std::int64_t size = sizeof(T);
    constexpr std::int64_t lead = 1024 / size;
    return size * (width <= lead ? ahead : column + lead < width ? lead : ahead + lead - width);
  }

  std::int64_t first;
  std::int64_t width;
  std::int64_t lines;
  std::int64_t step;
  std::int64_t ahead;  ///< From `first` to the group that is worth prefetching.
};

/// Cuts a tiling into strips.
class strip_layout : merged_tiling {
 public:
  explicit strip_layout(const tiling& units) : merged_tiling(units) {}

  /// The consecutive elements that one unit has on one line.
  [[nodiscard]] std::int64_t run() const { return blocks[0]; }
  /// The distance between consecutive lines, in elements, except where a slower axis steps.
  [[nodiscard]] std::int64_t line_step() const { return sizes[0]; }
  /// The elements of the whole tensor.
  [[nodiscard]] std::int64_t size() const { return steps[rank - 1] * sizes[rank - 1]; }

  /// The longest strip of at most `most` units that starts with `unit`.
  [[nodiscard]] strip strip_at(std::int64_t unit, std::int64_t most) const {
    strip result{.first_unit = unit};
    for (int axis = 0; axis < rank; ++axis) {
      const std::int64_t grid = ceil_div(sizes[axis], blocks[axis]);
      const std::int64_t start = unit % grid * blocks[axis];
      if (axis == 0) {
        result.units = std::min(most, grid - unit % grid);
        result.width = std::min(result.units * run(), sizes[0] - start);
      } else {
        result.extents[axis] = std::min(blocks[axis], sizes[axis] - start);
        result.lines *= result.extents[axis];
      }
      result.first_element += start * steps[axis];
      unit /= grid;
    }
    return result;
  }

  /// The row-major index of the first element on one line of a strip.
  [[nodiscard]] std::int64_t line_start(const strip& units, std::int64_t line) const {
    std::int64_t start = units.first_element;
    for (int axis = 1; axis < rank - 1; ++axis) {
      start += line % units.extents[axis] * steps[axis];
      line /= units.extents[axis];
    }
    return start + line * steps[rank - 1];
  }

  /// Calls `visit(line_group)` for all the lines of a strip in order, up to `most` at a time.
  template <class Visitor>
  void for_each_group(const strip& units, std::int64_t most, const Visitor& visit) const {
    // Narrow lines are little work, and one group on would be too late to prefetch.
    const std::int64_t groups_ahead = std::max<std::int64_t>(1024 / (most * units.width), 1);
    const std::int64_t even = rank > 2 ? units.extents[1] : units.lines;
    for (std::int64_t line = 0; line < units.lines; line += even) {
      const std::int64_t start = line_start(units, line);
      for (std::int64_t i = 0; i < even; i += most) {
        visit(line_group{start + i * line_step(), units.width, std::min(most, even - i),
                         line_step(), groups_ahead * most * line_step()});
      }
    }
  }

  /// The first unit on the line of the whole tensor that has this index.
  [[nodiscard]] std::int64_t first_unit_of_line(std::int64_t line) const {
    std::int64_t unit = 0;
    std::int64_t step = ceil_div(sizes[0], run());
    for (int axis = 1; axis < rank; ++axis) {
      unit += line % sizes[axis] / blocks[axis] * step;
      step *= ceil_div(sizes[axis], blocks[axis]);
      line /= sizes[axis];
    }
    return unit;
  }

 private:
  friend class unit_cursor;
};

/// Narrows a strip to one of `parts` pieces: some of its lines, or else a stretch of its only unit.
inline strip part_of(const strip_layout& layout, strip whole, std::int64_t part,
                     std::int64_t parts) {
  const int slowest =
      static_cast<int>(std::find_if(std::rbegin(whole.extents), std::rend(whole.extents),
                                    [](std::int64_t extent) { return extent > 1; })
                           .base() -
                       whole.extents - 1);
  std::int64_t& extent = slowest > 0 ? whole.extents[slowest] : whole.width;
  const std::int64_t step = slowest > 0       ? ceil_div(extent, parts)
                            : whole.units > 1 ? extent
                                              : round_up(ceil_div(extent, parts), tile_size);
  const std::int64_t start = std::min(extent, part * step);
  const std::int64_t length = std::min(step, extent - start);
  if (length == 0) {
    whole.lines = 0;
    return whole;
  }
  if (slowest > 0) {
    whole.first_element = layout.line_start(whole, whole.lines / extent * start);
    whole.lines = whole.lines / extent * length;
  } else {
    whole.first_element += start;
  }
  extent = length;
  return whole;
}

/// Shares out a pass over units. Strips hold up to `batch` units and, where they are few and large,
/// are cut into `parts` pieces. Those do not depend on the executor, so neither do sums.
struct strip_plan {
  strip_plan(const tiling& tiles, std::int64_t most_units)
      : layout(tiles),
        units(tiles.grid().size()),
        unit_size(tiles.block().size()),
        batch(std::min(units, most_units)),
        batches(ceil_div(units, batch)),
        parts(std::clamp<std::int64_t>(
            std::min({batch * unit_size >> 16, unit_size >> 9, 256 / batches}), 1, 256)) {}

  /// Joins strips up to about 16,384 elements while every thread still has work, since memory gives
  /// long stretches of a line much faster than short ones. The parts stay as they are.
  void widen(cpu& ex) {
    constexpr std::int64_t widest = 1 << 14;
    const std::int64_t shares =
        ex.threads() == 1 ? 1 : ceil_div(4 * std::int64_t{ex.threads()}, parts);
    const std::int64_t wanted = std::max(shares, ceil_div(units, ceil_div(widest, layout.run())));
    batch = std::max(batch, ceil_div(units, wanted));
    batches = ceil_div(units, batch);
  }

  /// The width of the widest strip, in whole blocks of 64.
  [[nodiscard]] std::int64_t padded_width() const {
    return round_up(std::min(batch * layout.run(), layout.line_step()), 64);
  }

  [[nodiscard]] work_split work(cpu& ex) const {
    return {ex, batches * parts, batch * unit_size / parts};
  }

  /// Calls `visit(part, strip)` for the items [item, last) of `work`.
  template <class Visitor>
  void for_each_strip(std::int64_t item, std::int64_t last, const Visitor& visit) const {
    while (item < last) {
      const std::int64_t part = item / batches;
      const std::int64_t stop = std::min(last, (part + 1) * batches);
      const std::int64_t end = std::min(units, (stop - part * batches) * batch);
      for (std::int64_t unit = (item - part * batches) * batch; unit < end;) {
        const strip whole = layout.strip_at(unit, std::min(batch, end - unit));
        visit(part, parts > 1 ? part_of(layout, whole, part, parts) : whole);
        unit += whole.units;
      }
      item = stop;
    }
  }

  strip_layout layout;
  std::int64_t units;
  std::int64_t unit_size;
  std::int64_t batch;
  std::int64_t batches;
  std::int64_t parts;
};

/// Walks a tensor in row-major order and knows each element's unit, with no division after the
/// start. Past the last element it starts again.
class unit_cursor {
 public:
  unit_cursor(const strip_layout& layout, std::int64_t first) : layout_(layout) {
    std::int64_t rest = first / layout.line_step();
    line_unit_ = layout.first_unit_of_line(rest);
    std::int64_t step = 1;
    for (int axis = 1; axis < layout.rank; ++axis) {
      step *= ceil_div(layout.sizes[axis - 1], layout.blocks[axis - 1]);
      const std::int64_t index = rest % layout.sizes[axis];
      axes_[axis] = {step, index, index / layout.blocks[axis], index % layout.blocks[axis]};
      rest /= layout.sizes[axis];
    }
    const std::int64_t column = first % layout.line_step();
    unit_ = line_unit_ + column / layout.run();
    start_piece(layout.line_step() - column, column % layout.run());
  }

  [[nodiscard]] std::int64_t unit() const { return unit_; }
  /// Whether each element of a line has the next unit. If not, a piece has a single unit.
  [[nodiscard]] bool unit_steps() const { return layout_.run() == 1; }
  /// The elements left in this piece: the rest of the line if the unit steps, else of the run.
  [[nodiscard]] std::int64_t left() const { return left_; }

  /// Moves on by at most `left()` elements.
  SECATEUR_INLINE void advance(std::int64_t count) {
    left_ -= count;
    if (left_ > 0) {
      unit_ += unit_steps() ? count : 0;
    } else if (beyond_ > 0) {
      ++unit_;
      left_ = std::min(beyond_, layout_.run());
      beyond_ -= left_;
    } else {
      next_line();
    }
  }

 private:
  struct position {
    std::int64_t unit_step;
    std::int64_t index;
    std::int64_t block;
    std::int64_t in_block;
  };

  void start_piece(std::int64_t left_in_line, std::int64_t done_in_run) {
    left_ = unit_steps() ? left_in_line : std::min(left_in_line, layout_.run() - done_in_run);
    beyond_ = left_in_line - left_;
  }

  void next_line() {
    for (int axis = 1; axis < layout_.rank; ++axis) {
      position& at = axes_[axis];
      if (++at.index < layout_.sizes[axis]) {
        if (++at.in_block == layout_.blocks[axis]) {
          at = {at.unit_step, at.index, at.block + 1, 0};
          line_unit_ += at.unit_step;
        }
        break;
      }
      line_unit_ -= at.block * at.unit_step;
      at = {at.unit_step, 0, 0, 0};
    }
    unit_ = line_unit_;
    start_piece(layout_.line_step(), 0);
  }

  strip_layout layout_;
  position axes_[max_rank] = {};
  std::int64_t line_unit_;
  std::int64_t unit_;
  std::int64_t left_ = 0;
  std::int64_t beyond_ = 0;  ///< The elements of the line after this piece.
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
