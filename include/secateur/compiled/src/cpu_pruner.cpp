#include "secateur/compiled/src/pruner.hpp"
#include "secateur/secateur.hpp"

bool secateur_compiled::cpu_pruner(const request& call, std::exception_ptr& thrown,
                                   std::string& message) noexcept {
  using namespace secateur::detail;
  return server::answer(call, thrown, message, offer_pruner<secateur::cpu>);
}
