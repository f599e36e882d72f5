#pragma once

#include <cstdint>

// Eigen threads neither a matrix-vector product nor, without OpenMP, any other, so each call takes
// some rows. It chooses its kernels at compile time, so its file is built for this machine.

namespace bench {

/// `in` is [columns, batch] and `out` is [rows, batch], both row-major.
struct eigen_operands {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t batch;
  const float* in;
  float* out;
};

void eigen_dense(const float* weights, const eigen_operands& given, std::int64_t first,
                 std::int64_t count);
void eigen_csr(const std::int32_t* offsets, const std::int32_t* columns, const float* values,
               const eigen_operands& given, std::int64_t first, std::int64_t count);

}  // namespace bench
