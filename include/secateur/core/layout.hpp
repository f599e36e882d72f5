#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "secateur/core/shape.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Where each element of a view lies. Both kinds of view inherit these members.
class layout {
 public:
  [[gnu::noinline]] constexpr layout(const secateur::shape& extents, const secateur::strides& steps)
      : shape_(extents), strides_(steps) {
    if (steps.rank() != extents.rank()) {
      fail("shape ", extents, " needs ", extents.rank(), " strides but was given ", steps);
    }
    std::int64_t room = std::numeric_limits<std::int64_t>::max() / 8;
    std::int64_t dense_step = 1;
    for (int axis = rank() - 1; axis >= 0 && size() > 0; --axis) {
      if (extents[axis] > 1) {
        const std::int64_t most = room / (extents[axis] - 1);
        if (steps[axis] > most || steps[axis] < -most) {
          fail("shape ", extents, " with strides ", steps, " spans 2^60 elements or more");
        }
        room -= (steps[axis] < 0 ? -steps[axis] : steps[axis]) * (extents[axis] - 1);
        contiguous_ = contiguous_ && steps[axis] == dense_step;
        dense_step *= extents[axis];
      }
    }
  }

  [[nodiscard]] SECATEUR_HD constexpr const secateur::shape& shape() const { return shape_; }
  [[nodiscard]] SECATEUR_HD constexpr const secateur::strides& strides() const { return strides_; }
  [[nodiscard]] SECATEUR_HD constexpr int rank() const { return shape_.rank(); }
  [[nodiscard]] SECATEUR_HD constexpr std::int64_t extent(int axis) const { return shape_[axis]; }
  [[nodiscard]] SECATEUR_HD constexpr std::int64_t stride(int axis) const { return strides_[axis]; }
  [[nodiscard]] SECATEUR_HD constexpr std::int64_t size() const { return shape_.size(); }
  /// Whether memory order is row-major order, with no gaps.
  [[nodiscard]] SECATEUR_HD constexpr bool is_contiguous() const { return contiguous_; }

  /// The distance in elements from `data()` to the element with this row-major index.
  [[nodiscard]] SECATEUR_HD constexpr std::int64_t offset(std::int64_t index) const {
    if (contiguous_) {
      return index;
    }
    std::int64_t result = 0;
    for (int axis = rank() - 1; axis >= 0; --axis) {
      result += index % shape_[axis] * strides_[axis];
      index /= shape_[axis];
    }
    return result;
  }

 protected:
  constexpr void require_data(const void* data) const {
    if (data == nullptr && size() > 0) {
      fail("a view of shape ", shape_, " was given a null pointer");
    }
  }

 private:
  secateur::shape shape_;
  secateur::strides strides_;
  bool contiguous_ = true;
};

/// The lowest offset of a view that is not empty, and one past the highest.
struct offset_range {
  std::int64_t first = 0;
  std::int64_t last = 1;
};

inline offset_range offsets_of(const layout& view) {
  offset_range range;
  for (int axis = 0; axis < view.rank(); ++axis) {
    (view.stride(axis) < 0 ? range.first : range.last) +=
        view.stride(axis) * (view.extent(axis) - 1);
  }
  return range;
}

/// Whether two views that are not empty, with elements of `width` bytes, plainly share memory.
/// Views with gaps may interleave, so of those only the starts can be judged.
inline bool overlap(const layout& a, const std::byte* a_data, const layout& b,
                    const std::byte* b_data, std::int64_t width) {
  const offset_range in_a = offsets_of(a);
  const offset_range in_b = offsets_of(b);
  const auto address = [width](const std::byte* data, std::int64_t offset) {
    return reinterpret_cast<std::uintptr_t>(data + offset * width);
  };
  const bool dense = in_a.last - in_a.first == a.size() && in_b.last - in_b.first == b.size();
  return a_data == b_data || (dense && address(a_data, in_a.first) < address(b_data, in_b.last) &&
                              address(b_data, in_b.first) < address(a_data, in_a.last));
}

/// Refuses a view to write to whose elements plainly share memory, as those of a broadcast do.
inline void require_distinct_elements(const layout& view) {
  if (view.is_contiguous()) {
    return;
  }
  const offset_range range = offsets_of(view);
  bool shared = range.last - range.first < view.size();
  for (int axis = 0; axis < view.rank(); ++axis) {
    shared = shared || (view.stride(axis) == 0 && view.extent(axis) > 1);
  }
  if (shared) {
    fail("cannot write to shape ", view.shape(), " with strides ", view.strides(),
         ": its elements share memory");
  }
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
