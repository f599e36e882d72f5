#pragma once

#include <cstdint>

#include "secateur/compiled/built_in.hpp"
#include "secateur/cpu/score/key_source.hpp"

// A program's own criteria and observers reach the CPU's kernels in secateur::compiled through
// these, which stand in for cpu/select and cpu/quantize. It builds only the loop over its functor.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

template <class Result, class Key, class... Rest>
Result call_with_keys(function_name name, cpu& ex, const key_source<Key>* sources, Rest... rest) {
  using call = across<library_part::pruning, Result(cpu&, const key_source<Key>*, Rest...)>;
  return call::call(name, ex, sources, rest...);
}

template <class Key>
bool select_lowest_keys(cpu& ex, const key_source<Key>* sources, std::int64_t tensors,
                        const selection_bits* bits, std::int64_t k, const count_limits* limits) {
  return call_with_keys<bool>({"lowest_keys", sizeof(Key)}, ex, sources, tensors, bits, k, limits);
}

template <class Key, class... Rest>
bool select_row_keys(cpu& ex, const key_source<Key>* source, Rest... rest) {
  return call_with_keys<bool>({"row_keys", sizeof(Key)}, ex, source, rest...);
}

template <class Key, class... Rest>
bool select_group_keys(cpu& ex, const key_source<Key>* source, Rest... rest) {
  return call_with_keys<bool>({"group_keys", sizeof(Key)}, ex, source, rest...);
}

template <class Key, class... Rest>
void count_key_digits(cpu& ex, const key_source<Key>* sources, Rest... rest) {
  call_with_keys<void>({"key_digits", sizeof(Key)}, ex, sources, rest...);
}

template <class Key>
void report_nan(cpu& ex, const key_source<Key>* sources, std::int64_t tensors) {
  call_with_keys<void>({"report_nan", sizeof(Key)}, ex, sources, tensors);
}

template <class Key>
void store_scores(cpu& ex, const key_source<Key>* source, const any_view<host>& out) {
  call_with_keys<void>("store_scores", ex, source, out);
}

template <class Key>
void add_to_sums(cpu& ex, const key_source<Key>* source, const any_view<host>& sums) {
  call_with_keys<void>("add_to_sums", ex, source, sums);
}

template <class User>
void visit_unit_values(cpu& ex, const masked_input<host>& in, const tiling& units,
                       const User& use) {
  const auto unfused = [&](std::int64_t unit, const float* values, std::int64_t count) {
    portable::enter([&](portable /*isa*/) { use(unit, values, count); });
  };
  using call = across<library_part::quantization,
                      void(cpu&, const masked_input<host>&, const tiling&, const sample_callback&)>;
  call::call("unit_values", ex, in, units, unfused);
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
