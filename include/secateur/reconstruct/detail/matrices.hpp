#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "secateur/core/buffer.hpp"
#include "secateur/reconstruct/detail/lanes.hpp"
#include "secateur/reconstruct/linear_algebra.hpp"

// Working memory in an executor's space, and the copies between its layouts.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// What a kernel sees of a row-major matrix.
struct float_rows {
  float* data = nullptr;
  std::int64_t stride = 0;

  float_rows() = default;
  float_rows(const matrix_ref& matrix) : data(matrix.data), stride(matrix.row_stride) {}

  SECATEUR_INLINE SECATEUR_HD float* operator[](std::int64_t row) const {
    return data + row * stride;
  }
  /// The rows from this one on. Null stays null.
  [[nodiscard]] float_rows from(std::int64_t row) const {
    float_rows rest = *this;
    rest.data = data == nullptr ? nullptr : (*this)[row];
    return rest;
  }
};

/// Uninitialised values that are owned.
template <class T, class Space>
class owned_array {
 public:
  owned_array() = default;
  template <class Executor>
  SECATEUR_INLINE owned_array(Executor& ex, std::int64_t count)
      : bytes_(make_buffer<Space>(ex, static_cast<std::size_t>(count) * sizeof(T))) {}
  template <class Executor>
  SECATEUR_INLINE owned_array(Executor& ex, const std::vector<T>& values)
      : owned_array(ex, std::ssize(values)) {
    backend<Executor>::write_bytes(ex, values.data(), bytes_.size(), data());
  }

  [[nodiscard]] T* data() const { return const_cast<T*>(static_cast<const T*>(bytes_.data())); }

  /// A copy on the host. It waits.
  template <class Executor>
  [[nodiscard]] SECATEUR_INLINE std::vector<T> read(Executor& ex) const {
    std::vector<T> values(bytes_.size() / sizeof(T));
    backend<Executor>::read_bytes(ex, data(), bytes_.size(), values.data());
    return values;
  }

 private:
  buffer<Space> bytes_;
};

/// A stride that keeps the rows of one column apart in the cache, as a power of two does not.
constexpr std::int64_t spread_stride(std::int64_t columns) {
  return (ceil_div(columns, 16) | 1) * 16;
}

/// An uninitialised row-major matrix that is owned.
template <class Space>
class owned_matrix {
 public:
  owned_matrix() = default;
  template <class Executor>
  SECATEUR_INLINE owned_matrix(Executor& ex, std::int64_t rows, std::int64_t columns,
                               std::int64_t stride)
      : floats_(ex, shape{rows, stride}.size()), rows_(rows), columns_(columns), stride_(stride) {}

  [[nodiscard]] bool is_allocated() const { return floats_.data() != nullptr; }
  [[nodiscard]] matrix_ref ref() const { return {floats_.data(), rows_, columns_, stride_, 1}; }
  operator matrix_ref() const { return ref(); }
  operator float_rows() const { return ref(); }

 private:
  owned_array<float, Space> floats_;
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
  std::int64_t stride_ = 0;
};

/// Where each row lies. Null leaves them in place.
struct row_map {
  const std::int32_t* places = nullptr;

  SECATEUR_INLINE SECATEUR_HD std::int64_t operator()(std::int64_t row) const {
    return places == nullptr ? row : places[row];
  }
};

struct zero_cell {
  float_rows out;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    out[row][column] = 0;
  }
};

/// out = a + share * b. `out` may be either.
struct add_cell {
  float_rows a;
  float share;
  float_rows b;
  float_rows out;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    out[row][column] = a[row][column] + share * b[row][column];
  }
};

struct product_cell {
  float_rows a;
  float_rows b;
  float_rows out;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    out[row][column] = a[row][column] * b[row][column];
  }
};

struct copy_cell {
  float_rows from;
  row_map from_rows;
  float_rows to;
  row_map to_rows;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    to[to_rows(row)][column] = from[from_rows(row)][column];
  }
};

/// An item is one cache line of each row, and the lanes are rows.
struct transpose_lines {
  static constexpr int line = 16;
  /// As many rows of the output as one set of the cache can hold.
  static constexpr int streams = 8;

  float_rows from;
  row_map from_rows;
  float_rows to;
  row_map to_rows;
  std::int64_t rows;
  std::int64_t columns;
  bool below_diagonal;

  template <int Lanes>
  SECATEUR_INLINE SECATEUR_HD void run(std::int64_t item, std::int64_t first) const {
    const auto last = at_most<std::int64_t>(first + Lanes, rows);
    for (std::int64_t left = item * line; left < (item + 1) * line; left += streams) {
      if (left + streams <= (below_diagonal ? first : columns)) {
        copy_streams(left, first, last);
        continue;
      }
      for (std::int64_t c = left; c < at_most(left + streams, columns); ++c) {
        for (std::int64_t r = below_diagonal ? at_least(first, c + 1) : first; r < last; ++r) {
          to[to_rows(c)][r] = from[from_rows(r)][c];
        }
      }
    }
  }

  SECATEUR_INLINE SECATEUR_HD void copy_streams(std::int64_t left, std::int64_t first,
                                                std::int64_t last) const {
    float* targets[streams];
    SECATEUR_UNROLL
    for (int c = 0; c < streams; ++c) {
      targets[c] = to[to_rows(left + c)];
    }
    for (std::int64_t r = first; r < last; ++r) {
      const float* const source = from[from_rows(r)] + left;
      SECATEUR_UNROLL
      for (int c = 0; c < streams; ++c) {
        targets[c][r] = source[c];
      }
    }
  }
};

inline namespace SECATEUR_BASELINE {

template <class Executor>
void set_to_zero(Executor& ex, const matrix_ref& matrix) {
  for_cells(ex, matrix.rows, matrix.columns, zero_cell{matrix});
}

/// out = a + share * b. `out` may be either.
template <class Executor>
void add_matrices(Executor& ex, const matrix_ref& a, float share, const matrix_ref& b,
                  const matrix_ref& out) {
  for_cells(ex, out.rows, out.columns, add_cell{a, share, b, out});
}

template <class Executor>
void copy_rows(Executor& ex, const matrix_ref& from, row_map from_rows, float_rows to,
               row_map to_rows) {
  for_cells(ex, from.rows, from.columns, copy_cell{from, from_rows, to, to_rows});
}

template <class Executor>
void copy_transposed(Executor& ex, const matrix_ref& from, row_map from_rows, float_rows to,
                     row_map to_rows, bool below_diagonal = false) {
  for_lanes(ex, ceil_div(from.columns, transpose_lines::line), from.rows, transpose_lines::line,
            transpose_lines{from, from_rows, to, to_rows, from.rows, from.columns, below_diagonal});
}

/// Copies the lower triangle of a square matrix to the upper.
template <class Executor>
void mirror(Executor& ex, const matrix_ref& square) {
  copy_transposed(ex, square, row_map{}, square, row_map{}, true);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
