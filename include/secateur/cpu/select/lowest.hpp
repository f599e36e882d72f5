#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "secateur/cpu/select/sweeps.hpp"

// Prunes the k lowest keys of any number of tensors, perhaps with limits on each tensor's part.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Returns a key such that all below it are pruned and all above it kept, unless a key is NaN.
template <class Key>
std::optional<Key> select_in_cache(cpu& ex, const key_sequence<Key>& keys,
                                   const selection_bits* bits, std::int64_t k) {
  scratch_scope scratch(ex);
  Key* const buffer = scratch.take<Key>(key_room(keys.size()));
  keys.copy(ex.instructions(), 0, keys.size(), buffer);
  const cached_keys<Key> all{ex.instructions(), padded_keys(buffer, keys.size())};
  search_hint<Key> hint = all.hint_for(k);
  cut<Key> at = narrow(bracket<Key>::everything(keys.size()), k, 0, all, hint).cut_for(k);
  bool nan = false;
  for (std::int64_t t = 0; t < keys.tensors; ++t) {
    const key_source<Key>& source = keys.sources[t];
    nan |= write_cut<Key>({all.set, {bytes_of(buffer + keys.starts[t]), source.size}},
                          source.infinity, at, bits[t].result);
  }
  return nan ? std::nullopt : std::optional(at.key);
}

/// Prunes a prefix of the order, and tries for the one that has k keys once each tensor is held to
/// its limits. A tensor whose limit lies wholly outside the sample's brackets is held to it at
/// once, so that it is read only once.
template <class Key>
bool select_within_limits(cpu& ex, const key_sequence<Key>& keys, const selection_bits* bits,
                          std::int64_t k, const count_limits* limits) {
  lowest_selector<Key> selector(ex, keys, bits);
  scratch_scope scratch(ex);
  const key_sample<Key> sample(ex, scratch, keys);
  const sampled_tensors<Key> count(scratch, sample, keys);
  const prefix_estimate prefix = count.estimate_prefix(ex, k, limits);
  if (prefix.length == 0 || prefix.length == keys.size()) {
    return selector.run(prefix.length).has_value();
  }
  const bracket_plan<Key> plan = plan_brackets(ex, sample, keys.size(), prefix.length,
                                               selector.capacity(), prefix.uncertainty);
  const Key low = plan.edges[0];
  const Key high = plan.edges[plan.brackets];

  auto* const open = scratch.take<key_source<Key>>(keys.tensors);
  auto* const open_limits = scratch.take<count_limits>(keys.tensors);
  for (std::int64_t t = 0; t < keys.tensors; ++t) {
    open[t] = keys.sources[t];
    open_limits[t] = limits[t];
    const bool is_over = count(t, low) > limits[t].most;
    if (open[t].size == 0 || (!is_over && count(t, high) >= limits[t].least)) {
      continue;
    }
    const std::int64_t held = is_over ? limits[t].most : limits[t].least;
    const std::int64_t starts[] = {0, open[t].size};
    const key_sequence<Key> own{open + t, starts, 1};
    selector.aim_at(own, bits + t);
    const std::optional<Key> edge = own.size() > tuning_of(ex).cached_keys
                                        ? selector.run(held)
                                        : select_in_cache(ex, own, bits + t, held);
    if (!edge) {
      return false;
    }
    if (is_over ? *edge <= low : *edge > high) {
      k -= held;
      open[t].size = 0;
      open_limits[t] = count_limits{};
    }
  }
  const auto rest = key_sequence<Key>::of(scratch, open, keys.tensors);
  if (rest.size() == 0) {
    return true;
  }
  selector.aim_at(rest, bits);
  return selector.run_within(plan, k, open_limits);
}

/// Writes each tensor's `bits.result`. Returns false if a key is NaN. A caller that has no
/// limits does not compile their search.
template <class Key, class Limits = std::nullptr_t>
[[nodiscard]] bool select_lowest_keys(cpu& ex, const key_source<Key>* sources, std::int64_t tensors,
                                      const selection_bits* bits, std::int64_t k,
                                      Limits limits = nullptr) {
  scratch_scope scratch(ex);
  const auto keys = key_sequence<Key>::of(scratch, sources, tensors);
  if (keys.size() <= tuning_of(ex).cached_keys) {
    return select_in_cache(ex, keys, bits, k).has_value();
  }
  if constexpr (!std::is_null_pointer_v<Limits>) {
    if (limits != nullptr) {
      return select_within_limits(ex, keys, bits, k, limits);
    }
  }
  return lowest_selector<Key>(ex, keys, bits).run(k).has_value();
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
