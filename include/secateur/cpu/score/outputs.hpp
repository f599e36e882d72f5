#pragma once

#include <cstddef>
#include <cstdint>

#include "secateur/cpu/select/key_passes.hpp"

// Writes the scores that 64-bit keys stand for.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

template <class Element, class Key, class Update>
void update_from_scores(cpu& ex, const key_source<Key>& source, const any_view<host>& out,
                        const Update& update) {
  visit_dtype<Element>(out.dtype(), [&]<class T>(T /*unused*/) {
    parallel_tiles(ex, out.size(), [&](std::int64_t first, std::int64_t count) {
      alignas(64) Key keys[tile_size];
      source.copy(ex.instructions(), first, count, keys);
      scatter<bits_of<T>>(out.writable_data(), out, first, count, [&](std::byte* target) {
        for (std::int64_t i = 0; i < count; ++i, target += sizeof(T)) {
          store(target, static_cast<T>(update(target, score_of(keys[i]))));
        }
      });
    });
  });
}

template <class Key>
void store_scores(cpu& ex, const key_source<Key>* source, const any_view<host>& out) {
  update_from_scores<void>(ex, *source, out,
                           [](const std::byte* /*old*/, double score) { return score; });
}

/// To floats or doubles. Raises nan_error before it adds any.
template <class Key>
void add_to_sums(cpu& ex, const key_source<Key>* source, const any_view<host>& sums) {
  report_nan(ex, source, 1);
  if (sums.dtype() == dtype::float32) {
    update_from_scores<float>(
        ex, *source, sums, [](const std::byte* old, double add) { return load<float>(old) + add; });
  } else {
    update_from_scores<double>(ex, *source, sums, [](const std::byte* old, double add) {
      return load<double>(old) + add;
    });
  }
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
