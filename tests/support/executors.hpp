#pragma once

// The conformance suite is built once for the CPU's executors and once for the GPU's.

#include <secateur/secateur.hpp>

#ifdef SECATEUR_TEST_GPU
#include "support/gpu_executors.hpp"
#else
#include "support/cpu_executors.hpp"
#endif
#include "support/tensor.hpp"

namespace test {

inline sec::cpu& host_executor() {
  static sec::cpu only{{.threads = 1}};
  return only;
}

/// A copy of a state object that the test can read.
template <class State>
auto on_host(const State& state) {
  return state.to(host_executor());
}

inline flags flags_of(const sec::mask<space>& bits) { return to_flags(on_host(bits).view()); }

}  // namespace test
