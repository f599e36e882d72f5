#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "emulator/machine.hpp"
#include "secateur/gpu/block.cuh"

// Stands in for the library's file of this name, which states each contract.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu {

template <class Kernel>
cudaError_t enqueue(cudaStream_t stream, int blocks, Kernel kernel) {
  return emulator::launch_grid(stream, blocks, kernel);
}

template <class Term>
cudaError_t enqueue_sum(cudaStream_t stream, void* scratch, std::size_t& bytes, std::int64_t count,
                        const Term& term, std::uint64_t* sum) {
  if (scratch == nullptr) {
    bytes = 1000;
    return cudaSuccess;
  }
  return emulator::launch(stream, [=] {
    std::memset(scratch, 0xcd, bytes);
    *sum = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      *sum += term(i);
    }
  });
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu
