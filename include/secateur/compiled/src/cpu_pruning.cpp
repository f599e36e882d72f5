#include "secateur/compiled/src/primitives.hpp"

namespace secateur::detail {
namespace {

/// What compiled/cpu_kernels.hpp asks for.
template <class Key>
void offer_keys(server& to) {
  to.offer({"lowest_keys", sizeof(Key)}, select_lowest_keys<Key, const count_limits*>);
  to.offer({"row_keys", sizeof(Key)}, select_row_keys<Key>);
  to.offer({"group_keys", sizeof(Key)}, select_group_keys<Key>);
  to.offer({"key_digits", sizeof(Key)}, count_key_digits<Key>);
  to.offer({"report_nan", sizeof(Key)}, report_nan<Key>);
}

}  // namespace
}  // namespace secateur::detail

bool secateur_compiled::cpu_pruning(const request& call, std::exception_ptr& thrown,
                                    std::string& message) noexcept {
  using namespace secateur::detail;
  return server::answer(call, thrown, message, [](server& to) {
    offer_pruning<secateur::cpu>(to);
    offer_keys<std::int16_t>(to);
    offer_keys<std::int32_t>(to);
    offer_keys<std::int64_t>(to);
    to.offer("store_scores", store_scores<std::int64_t>);
    to.offer("add_to_sums", add_to_sums<std::int64_t>);
  });
}
