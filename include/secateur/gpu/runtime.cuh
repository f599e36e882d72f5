#pragma once

#include <cuda_runtime_api.h>

#include <new>

#include "secateur/core/error.hpp"
#include "secateur/core/space.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// Takes the error off CUDA's record, where the caller's next check would find it.
inline void ignore_failure(cudaError_t result) noexcept {
  if (result != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
  }
}

inline void check_cuda(cudaError_t result, const char* action) {
  if (result != cudaSuccess) {
    ignore_failure(result);
    fail("CUDA could not ", action, ": ", cudaGetErrorString(result));
  }
}

/// The ordinal of a GPU that is there.
inline int require_gpu(device which) {
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    ignore_failure(result);
    fail(result == cudaErrorNoDevice ? "there is no GPU"
                                     : "no GPU can be used: the NVIDIA driver is missing, too "
                                       "old or not working",
         " (CUDA says: ", cudaGetErrorString(result), ")");
  }
  if (which.ordinal == device::current) {
    check_cuda(cudaGetDevice(&which.ordinal), "find the current GPU");
  }
  if (which.ordinal < 0 || which.ordinal >= count) {
    fail("there is no GPU ", which.ordinal, "; this machine has ", count, ", numbered from 0");
  }
  return which.ordinal;
}

/// Makes a GPU current, and then the caller's again.
class device_guard {
 public:
  explicit device_guard(int ordinal) : device_guard(ordinal, std::nothrow) {
    check_cuda(result_, "switch GPUs");
  }
  device_guard(int ordinal, std::nothrow_t /*unused*/) : result_(cudaGetDevice(&previous_)) {
    if (result_ == cudaSuccess && previous_ != ordinal) {
      result_ = cudaSetDevice(ordinal);
      switched_ = result_ == cudaSuccess;
    }
  }
  device_guard(const device_guard&) = delete;
  device_guard& operator=(const device_guard&) = delete;
  ~device_guard() {
    if (switched_) {
      ignore_failure(cudaSetDevice(previous_));
    }
  }

 private:
  int previous_ = 0;
  cudaError_t result_;
  bool switched_ = false;
};

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

/// For steps that would spoil a graph, with an error that says less.
inline void require_not_capturing(cudaStream_t stream, const char* action) {
  if (is_capturing(stream)) {
    fail("cannot ", action,
         " while the stream is captured; capture only calls that have run before and that write "
         "into outputs which exist");
  }
}

}  // namespace SECATEUR_NAMESPACE::detail
