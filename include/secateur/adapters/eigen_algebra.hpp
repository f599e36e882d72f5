#pragma once

#include <Eigen/Cholesky>
#include <Eigen/Core>

#include "secateur/reconstruct/linear_algebra.hpp"

namespace SECATEUR_NAMESPACE {

/// Linear algebra by Eigen, which needs nothing linked. Eigen uses only the instructions that the
/// program's flags allow, and threads only under OpenMP, for `multiply`.
class eigen_algebra final : public linear_algebra<host> {
 public:
  void multiply(float alpha, const matrix_ref& a, const matrix_ref& b, float beta,
                const matrix_ref& c) override {
    by_rows out = map(c);
    if (beta == 0) {
      out.setZero();
    }
    in_its_order(a, [&](const auto& left) {
      in_its_order(b, [&](const auto& right) { out.noalias() += alpha * left * right; });
    });
  }

  void add_gram(const matrix_ref& x, const matrix_ref& c) override {
    map(c).selfadjointView<Eigen::Lower>().rankUpdate(map(x).transpose());
  }

  [[nodiscard]] bool factor(const matrix_ref& a) override {
    by_rows square = map(a);
    return Eigen::LLT<Eigen::Ref<row_major>>(square).info() == Eigen::Success;
  }

  void solve(const matrix_ref& l, bool transposed, const matrix_ref& b) override {
    by_rows out = map(b);
    if (transposed) {
      map(l).transpose().triangularView<Eigen::Upper>().solveInPlace(out);
    } else {
      map(l).triangularView<Eigen::Lower>().solveInPlace(out);
    }
  }

 private:
  using row_major = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using by_rows = Eigen::Map<row_major, Eigen::Unaligned, Eigen::OuterStride<>>;

  static by_rows map(const matrix_ref& matrix) {
    return {matrix.data, matrix.rows, matrix.columns, Eigen::OuterStride<>(matrix.row_stride)};
  }

  template <class Use>
  static void in_its_order(const matrix_ref& matrix, const Use& use) {
    if (matrix.is_row_major()) {
      use(map(matrix));
    } else {
      use(map(matrix.transposed()).transpose());
    }
  }
};

}  // namespace SECATEUR_NAMESPACE
