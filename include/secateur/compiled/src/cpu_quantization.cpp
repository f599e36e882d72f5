#include "secateur/compiled/src/primitives.hpp"

bool secateur_compiled::cpu_quantization(const request& call, std::exception_ptr& thrown,
                                         std::string& message) noexcept {
  using namespace secateur::detail;
  return server::answer(call, thrown, message, [](server& to) {
    offer_quantization<secateur::cpu>(to);
    to.offer("unit_values", visit_unit_values<sample_callback>);
  });
}
