#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "secateur/core/any_view.hpp"
#include "secateur/reconstruct/detail/matrices.hpp"

// Between the caller's tensors, of any dtype and strides, and matrices of finite floats.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// A tensor seen as a matrix: an element lies at the sum of its row's offset and its column's.
struct matrix_offsets {
  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> columns;

  /// Whether it is a row-major matrix with no gaps, from its first row's offset on.
  [[nodiscard]] bool is_dense() const {
    const auto steps_by = [](const std::vector<std::int64_t>& offsets, std::int64_t step) {
      return std::adjacent_find(offsets.begin(), offsets.end(),
                                [step](auto a, auto b) { return b - a != step; }) == offsets.end();
    };
    return steps_by(columns, 1) && steps_by(rows, std::ssize(columns));
  }
};

/// The elements in row-major order, cut into rows of this length.
inline matrix_offsets offsets_in_rows(const layout& view, std::int64_t columns) {
  matrix_offsets offsets;
  for (std::int64_t first = 0; first < view.size(); first += columns) {
    offsets.rows.push_back(view.offset(first));
  }
  for (std::int64_t column = 0; column < columns; ++column) {
    offsets.columns.push_back(view.offset(column));
  }
  return offsets;
}

/// Copies between a matrix and a tensor of T, in the direction that the constness of `Byte` allows.
template <class T, class Byte>
struct exchange_element {
  Byte* data;
  const std::int64_t* row_offsets;
  const std::int64_t* column_offsets;
  float_rows matrix;
  std::int64_t columns;

  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void run(std::int64_t row, std::int64_t first) const {
    constexpr auto most =
        static_cast<float>(largest_finite(sizeof(T) == 8 ? dtype::float32 : dtype_of<T>));
    for (std::int64_t c = first; c < at_most<std::int64_t>(first + Lanes, columns); ++c) {
      Byte* const place = data + (row_offsets[row] + column_offsets[c]) * std::int64_t{sizeof(T)};
      if constexpr (std::is_const_v<Byte>) {
        matrix[row][c] = static_cast<float>(load<T>(place));
      } else {
        store(place, static_cast<T>(clamped(matrix[row][c], -most, most)));
      }
    }
  }
};

/// Marks each lane that meets a NaN or an infinity in one stretch of an array.
struct mark_non_finite {
  static constexpr std::int64_t width = most_lanes;
  static constexpr std::int64_t stretch = width * 1024;

  const float* values;
  std::int64_t count;
  std::int32_t* marks;

  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void run(std::int64_t item, std::int64_t first) const {
    const std::int64_t end = at_most((item + 1) * stretch, count);
    std::int32_t found[Lanes] = {};
    std::int64_t at = item * stretch + first;
    for (; at + Lanes <= end; at += width) {
      SECATEUR_INDEPENDENT
      for (int l = 0; l < Lanes; ++l) {
        found[l] |= is_finite(values[at + l]) ? 0 : 1;
      }
    }
    for (; at < end; ++at) {
      found[0] |= is_finite(values[at]) ? 0 : 1;
    }
    for (int l = 0; l < Lanes; ++l) {
      marks[item * width + first + l] = found[l];
    }
  }
};

inline namespace SECATEUR_BASELINE {

template <class Executor, class Byte>
void exchange_elements(Executor& ex, Byte* data, dtype type, const matrix_offsets& offsets,
                       const matrix_ref& matrix) {
  using indices = owned_array<std::int64_t, typename Executor::space_type>;
  const indices rows(ex, offsets.rows);
  const indices columns(ex, offsets.columns);
  visit_dtype(type, [&]<class T>(T /*unused*/) {
    for_lanes(ex, matrix.rows, matrix.columns, 2,
              exchange_element<T, Byte>{data, rows.data(), columns.data(), matrix, matrix.columns});
  });
}

/// The row-major index of the first NaN or infinity in a matrix with no gaps, or -1. It waits.
template <class Executor>
[[nodiscard]] std::int64_t first_non_finite(Executor& ex, const matrix_ref& matrix) {
  using marker = mark_non_finite;
  const std::int64_t count = matrix.rows * matrix.columns;
  const std::int64_t stretches = ceil_div(count, marker::stretch);
  const owned_array<std::int32_t, typename Executor::space_type> marks(ex,
                                                                       stretches * marker::width);
  for_lanes(ex, stretches, marker::width, marker::stretch / marker::width,
            marker{matrix.data, count, marks.data()});
  const std::vector<std::int32_t> found = marks.read(ex);
  const std::int64_t first =
      (std::find(found.begin(), found.end(), 1) - found.begin()) / marker::width * marker::stretch;
  if (first >= count) {
    return -1;
  }
  std::vector<float> values(static_cast<std::size_t>(std::min(marker::stretch, count - first)));
  backend<Executor>::read_bytes(ex, matrix.data + first, values.size() * sizeof(float),
                                values.data());
  return first + (std::find_if_not(values.begin(), values.end(), is_finite) - values.begin());
}

/// A tensor that is not empty, as a matrix of floats with no gaps. Unless it is that already, this
/// holds a copy. Only for reading.
template <class Space>
class float_matrix {
 public:
  template <class Executor>
  float_matrix(Executor& ex, const any_view<Space>& view, const matrix_offsets& offsets) {
    backend<Executor>::require_reachable(ex, view);
    const std::int64_t rows = std::ssize(offsets.rows);
    const std::int64_t columns = std::ssize(offsets.columns);
    if (view.dtype() == dtype::float32 && offsets.is_dense() &&
        reinterpret_cast<std::uintptr_t>(view.data()) % alignof(float) == 0) {
      auto* const floats = const_cast<float*>(reinterpret_cast<const float*>(view.data()));
      ref_ = matrix_ref{floats + offsets.rows[0], rows, columns, columns, 1};
    } else {
      copy_ = owned_matrix<Space>(ex, rows, columns, columns);
      ref_ = copy_;
      exchange_elements(ex, view.data(), view.dtype(), offsets, ref_);
    }
  }
  float_matrix(const float_matrix&) = delete;
  float_matrix& operator=(const float_matrix&) = delete;
  ~float_matrix() = default;

  [[nodiscard]] const matrix_ref& ref() const { return ref_; }

 private:
  owned_matrix<Space> copy_;
  matrix_ref ref_;
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
