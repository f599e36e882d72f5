#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <type_traits>

#include "secateur/core/error.hpp"

namespace SECATEUR_NAMESPACE {

/// The most axes that a view may have.
inline constexpr int max_rank = 8;

namespace detail {

template <class Range>
concept integer_range = requires(const Range& range) {
  requires integer<std::remove_cvref_t<decltype(*std::begin(range))>>;
  std::end(range);
};

/// The smallest whole number of `step`s that covers `count`.
SECATEUR_HD constexpr std::int64_t ceil_div(std::int64_t count, std::int64_t step) {
  return count / step + (count % step != 0 ? 1 : 0);
}

/// One 64-bit integer for each axis.
class per_axis {
 public:
  constexpr per_axis() = default;
  template <integer... Values>
  constexpr per_axis(Values... values) {
    static_assert(sizeof...(Values) <= max_rank, "secateur: a tensor has at most 8 axes");
    (push(values), ...);
  }
  template <integer_range Range>
  constexpr per_axis(const Range& values) {
    for (const auto value : values) {
      push(value);
    }
  }

  [[nodiscard]] SECATEUR_HD constexpr int rank() const { return rank_; }
  SECATEUR_HD constexpr std::int64_t operator[](int axis) const { return values_[axis]; }
  [[nodiscard]] SECATEUR_HD constexpr const std::int64_t* begin() const { return values_; }
  [[nodiscard]] SECATEUR_HD constexpr const std::int64_t* end() const { return values_ + rank_; }

  friend bool operator==(const per_axis&, const per_axis&) = default;

  /// As "[64, 3, 7, 7]".
  friend std::string to_string(const per_axis& values) {
    std::string text;
    for (int axis = 0; axis < values.rank(); ++axis) {
      append(text, concat(axis > 0 ? ", " : "", values[axis]));
    }
    return concat("[", text, "]");
  }

 private:
  template <class Value>
  constexpr void push(Value value) {
    if (rank_ == max_rank) {
      fail("a tensor has at most ", max_rank, " axes");
    }
    values_[rank_++] = checked_cast<std::int64_t>(value, "the extent or stride");
  }

  std::int64_t values_[max_rank] = {};
  int rank_ = 0;
};

/// The first `count` values of an array, as a range that builds a shape or strides.
struct leading {
  const std::int64_t* values;
  int count;

  [[nodiscard]] constexpr const std::int64_t* begin() const { return values; }
  [[nodiscard]] constexpr const std::int64_t* end() const { return values + count; }
};

}  // namespace detail

/// The extents of a tensor, from integers of any type or a range of them. `shape{}` is a scalar.
class shape : public detail::per_axis {
 public:
  constexpr shape() = default;
  template <detail::integer... Extents>
  constexpr shape(Extents... extents) : per_axis(extents...), size_(checked_size()) {}
  template <detail::integer_range Range>
  constexpr shape(const Range& extents) : per_axis(extents), size_(checked_size()) {}

  [[nodiscard]] SECATEUR_HD constexpr std::int64_t extent(int axis) const { return (*this)[axis]; }
  /// The number of elements.
  [[nodiscard]] SECATEUR_HD constexpr std::int64_t size() const { return size_; }

  friend bool operator==(const shape&, const shape&) = default;

 private:
  [[nodiscard, gnu::noinline]] constexpr std::int64_t checked_size() const {
    // Byte offsets of the widest element type must fit too.
    constexpr std::int64_t limit = std::numeric_limits<std::int64_t>::max() / 8;
    const per_axis& extents = *this;
    std::int64_t product = 1;
    bool empty = false;
    for (const std::int64_t extent : extents) {
      if (extent < 0) {
        detail::fail("shape ", extents, " has a negative extent");
      }
      if (extent > limit / product) {
        detail::fail("shape ", extents, " has 2^60 elements or more");
      }
      empty = empty || extent == 0;
      product *= extent == 0 ? 1 : extent;
    }
    return empty ? 0 : product;
  }

  std::int64_t size_ = 1;
};

/// The step between neighbours on each axis, in elements. A step may be negative or zero.
class strides : public detail::per_axis {
 public:
  using per_axis::per_axis;

  /// The strides of a contiguous tensor whose last axis varies fastest.
  static constexpr strides row_major(const shape& extents) {
    std::int64_t steps[max_rank] = {};
    std::int64_t step = 1;
    for (int axis = extents.rank() - 1; axis >= 0; --axis) {
      steps[axis] = step;
      step *= extents[axis] == 0 ? 1 : extents[axis];
    }
    return {detail::leading{steps, extents.rank()}};
  }
};

namespace detail {

/// Negative axes count from the end.
[[gnu::noinline]] inline int resolve_axis(int axis, const shape& extents) {
  if (axis < -extents.rank() || axis >= extents.rank()) {
    fail("shape ", extents, " has no axis ", axis);
  }
  return axis < 0 ? axis + extents.rank() : axis;
}

/// A shape seen as three axes: everything before one axis, that axis, and everything after it.
struct axis_split {
  std::int64_t outer = 1;
  std::int64_t extent = 1;
  std::int64_t inner = 1;
};

[[gnu::noinline]] inline axis_split split_at(const shape& extents, int axis) {
  const int middle = resolve_axis(axis, extents);
  axis_split split;
  for (int a = 0; a < extents.rank(); ++a) {
    (a < middle ? split.outer : a == middle ? split.extent : split.inner) *= extents[a];
  }
  return split;
}

inline void require_same_shape(const char* first_name, const shape& first, const char* second_name,
                               const shape& second) {
  if (first != second) {
    fail(first_name, " has shape ", first, " but ", second_name, " has shape ", second);
  }
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
