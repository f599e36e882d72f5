#pragma once

// The kernels are built here, as a header-only program builds them.
#undef SECATEUR_COMPILED

#include <cstdint>

#include "secateur/compiled/built_in.hpp"
#include "secateur/compiled/src/serving.hpp"
#include "secateur/prune/built_in.hpp"
#include "secateur/secateur.hpp"

// The primitives that compiled/backend.hpp asks for.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

template <class Executor, class Bits>
void offer_flags(server& to) {
  to.offer("pack_flags", backend<Executor>::template pack_flags<Bits>);
  to.offer("unpack_flags", backend<Executor>::template unpack_flags<Bits>);
}

template <class Executor, class Field>
void select_lowest_of(Executor& ex, std::int64_t tensors, const field_array<Field>& fields,
                      const selection_bits* bits, std::int64_t k, const count_limits* limits) {
  backend<Executor>::select_lowest(ex, tensors, fields, bits, k, limits);
}

template <class Executor, class Field>
void offer_field(server& to) {
  using ops = backend<Executor>;
  constexpr std::size_t which = built_in_fields<space_of<Executor>>::template position<Field>();
  to.offer({"select_lowest", which}, select_lowest_of<Executor, Field>);
  to.offer({"count_digits", which},
           ops::template count_digits<field_array<Field>, search_callback>);
  to.offer({"select_in_rows", which}, ops::template select_in_rows<Field>);
  to.offer({"select_in_groups", which}, ops::template select_in_groups<Field>);
  to.offer({"write_scores", which}, ops::template write_scores<Field>);
  to.offer({"add_scores", which}, ops::template add_scores<Field>);
}

template <class Executor, class... Fields>
void offer_fields(server& to, type_list<Fields...> /*unused*/) {
  (offer_field<Executor, Fields>(to), ...);
}

template <class Executor>
void offer_pruning(server& to) {
  using ops = backend<Executor>;
  using space = space_of<Executor>;
  to.offer("apply", ops::template apply<void>);
  to.offer("apply_all", ops::template apply_all<input_callback<space>>);
  to.offer("find_kept_units", ops::template find_kept_units<pair_callback<mask_view<space>>>);
  to.offer("spread_units", ops::template spread_units<pair_callback<writable_mask_view<space>>>);
  offer_flags<Executor, std::int8_t>(to);
  offer_flags<Executor, std::int16_t>(to);
  offer_flags<Executor, std::int32_t>(to);
  offer_flags<Executor, std::int64_t>(to);
  offer_fields<Executor>(to, built_in_fields<space>{});
}

template <class Executor, class... Steps, class... Users>
void offer_searches(server& to, type_list<Steps...> /*unused*/, type_list<Users...> /*unused*/) {
  using ops = backend<Executor>;
  (to.offer({"for_each", histogram_searches::position<Steps>()}, ops::template for_each<Steps>),
   ...);
  (to.offer({"for_each_sample", sample_searches::position<Users>()},
            ops::template for_each_sample<Users>),
   ...);
}

template <class Executor, class Op, class... Others>
void offer_map(server& to) {
  using view = any_view<space_of<Executor>>;
  void (*const map)(Executor&, const element_op<Op>&, const scaled_units&, const view&,
                    const masked_input<space_of<Executor>>&, const Others&...) =
      backend<Executor>::map_op;
  to.offer({"map_op", built_in_ops::position<element_op<Op>>()}, map);
}

template <class Executor, class Op>
void offer_sum(server& to) {
  to.offer({"sum_op", built_in_ops::position<element_op<Op>>()},
           backend<Executor>::template sum_op<element_op<Op>>);
}

template <class Executor>
void offer_quantization(server& to) {
  using ops = backend<Executor>;
  using space = space_of<Executor>;
  offer_map<Executor, fake_quantize_op>(to);
  offer_map<Executor, straight_through_op, any_view<space>>(to);
  offer_sum<Executor, scale_term_op>(to);
  offer_sum<Executor, zero_point_term_op>(to);
  to.offer("encode", ops::template encode<element_op<encode_op>, missing_code>);
  to.offer("decode", ops::template decode<element_op<decode_op>>);
  to.offer("multiply", ops::template multiply<space>);
  to.offer("find_ranges", ops::template find_ranges<space>);
  to.offer("count_bins", ops::template count_bins<cover_batch>);
  offer_searches<Executor>(to, histogram_searches{}, sample_searches{});
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
