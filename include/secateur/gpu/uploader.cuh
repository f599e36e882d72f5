#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <list>

#include "secateur/gpu/runtime.cuh"

namespace SECATEUR_NAMESPACE::detail {

/// Sends tables to a GPU with no wait. Each is copied to pinned memory, which is used again once
/// the GPU has read it. A graph reads it at every launch, and so keeps it.
class uploader {
 public:
  uploader() = default;
  uploader(const uploader&) = delete;
  uploader& operator=(const uploader&) = delete;
  /// The GPU must be idle.
  ~uploader() {
    for (const slot& one : slots_) {
      ignore_failure(cudaFreeHost(one.data));
      if (one.read != nullptr) {
        ignore_failure(cudaEventDestroy(one.read));
      }
    }
  }

  /// The stream's GPU must be current.
  void send(cudaStream_t stream, const void* from, std::size_t bytes, void* to) {
    const relaxed_capture allowed;
    slot& free = free_slot(bytes);
    std::memcpy(free.data, from, bytes);
    free.taken = true;
    check_cuda(cudaMemcpyAsync(to, free.data, bytes, cudaMemcpyDefault, stream), "copy a table");
    if (!is_capturing(stream)) {
      check_cuda(cudaEventRecord(free.read, stream), "record an event");
      free.taken = false;
    }
  }

 private:
  struct slot {
    void* data = nullptr;
    std::size_t bytes = 0;
    cudaEvent_t read = nullptr;
    bool taken = false;  ///< Whether the event cannot tell when the slot is free.
  };

  /// By default, a capture forbids allocating and querying even what it does not record.
  class relaxed_capture {
   public:
    relaxed_capture() {
      check_cuda(cudaThreadExchangeStreamCaptureMode(&mode_), "change the capture mode");
    }
    relaxed_capture(const relaxed_capture&) = delete;
    relaxed_capture& operator=(const relaxed_capture&) = delete;
    ~relaxed_capture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

   private:
    cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  };

  slot& free_slot(std::size_t bytes) {
    for (slot& one : slots_) {
      if (one.bytes >= bytes && !one.taken) {
        const cudaError_t result = cudaEventQuery(one.read);
        if (result != cudaErrorNotReady) {
          check_cuda(result, "query an event");
          return one;
        }
      }
    }
    slot& made = slots_.emplace_back();
    check_cuda(cudaEventCreateWithFlags(&made.read, cudaEventDisableTiming), "create an event");
    check_cuda(cudaMallocHost(&made.data, std::bit_ceil(bytes)), "allocate pinned memory");
    made.bytes = std::bit_ceil(bytes);
    return made;
  }

  std::list<slot> slots_;
};

}  // namespace SECATEUR_NAMESPACE::detail
