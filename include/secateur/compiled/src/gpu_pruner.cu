#include "secateur/compiled/src/pruner.hpp"
#include "secateur/gpu.cuh"

bool secateur_compiled::gpu_pruner(const request& call, std::exception_ptr& thrown,
                                   std::string& message) noexcept {
  using namespace secateur::detail;
  return server::answer(call, thrown, message, offer_pruner<secateur::gpu>);
}
