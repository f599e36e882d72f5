#pragma once

#include <cublas_v2.h>
#include <lapacke.h>

#include <algorithm>
#include <cstdint>

// As much of cuSOLVER as adapters/cublas.hpp calls, on the host's LAPACK.

// NOLINTBEGIN(readability-identifier-naming)

enum cusolverStatus_t : std::uint8_t { CUSOLVER_STATUS_SUCCESS, CUSOLVER_STATUS_EXECUTION_FAILED };

struct cusolverDnContext : cublasContext {};
using cusolverDnHandle_t = cusolverDnContext*;

inline cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t* handle) {
  *handle = new cusolverDnContext;
  return CUSOLVER_STATUS_SUCCESS;
}

inline cusolverStatus_t cusolverDnDestroy(cusolverDnHandle_t handle) {
  delete handle;
  return CUSOLVER_STATUS_SUCCESS;
}

inline cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUSOLVER_STATUS_SUCCESS;
}

inline cusolverStatus_t cusolverDnSpotrf_bufferSize(cusolverDnHandle_t /*handle*/,
                                                    cublasFillMode_t /*fill*/, int n, float* /*a*/,
                                                    int /*lda*/, int* floats) {
  *floats = n;
  return CUSOLVER_STATUS_SUCCESS;
}

inline cusolverStatus_t cusolverDnSpotrf(cusolverDnHandle_t handle, cublasFillMode_t /*fill*/,
                                         int n, float* a, int lda, float* workspace, int floats,
                                         int* status) {
  return static_cast<cusolverStatus_t>(handle->queue([=] {
    std::fill_n(workspace, floats, 0);  // so that ASan sees one that is too short
    *status = LAPACKE_spotrf_work(LAPACK_COL_MAJOR, 'U', n, a, lda);
  }));
}

// NOLINTEND(readability-identifier-naming)
