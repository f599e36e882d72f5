#pragma once

#include <cublas_v2.h>
#include <cusolverDn.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

#include "secateur/gpu/context.cuh"
#include "secateur/reconstruct/linear_algebra.hpp"

namespace SECATEUR_NAMESPACE {

/// Linear algebra by cuBLAS and cuSOLVER, in full float32. Give it the executor's `space()` and
/// `stream()`; the stream must outlive it. Only `factor` waits.
///
/// Both libraries are column-major, so each call solves the transposed problem.
class cublas_algebra final : public linear_algebra<device> {
 public:
  explicit cublas_algebra(device which = {}, cudaStream_t stream = nullptr)
      : context_(std::make_shared<detail::gpu_context>(detail::require_gpu(which))),
        stream_(stream),
        status_(context_, sizeof(int)) {
    const detail::device_guard guard(ordinal());
    cublasHandle_t blas = nullptr;
    check(cublasCreate(&blas));
    blas_.reset(blas);
    check(cublasSetStream(blas, stream));
    cusolverDnHandle_t solver = nullptr;
    check(cusolverDnCreate(&solver));
    solver_.reset(solver);
    check(cusolverDnSetStream(solver, stream));
  }

  void multiply(float alpha, const matrix_ref& a, const matrix_ref& b, float beta,
                const matrix_ref& c) override {
    const detail::device_guard guard(ordinal());
    check(cublasSgemm(blas_.get(), form_of(b), form_of(a), narrow(c.columns), narrow(c.rows),
                      narrow(a.columns), &alpha, b.data, narrow(b.leading()), a.data,
                      narrow(a.leading()), &beta, c.data, narrow(c.leading())));
  }

  void add_gram(const matrix_ref& x, const matrix_ref& c) override {
    const detail::device_guard guard(ordinal());
    check(cublasSsyrk(blas_.get(), CUBLAS_FILL_MODE_UPPER, CUBLAS_OP_N, narrow(c.rows),
                      narrow(x.rows), &one, x.data, narrow(x.leading()), &one, c.data,
                      narrow(c.leading())));
  }

  [[nodiscard]] bool factor(const matrix_ref& a) override {
    const detail::device_guard guard(ordinal());
    int floats = 0;
    check(cusolverDnSpotrf_bufferSize(solver_.get(), CUBLAS_FILL_MODE_UPPER, narrow(a.rows), a.data,
                                      narrow(a.leading()), &floats));
    if (const std::size_t bytes = static_cast<std::size_t>(floats) * sizeof(float);
        bytes > workspace_.size()) {
      workspace_ = detail::buffer<device>(context_, bytes);
    }
    check(cusolverDnSpotrf(solver_.get(), CUBLAS_FILL_MODE_UPPER, narrow(a.rows), a.data,
                           narrow(a.leading()), static_cast<float*>(workspace_.data()), floats,
                           static_cast<int*>(status_.data())));
    int status = 0;
    detail::check_cuda(
        cudaMemcpyAsync(&status, status_.data(), sizeof status, cudaMemcpyDefault, stream_),
        "copy");
    detail::check_cuda(cudaStreamSynchronize(stream_), "finish a factorisation");
    return status == 0;
  }

  void solve(const matrix_ref& l, bool transposed, const matrix_ref& b) override {
    const detail::device_guard guard(ordinal());
    check(cublasStrsm(blas_.get(), CUBLAS_SIDE_RIGHT, CUBLAS_FILL_MODE_UPPER,
                      transposed ? CUBLAS_OP_T : CUBLAS_OP_N, CUBLAS_DIAG_NON_UNIT,
                      narrow(b.columns), narrow(b.rows), &one, l.data, narrow(l.leading()), b.data,
                      narrow(b.leading())));
  }

 private:
  struct destroy {
    void operator()(cublasHandle_t handle) const { cublasDestroy(handle); }
    void operator()(cusolverDnHandle_t handle) const { cusolverDnDestroy(handle); }
  };

  static constexpr float one = 1;

  [[nodiscard]] int ordinal() const { return context_->space().ordinal; }

  static cublasOperation_t form_of(const matrix_ref& matrix) {
    return matrix.is_row_major() ? CUBLAS_OP_N : CUBLAS_OP_T;
  }
  static int narrow(std::int64_t extent) {
    return detail::checked_cast<int>(extent, "for cuBLAS, the extent");
  }
  static void check(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS) {
      detail::fail("cuBLAS failed: ", cublasGetStatusString(status));
    }
  }
  static void check(cusolverStatus_t status) {
    if (status != CUSOLVER_STATUS_SUCCESS) {
      detail::fail("cuSOLVER failed with status ", static_cast<int>(status));
    }
  }

  std::shared_ptr<detail::gpu_context> context_;
  cudaStream_t stream_;
  detail::buffer<device> status_;
  detail::buffer<device> workspace_;
  std::unique_ptr<std::remove_pointer_t<cublasHandle_t>, destroy> blas_;
  std::unique_ptr<std::remove_pointer_t<cusolverDnHandle_t>, destroy> solver_;
};

}  // namespace SECATEUR_NAMESPACE
