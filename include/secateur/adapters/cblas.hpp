#pragma once

#include <cblas.h>
#include <lapacke.h>

#include <cstdint>

#include "secateur/core/error.hpp"
#include "secateur/reconstruct/linear_algebra.hpp"

namespace SECATEUR_NAMESPACE {

/// Linear algebra by CBLAS and LAPACKE, such as OpenBLAS's. It runs on their threads, and not on
/// the executor's.
class cblas_algebra final : public linear_algebra<host> {
 public:
  void multiply(float alpha, const matrix_ref& a, const matrix_ref& b, float beta,
                const matrix_ref& c) override {
    cblas_sgemm(CblasRowMajor, form_of(a), form_of(b), narrow(c.rows), narrow(c.columns),
                narrow(a.columns), alpha, a.data, narrow(a.leading()), b.data, narrow(b.leading()),
                beta, c.data, narrow(c.leading()));
  }

  void add_gram(const matrix_ref& x, const matrix_ref& c) override {
    cblas_ssyrk(CblasRowMajor, CblasLower, CblasTrans, narrow(c.rows), narrow(x.rows), 1, x.data,
                narrow(x.leading()), 1, c.data, narrow(c.leading()));
  }

  [[nodiscard]] bool factor(const matrix_ref& a) override {
    // The same triangle in LAPACK's own order, which spares LAPACKE two copies.
    return LAPACKE_spotrf_work(LAPACK_COL_MAJOR, 'U', narrow(a.rows), a.data,
                               narrow(a.leading())) == 0;
  }

  void solve(const matrix_ref& l, bool transposed, const matrix_ref& b) override {
    cblas_strsm(CblasRowMajor, CblasLeft, CblasLower, transposed ? CblasTrans : CblasNoTrans,
                CblasNonUnit, narrow(b.rows), narrow(b.columns), 1, l.data, narrow(l.leading()),
                b.data, narrow(b.leading()));
  }

 private:
  static CBLAS_TRANSPOSE form_of(const matrix_ref& matrix) {
    return matrix.is_row_major() ? CblasNoTrans : CblasTrans;
  }
  static int narrow(std::int64_t extent) {
    return detail::checked_cast<int>(extent, "for BLAS, the extent");
  }
};

}  // namespace SECATEUR_NAMESPACE
