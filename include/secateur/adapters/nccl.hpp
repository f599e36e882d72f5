#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "secateur/distributed/communicator.hpp"
#include "secateur/gpu/context.cuh"

namespace SECATEUR_NAMESPACE {

/// The ranks of a blocking NCCL communicator. It and the stream must outlive this, which converts
/// to a `communicator`. Values pass through 16 MB on its GPU, and each collective waits for the
/// stream.
class nccl_group {
 public:
  explicit nccl_group(ncclComm_t group, cudaStream_t stream = nullptr)
      : group_(group), stream_(stream) {
    check(ncclCommUserRank(group, &rank_));
    check(ncclCommCount(group, &size_));
    check(ncclCommCuDevice(group, &ordinal_));
    staged_ = detail::buffer<device>(std::make_shared<detail::gpu_context>(ordinal_), staged_bytes);
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void sum(std::span<std::int64_t> values) { sum_as(values, ncclInt64); }
  void sum(std::span<double> values) { sum_as(values, ncclFloat64); }
  void broadcast(std::span<std::byte> bytes, int root) {
    in_pieces(bytes, [&](void* data, std::size_t count) {
      return ncclBroadcast(data, data, count, ncclUint8, root, group_, stream_);
    });
  }

 private:
  static constexpr std::size_t staged_bytes = std::size_t{16} << 20U;

  template <class T, class Call>
  void in_pieces(std::span<T> values, const Call& call) {
    const detail::device_guard guard(ordinal_);
    for (std::size_t at = 0; at < values.size(); at += staged_bytes / sizeof(T)) {
      const std::span<T> piece =
          values.subspan(at, std::min(staged_bytes / sizeof(T), values.size() - at));
      copy(piece.data(), piece.size_bytes(), staged_.data());
      check(call(staged_.data(), piece.size()));
      copy(staged_.data(), piece.size_bytes(), piece.data());
      detail::check_cuda(cudaStreamSynchronize(stream_), "finish a collective");
    }
  }

  template <class T>
  void sum_as(std::span<T> values, ncclDataType_t type) {
    in_pieces(values, [&](void* data, std::size_t count) {
      return ncclAllReduce(data, data, count, type, ncclSum, group_, stream_);
    });
  }

  void copy(const void* from, std::size_t bytes, void* to) const {
    detail::check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy");
  }

  static void check(ncclResult_t result) {
    if (result != ncclSuccess) {
      detail::fail("NCCL failed: ", ncclGetErrorString(result));
    }
  }

  ncclComm_t group_;
  cudaStream_t stream_;
  int rank_ = 0;
  int size_ = 1;
  int ordinal_ = 0;
  detail::buffer<device> staged_;
};

}  // namespace SECATEUR_NAMESPACE
