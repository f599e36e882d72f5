#include "secateur/compiled/src/primitives.hpp"
// The above comes first, as it decides how the rest is built.
#include "secateur/gpu.cuh"

bool secateur_compiled::gpu_quantization(const request& call, std::exception_ptr& thrown,
                                         std::string& message) noexcept {
  using namespace secateur::detail;
  return server::answer(call, thrown, message, offer_quantization<secateur::gpu>);
}
