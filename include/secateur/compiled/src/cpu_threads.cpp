// The executor is built here, as a header-only program builds it.
#undef SECATEUR_COMPILED

#include "secateur/compiled/src/serving.hpp"
#include "secateur/cpu/executor.hpp"

bool secateur_compiled::cpu_threads(const request& call, std::exception_ptr& thrown,
                                    std::string& message) noexcept {
  using namespace secateur::detail;
  return server::answer(call, thrown, message,
                        [](server& to) { to.offer("start", start_executor<secateur::cpu>); });
}
