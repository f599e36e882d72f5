#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "secateur/adapters/executor_set.hpp"
#include "secateur/gpu/executor.cuh"

namespace SECATEUR_NAMESPACE {

/// Serves the host and every GPU, with executors for each stream that is used. It touches CUDA
/// only when it is first given a GPU's data. The streams must outlive it.
template <>
class executor_set<cpu, gpu> {
 public:
  /// `stream_on` is asked in each call, so it can follow a framework's current stream. Without it,
  /// work goes to the default stream.
  explicit executor_set(cpu_options options = {},
                        std::function<cudaStream_t(device)> stream_on = nullptr)
      : on_host_(std::move(options)), shared_(std::make_shared<shared>()) {
    shared_->stream_on = std::move(stream_on);
  }

  /// Returns `work(ex)`, which must have one type for both kinds of executor. It does not wait for
  /// the GPU. A fault in the data stays with the executor, which the next call on that stream gets.
  template <class Work>
  decltype(auto) run(location where, Work&& work) const {
    if (where.is_host()) {
      return on_host_.run(where, work);
    }
    const device which{detail::require_gpu(where.gpu())};
    cudaStream_t stream = shared_->stream_on ? shared_->stream_on(which) : nullptr;
    return shared_->pool.lend(
        [&](const gpu& ex) { return ex.space() == which && ex.stream() == stream; },
        [&] { return gpu(which, stream); }, work);
  }

  /// As above, where the tensor is.
  template <tensor_like Tensor, class Work>
  decltype(auto) run(const Tensor& tensor, Work&& work) const {
    return run(detail::location_of(tensor), work);
  }

 private:
  struct shared {
    std::function<cudaStream_t(device)> stream_on;
    detail::executor_pool<gpu> pool;
  };

  executor_set<cpu> on_host_;
  std::shared_ptr<shared> shared_;
};

}  // namespace SECATEUR_NAMESPACE
