#pragma once

#include <cblas.h>

#include <cstdint>

#include "emulator/machine.hpp"

// As much of cuBLAS as adapters/cublas.hpp calls. The host's BLAS does the work, column-major, when
// the emulated stream reaches it.

// NOLINTBEGIN(readability-identifier-naming)

enum cublasStatus_t : std::uint8_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_EXECUTION_FAILED };
enum cublasOperation_t : std::uint8_t { CUBLAS_OP_N = CblasNoTrans, CUBLAS_OP_T = CblasTrans };
enum cublasFillMode_t : std::uint8_t { CUBLAS_FILL_MODE_UPPER = CblasUpper };
enum cublasSideMode_t : std::uint8_t { CUBLAS_SIDE_RIGHT = CblasRight };
enum cublasDiagType_t : std::uint8_t { CUBLAS_DIAG_NON_UNIT = CblasNonUnit };

struct cublasContext {
  cudaStream_t stream = nullptr;

  template <class Work>
  cublasStatus_t queue(const Work& work) const {
    return emulator::launch(stream, work) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                         : CUBLAS_STATUS_EXECUTION_FAILED;
  }
};
using cublasHandle_t = cublasContext*;

inline const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "the launch failed"; }

inline cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t a_form,
                                  cublasOperation_t b_form, int m, int n, int k, const float* alpha,
                                  const float* a, int lda, const float* b, int ldb,
                                  const float* beta, float* c, int ldc) {
  return handle->queue([=, times = *alpha, keep = *beta] {
    cblas_sgemm(CblasColMajor, static_cast<CBLAS_TRANSPOSE>(a_form),
                static_cast<CBLAS_TRANSPOSE>(b_form), m, n, k, times, a, lda, b, ldb, keep, c, ldc);
  });
}

inline cublasStatus_t cublasSsyrk(cublasHandle_t handle, cublasFillMode_t fill,
                                  cublasOperation_t form, int n, int k, const float* alpha,
                                  const float* a, int lda, const float* beta, float* c, int ldc) {
  return handle->queue([=, times = *alpha, keep = *beta] {
    cblas_ssyrk(CblasColMajor, static_cast<CBLAS_UPLO>(fill), static_cast<CBLAS_TRANSPOSE>(form), n,
                k, times, a, lda, keep, c, ldc);
  });
}

inline cublasStatus_t cublasStrsm(cublasHandle_t handle, cublasSideMode_t side,
                                  cublasFillMode_t fill, cublasOperation_t form,
                                  cublasDiagType_t diagonal, int m, int n, const float* alpha,
                                  const float* a, int lda, float* b, int ldb) {
  return handle->queue([=, times = *alpha] {
    cblas_strsm(CblasColMajor, static_cast<CBLAS_SIDE>(side), static_cast<CBLAS_UPLO>(fill),
                static_cast<CBLAS_TRANSPOSE>(form), static_cast<CBLAS_DIAG>(diagonal), m, n, times,
                a, lda, b, ldb);
  });
}

// NOLINTEND(readability-identifier-naming)
