#pragma once

#include <algorithm>
#include <cstdint>

#include "secateur/core/unit.hpp"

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

/// A tiling that is not empty, with its axes merged as far as they go, fastest first.
/// Channels on axis 0 become blocks of a vector, and those on any other axis blocks of a matrix.
class strip_layout {
 public:
  explicit strip_layout(const tiling& units) {
    for (int axis = units.shape().rank() - 1; axis >= 0; --axis) {
      const std::int64_t extent = units.shape()[axis];
      const std::int64_t block = units.block()[axis];
      const int last = rank_ - 1;
      if (extent == 1) {
        continue;
      }
      if (blocks_[last] == extents_[last]) {
        blocks_[last] *= block;
        extents_[last] *= extent;
      } else if (block == 1 && extents_[last] % blocks_[last] == 0) {
        extents_[last] *= extent;
      } else {
        steps_[rank_] = steps_[last] * extents_[last];
        blocks_[rank_] = block;
        extents_[rank_++] = extent;
      }
    }
  }

  /// The consecutive elements that one unit has on one line.
  [[nodiscard]] std::int64_t run() const { return blocks_[0]; }
  /// The distance between consecutive lines, in elements, except where a slower axis steps.
  [[nodiscard]] std::int64_t line_step() const { return extents_[0]; }

  /// The longest strip of at most `most` units that starts with `unit`.
  [[nodiscard]] strip strip_at(std::int64_t unit, std::int64_t most) const {
    strip result{.first_unit = unit};
    for (int axis = 0; axis < rank_; ++axis) {
      const std::int64_t grid = ceil_div(extents_[axis], blocks_[axis]);
      const std::int64_t start = unit % grid * blocks_[axis];
      if (axis == 0) {
        result.units = std::min(most, grid - unit % grid);
        result.width = std::min(result.units * run(), extents_[0] - start);
      } else {
        result.extents[axis] = std::min(blocks_[axis], extents_[axis] - start);
        result.lines *= result.extents[axis];
      }
      result.first_element += start * steps_[axis];
      unit /= grid;
    }
    return result;
  }

  /// The row-major index of the first element on one line of a strip.
  [[nodiscard]] std::int64_t line_start(const strip& units, std::int64_t line) const {
    std::int64_t start = units.first_element;
    for (int axis = 1; axis < rank_ - 1; ++axis) {
      start += line % units.extents[axis] * steps_[axis];
      line /= units.extents[axis];
    }
    return start + line * steps_[rank_ - 1];
  }

  /// The first unit on the line of the whole tensor that has this index.
  [[nodiscard]] std::int64_t first_unit_of_line(std::int64_t line) const {
    std::int64_t unit = 0;
    std::int64_t step = ceil_div(extents_[0], run());
    for (int axis = 1; axis < rank_; ++axis) {
      unit += line % extents_[axis] / blocks_[axis] * step;
      step *= ceil_div(extents_[axis], blocks_[axis]);
      line /= extents_[axis];
    }
    return unit;
  }

 private:
  int rank_ = 1;
  std::int64_t extents_[max_rank] = {1};
  std::int64_t blocks_[max_rank] = {1};
  std::int64_t steps_[max_rank] = {1};
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
