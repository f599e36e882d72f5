#pragma once

#include <algorithm>
#include <cstdint>

#include "secateur/core/space.hpp"

namespace SECATEUR_NAMESPACE {

/// Floats that someone else owns. Strides are in elements, and one of them is 1.
struct matrix_ref {
  float* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;

  [[nodiscard]] matrix_ref transposed() const {
    return {data, columns, rows, column_stride, row_stride};
  }
  [[nodiscard]] matrix_ref block(std::int64_t row, std::int64_t column, std::int64_t height,
                                 std::int64_t width) const {
    return {data + row * row_stride + column * column_stride, height, width, row_stride,
            column_stride};
  }

  /// Whether it is row-major as BLAS understands that. If not, its transpose is.
  [[nodiscard]] bool is_row_major() const { return column_stride == 1 && row_stride >= columns; }
  /// The leading dimension of whichever of the two is row-major.
  [[nodiscard]] std::int64_t leading() const { return is_row_major() ? row_stride : column_stride; }
};

/// The products and factorisations that reconstruction needs, on memory of one space.
///
/// No matrix is empty, what is written overlaps nothing else, and only the operands of `multiply`
/// may be other than row-major. Calls come from the thread that called the library, outside its
/// parallel loops, and may throw. On a device they must queue on the executor's stream.
template <memory_space Space = host>
class linear_algebra {
 public:
  using space_type = Space;

  virtual ~linear_algebra() = default;

  /// c = alpha a b + beta c. Beta is 0 or 1, and with 0 what c held is ignored, even a NaN.
  virtual void multiply(float alpha, const matrix_ref& a, const matrix_ref& b, float beta,
                        const matrix_ref& c) = 0;

  /// Adds the lower triangle of x'x to that of c. Any part of the upper one may be added too. The
  /// default multiplies strips of the triangle, for a library without a symmetric rank-k update.
  virtual void add_gram(const matrix_ref& x, const matrix_ref& c) {
    const std::int64_t strip = std::max<std::int64_t>(c.rows / 512 * 64, 96);
    for (std::int64_t first = 0; first < c.rows; first += strip) {
      const std::int64_t last = std::min(c.rows, first + strip);
      multiply(1, x.block(0, first, x.rows, last - first).transposed(), x.block(0, 0, x.rows, last),
               1, c.block(first, 0, last - first, last));
    }
  }

  /// Replaces the lower triangle of a symmetric matrix by L, with L L' = a. The upper triangle must
  /// not be read, and may be written. False if the matrix is not positive definite.
  [[nodiscard]] virtual bool factor(const matrix_ref& a) = 0;

  /// Replaces b by the solution of l x = b or, if `transposed`, of l'x = b. The upper triangle of l
  /// is zero.
  virtual void solve(const matrix_ref& l, bool transposed, const matrix_ref& b) = 0;

 protected:
  linear_algebra() = default;
  linear_algebra(const linear_algebra&) = default;
  linear_algebra& operator=(const linear_algebra&) = default;
};

}  // namespace SECATEUR_NAMESPACE
