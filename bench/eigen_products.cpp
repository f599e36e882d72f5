#include "eigen_products.hpp"

#include <Eigen/SparseCore>

namespace bench {
namespace {

using matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <class Weights>
void multiply_rows(const Weights& weights, const eigen_operands& given, std::int64_t first) {
  float* const out = given.out + first * given.batch;
  if (given.batch == 1) {
    Eigen::Map<Eigen::VectorXf>(out, weights.rows()).noalias() =
        weights * Eigen::Map<const Eigen::VectorXf>(given.in, given.columns);
  } else {
    Eigen::Map<matrix>(out, weights.rows(), given.batch).noalias() =
        weights * Eigen::Map<const matrix>(given.in, given.columns, given.batch);
  }
}

}  // namespace

void eigen_dense(const float* weights, const eigen_operands& given, std::int64_t first,
                 std::int64_t count) {
  multiply_rows(Eigen::Map<const matrix>(weights + first * given.columns, count, given.columns),
                given, first);
}

void eigen_csr(const std::int32_t* offsets, const std::int32_t* columns, const float* values,
               const eigen_operands& given, std::int64_t first, std::int64_t count) {
  using csr = Eigen::Map<const Eigen::SparseMatrix<float, Eigen::RowMajor>>;
  multiply_rows(csr(count, given.columns, offsets[first + count] - offsets[first], offsets + first,
                    columns, values),
                given, first);
}

}  // namespace bench
