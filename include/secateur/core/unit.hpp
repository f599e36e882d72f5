#pragma once

#include <algorithm>
#include <cstdint>

#include "secateur/core/shape.hpp"

namespace SECATEUR_NAMESPACE {

/// Each element is a unit of its own.
struct elements {};

/// The tensor is one unit.
struct whole_tensor {};

/// One unit for each index of an axis. Negative axes count from the end.
struct channels {
  constexpr channels() = default;
  template <detail::integer Axis>
  constexpr explicit channels(Axis index) : axis(detail::checked_cast<int>(index, "axis")) {}

  int axis = 0;
};

/// Runs of `size` neighbours along one axis, by default the last. The last run may be shorter.
struct groups {
  template <detail::integer Size, detail::integer Axis = int>
  constexpr explicit groups(Size length, Axis index = -1)
      : size(detail::checked_cast<std::int64_t>(length, "the group size")),
        axis(detail::checked_cast<int>(index, "axis")) {
    if (size < 1) {
      detail::fail("groups{", size, "}: the size must be positive");
    }
  }

  std::int64_t size;
  int axis;
};

/// Tiles with one extent for each axis of the tensor. Tiles at the far edges may be smaller.
struct blocks {
  template <detail::integer... Extents>
  constexpr explicit blocks(Extents... sizes) : extents(sizes...) {}
  constexpr explicit blocks(const shape& sizes) : extents(sizes) {}

  shape extents;
};

/// What shares one fate or one scale: any of the five kinds above, which all convert to it.
class unit {
 public:
  constexpr unit(elements /*unused*/ = {}) {}
  constexpr unit(whole_tensor /*unused*/) : kind_(kind::whole_tensor) {}
  constexpr unit(channels along) : kind_(kind::channels), axis_(along.axis) {}
  constexpr unit(groups runs) : kind_(kind::groups), axis_(runs.axis), block_(runs.size) {}
  constexpr unit(const blocks& tiles) : kind_(kind::blocks), block_(tiles.extents) {}

  /// Whether the unit is `whole_tensor` or `channels`, and so grows with the tensor.
  [[nodiscard]] constexpr bool spans_tensor() const {
    return kind_ == kind::whole_tensor || kind_ == kind::channels;
  }

 private:
  friend class tiling;
  enum class kind : std::uint8_t { elements, whole_tensor, channels, groups, blocks };

  kind kind_ = kind::elements;
  int axis_ = 0;
  shape block_;
};

/// A unit laid over a shape. Units form a grid of the same rank and are numbered in its row-major
/// order. An empty tensor has none.
class tiling {
 public:
  [[gnu::noinline]] tiling(const secateur::shape& extents, const unit& by)
      : shape_(extents), by_channels_(by.kind_ == unit::kind::channels) {
    if (by.kind_ == unit::kind::blocks &&
        (by.block_.rank() != extents.rank() || by.block_.size() == 0)) {
      detail::fail("blocks ", by.block_, " do not tile shape ", extents,
                   ": give one positive extent for each axis");
    }
    const int channel_axis = by_channels_ ? detail::resolve_axis(by.axis_, extents) : -1;
    const int group_axis =
        by.kind_ == unit::kind::groups ? detail::resolve_axis(by.axis_, extents) : -1;
    std::int64_t block[max_rank] = {};
    std::int64_t grid[max_rank] = {};
    for (int axis = 0; axis < extents.rank(); ++axis) {
      block[axis] = extents[axis] > 0 ? extents[axis] : 1;
      if (by.kind_ == unit::kind::elements || axis == channel_axis) {
        block[axis] = 1;
      } else if (by.kind_ == unit::kind::groups) {
        block[axis] = axis != group_axis ? 1 : std::min(block[axis], by.block_[0]);
      } else if (by.kind_ == unit::kind::blocks && by.block_[axis] < block[axis]) {
        block[axis] = by.block_[axis];
      }
      grid[axis] = detail::ceil_div(extents[axis], block[axis]);
    }
    block_ = detail::leading{block, extents.rank()};
    grid_ = detail::leading{grid, extents.rank()};
  }

  /// The shape of the tensor.
  [[nodiscard]] SECATEUR_HD constexpr const secateur::shape& shape() const { return shape_; }
  /// The extents of a unit that no edge cuts short.
  [[nodiscard]] SECATEUR_HD constexpr const secateur::shape& block() const { return block_; }
  /// The number of units along each axis.
  [[nodiscard]] SECATEUR_HD constexpr const secateur::shape& grid() const { return grid_; }
  /// Whether the unit was given as `channels`.
  [[nodiscard]] SECATEUR_HD constexpr bool is_by_channels() const { return by_channels_; }
  /// Whether every unit is a single element.
  [[nodiscard]] SECATEUR_HD constexpr bool is_by_elements() const { return block_.size() == 1; }

  /// The unit that holds the element with this row-major index.
  [[nodiscard]] SECATEUR_HD constexpr std::int64_t unit_of(std::int64_t index) const {
    std::int64_t result = 0;
    std::int64_t step = 1;
    for (int axis = shape_.rank() - 1; axis >= 0; --axis) {
      result += index % shape_[axis] / block_[axis] * step;
      index /= shape_[axis];
      step *= grid_[axis];
    }
    return result;
  }

  /// Equal when they cut the same shape into the same units.
  friend bool operator==(const tiling& a, const tiling& b) {
    return a.shape_ == b.shape_ && a.block_ == b.block_;
  }

 private:
  secateur::shape shape_;
  secateur::shape block_;
  secateur::shape grid_;
  bool by_channels_;
};

namespace detail {

/// A tiling that is not empty, with its axes merged as far as they go, fastest first.
/// Channels on axis 0 become blocks of a vector, and those on any other axis blocks of a matrix.
struct merged_tiling {
  explicit merged_tiling(const tiling& units) {
    for (int axis = units.shape().rank() - 1; axis >= 0; --axis) {
      const std::int64_t extent = units.shape()[axis];
      const std::int64_t block = units.block()[axis];
      const int last = rank - 1;
      if (extent == 1) {
        continue;
      }
      if (blocks[last] == sizes[last]) {
        blocks[last] *= block;
        sizes[last] *= extent;
      } else if (block == 1 && sizes[last] % blocks[last] == 0) {
        sizes[last] *= extent;
      } else {
        steps[rank] = steps[last] * sizes[last];
        blocks[rank] = block;
        sizes[rank++] = extent;
      }
    }
  }

  int rank = 1;
  std::int64_t sizes[max_rank] = {1};
  std::int64_t blocks[max_rank] = {1};
  std::int64_t steps[max_rank] = {1};  ///< In elements.
};

/// A shape without its axes of extent 1.
inline shape squeezed(const shape& extents) {
  std::int64_t kept[max_rank] = {};
  int rank = 0;
  for (const std::int64_t extent : extents) {
    if (extent != 1) {
      kept[rank++] = extent;
    }
  }
  return {leading{kept, rank}};
}

/// Values may come with or without the grid's axes of extent 1: [64] serves for [64, 1, 1, 1].
inline void require_one_per_unit(const shape& values, const tiling& units,
                                 const char* name = "scores") {
  if (squeezed(values) != squeezed(units.grid())) {
    fail("the ", name, " have shape ", values, " but the units form a grid of shape ",
         units.grid());
  }
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
