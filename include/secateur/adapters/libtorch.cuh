#pragma once

#include <c10/cuda/CUDAStream.h>

#include "secateur/adapters/libtorch.hpp"

namespace SECATEUR_NAMESPACE::libtorch {

/// The stream on which libtorch queues this thread's work for a GPU. Give its result to a `gpu`, or
/// the function itself to an `executor_set<cpu, gpu>`, which then follows stream guards.
[[nodiscard]] inline cudaStream_t current_stream(device which) {
  // To libtorch too, -1 is the current GPU.
  return c10::cuda::getCurrentCUDAStream(
      detail::checked_cast<c10::DeviceIndex>(which.ordinal, "the GPU ordinal"));
}

}  // namespace SECATEUR_NAMESPACE::libtorch
