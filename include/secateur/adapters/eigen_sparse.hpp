#pragma once

#include <Eigen/SparseCore>

#include "secateur/adapters/eigen.hpp"
#include "secateur/packed/csr.hpp"

namespace SECATEUR_NAMESPACE {

/// Eigen's view of the same arrays. An error unless `Scalar` is the type of the values: `float`,
/// `double`, `Eigen::half` or `Eigen::bfloat16`.
template <class Scalar = float>
[[nodiscard]] Eigen::Map<const Eigen::SparseMatrix<Scalar, Eigen::RowMajor, std::int32_t>> to_eigen(
    const csr_view<host>& matrix) {
  const packed_values<host>& values = matrix.values();
  constexpr dtype wanted = dtype_of<typename detail::own_element<Scalar>::type>;
  if (values.is_quantized() || values.dtype() != wanted) {
    detail::fail(
        "the packed values are ",
        values.is_quantized() ? to_string(values.params().grid()) : to_string(values.dtype()),
        ", not ", wanted);
  }
  return {matrix.rows(),           matrix.columns(),
          values.size(),           matrix.row_offsets(),
          matrix.column_indices(), reinterpret_cast<const Scalar*>(values.data())};
}

}  // namespace SECATEUR_NAMESPACE
