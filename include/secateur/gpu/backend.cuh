#pragma once

#include <cstddef>
#include <cstdint>

#include "secateur/gpu/batch.cuh"
#include "secateur/gpu/codes.cuh"
#include "secateur/gpu/digit_counts.cuh"
#include "secateur/gpu/lowering.cuh"
#include "secateur/gpu/mask_kernels.cuh"
#include "secateur/gpu/products.cuh"
#include "secateur/gpu/select_groups.cuh"
#include "secateur/gpu/select_lowest.cuh"
#include "secateur/gpu/select_rows.cuh"
#include "secateur/gpu/sorting.cuh"
#include "secateur/gpu/teams.cuh"

#ifdef SECATEUR_COMPILED
#include "secateur/compiled/backend.hpp"
#endif

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {
namespace on_gpu {

/// cpu/backend.hpp states the contract of each.
struct primitives {
  using scratch = scratch_scope;
  using batch = lane_batch;

  static buffer<device> make_buffer(gpu& ex, std::size_t bytes) {
    const std::shared_ptr<gpu_context>& memory = state_of(ex).context;
    return {memory, memory->allocate_in_order(bytes, "make a new object"), bytes};
  }

  // Copies and fills are kernels too, so that they stop at a fault.

  /// State is made of 32-bit words.
  static void clear_buffer(gpu& ex, buffer<device>& bytes) {
    require_reachable(ex, bytes);
    fill(ex, static_cast<std::uint32_t*>(bytes.data()), static_cast<std::int64_t>(bytes.size() / 4),
         0);
  }

  static void copy_bytes(gpu& ex, const void* from, std::size_t bytes, void* to) {
    queue_copy(ex, from, bytes, to);
  }

  template <class... Views>
  static void require_reachable(gpu& ex, const Views&... views) {
    on_gpu::require_reachable(ex, views...);
  }

  template <class T>
  static void write_value(gpu& ex, T value, T* place) {
    on_gpu::fill(ex, place, 1, value);
  }

  static void read_bytes(gpu& ex, const void* from, std::size_t bytes, void* to) {
    const device_guard guard(ex.space().ordinal);
    require_not_capturing(ex.stream(), "wait for a result");
    if (bytes > 0) {
      check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, ex.stream()), "copy");
    }
    ex.wait();
  }

  static void write_bytes(gpu& ex, const void* from, std::size_t bytes, void* to) {
    ex.wait();  // a copy would not stop at a fault
    read_bytes(ex, from, bytes, to);
  }

  template <class Step>
  static void for_each(gpu& ex, std::int64_t count, [[maybe_unused]] std::int64_t cost,
                       const Step& step) {
    if constexpr (takes_team<Step>) {
      search_each(ex, count, cost, step);
    } else {
      launch_each(ex, count, step);
    }
  }

  template <class Check>
  static void require_none(gpu& ex, std::int64_t count, const Check& check) {
    launch_each(ex, count, note_if_bad<Check>{check, fault_sink(ex)});
    commit_fault<decltype(check.report(0))>(ex, check);
  }

  template <class Key, class Value>
  static void sort(gpu& ex, Key* keys, Value* values, std::int64_t count) {
    sort_pairs(ex, keyed_values<Key, Value>{keys, values}, count);
  }

  template <class T>
  static void scan(gpu& ex, T* values, std::int64_t count) {
    scan_values(ex, values, count);
  }

  template <class Map, class... Views>
  static void map_words(gpu& ex, Map map, const writable_mask_view<device>& out,
                        const Views&... inputs) {
    require_reachable(ex, out, inputs...);
    launch_each(ex, word_count(out.size()),
                map_word<Map, sizeof...(Views)>{map, {inputs...}, out.words(), out.size()});
  }

  template <class Term, class... Views>
  static std::uint64_t sum_words(gpu& ex, Term term, const Views&... inputs) {
    require_reachable(ex, inputs...);
    const word_term<Term, sizeof...(Views)> terms{term, {inputs...}};
    const std::int64_t words = word_count(terms.inputs.masks[0].size());
    const device_guard guard(ex.space().ordinal);
    require_not_capturing(ex.stream(), "wait for a result");
    scratch_scope scope(ex);
    auto* const sum = scope.take<std::uint64_t>(1);
    run_algorithm(ex, "launch a sum", [&](void* room, std::size_t& bytes) {
      return enqueue_sum(ex.stream(), room, bytes, words, terms, sum);
    });
    std::uint64_t result = 0;
    read_bytes(ex, sum, sizeof result, &result);
    return result;
  }

  template <class Element>
  static void apply(gpu& ex, const masked_input<device>& in, const any_view<device>& out) {
    apply_batch<Element> batch(ex, 1);
    batch.add(in, out);
    batch.run();
  }

  template <class InputAt>
  static void apply_all(gpu& ex, std::int64_t tensors, const InputAt& input_at) {
    apply_batch<> batch(ex, tensors);
    for (std::int64_t t = 0; t < tensors; ++t) {
      const masked_input<device> in = input_at(t);
      batch.add(in, in.values);
    }
    batch.run();
  }

  template <class Bits>
  static void pack_flags(gpu& ex, const void* data, const layout& view, Bits significant,
                         const writable_mask_view<device>& out) {
    require_reachable(ex, out);
    launch_each(ex, word_count(out.size()) * 8,
                pack_piece<Bits>{{data, view}, significant, out.words(), out.size()});
  }

  template <class Bits>
  static void unpack_flags(gpu& ex, const mask_view<device>& bits, Bits one, void* data,
                           const layout& view) {
    require_reachable(ex, bits);
    launch_each(ex, bits.byte_count(),
                unpack_piece<Bits>{bits.data(), one, {data, view}, bits.size()});
  }

  template <class PairAt>
  static void find_kept_units(gpu& ex, std::int64_t tensors, const PairAt& pair_at) {
    scratch_scope scope(ex);
    const auto jobs = unit_bits_jobs(ex, scope, tensors, pair_at);
    launch_tasks(ex, jobs, clear_unit_bits{});
    launch_tasks(ex, jobs, mark_kept_units{});
  }

  template <class PairAt>
  static void spread_units(gpu& ex, std::int64_t tensors, const PairAt& pair_at, bool intersect) {
    scratch_scope scope(ex);
    launch_tasks(ex, unit_bits_jobs(ex, scope, tensors, pair_at), spread_unit_word{intersect});
  }

  template <class FieldAt>
  static void select_lowest(gpu& ex, std::int64_t tensors, const FieldAt& field_at,
                            const selection_bits* bits, std::int64_t k,
                            const count_limits* /*limits*/ = nullptr) {
    with_gpu_key(tensors, field_at, [&]<class Key>(Key /*unused*/) {
      using source = source_for<Key, FieldAt>;
      scratch_scope scope(ex);
      job_list<source> sources(scope, tensors);
      std::int64_t units = 0;
      lower<Key>(ex, scope, tensors, field_at, bits, [&](const source& one) {
        sources.add(one);
        units += one.size;
      });
      if (units > 0) {
        select_lowest_units(ex, sources, units, k);
      }
    });
  }

  template <class FieldAt, class Search>
  static void count_digits(gpu& ex, std::int64_t tensors, const FieldAt& field_at,
                           const selection_bits* bits, const unit_places* places,
                           const Search& search) {
    with_gpu_key(tensors, field_at, [&]<class Key>(Key /*unused*/) {
      using source = source_for<Key, FieldAt>;
      scratch_scope scope(ex);
      job_list<placed_source<source>> sources(scope, tensors);
      lower<Key>(ex, scope, tensors, field_at, bits,
                 [&](const source& one) { sources.add(placed_source<source>{one, *places++}); });
      const auto jobs = sources.upload(ex);
      constexpr std::int64_t digits = digit_query::most_digits;
      auto* const found = scope.take<std::uint64_t>(digits);
      search(8 * int{sizeof(Key)}, [&](const digit_query& query, std::int64_t* counts) {
        fill(ex, found, digits, 0);
        launch_tasks(ex, jobs, count_placed_digits<source>{query, found});
        read_bytes(ex, found, digits * sizeof *found, counts);
      });
    });
  }

  template <class Field>
  static void select_in_rows(gpu& ex, const Field& field, const selection_bits& bits,
                             const axis_split& rows, std::int64_t k, std::int64_t layers = 1) {
    if (layers * rows.extent == 1) {
      return select_lowest(ex, 1, only<Field>{field}, &bits, k);
    }
    with_source(ex, field, bits, [&](const auto& source) {
      if (layers == 1 && rows.outer * rows.inner <= most_rivals) {
        select_by_counting(ex, source, rows, k, 0);
      } else {
        select_in_long_rows(ex, source, rows, layers, k);
      }
    });
  }

  template <class Field>
  static void select_in_groups(gpu& ex, const Field& field, const selection_bits& bits,
                               const axis_split& along, int n, int m) {
    with_source(ex, field, bits,
                [&](const auto& source) { select_by_counting(ex, source, along, n, m); });
  }

  template <class Field>
  static void write_scores(gpu& ex, const Field& field, const any_view<device>& out,
                           selection_bits bits = {}) {
    bits.units = out.size();
    with_source<std::int64_t>(ex, field, bits, [&]<class S>(const S& source) {
      launch_each(ex, out.size(), store_score<S>{source, operand(ex, out), false});
    });
  }

  template <class Field>
  static void add_scores(gpu& ex, const Field& field, const any_view<device>& sums,
                         selection_bits bits = {}) {
    bits.units = sums.size();
    with_source<std::int64_t>(ex, field, bits, [&]<class S>(const S& source) {
      const operand out(ex, sums);
      launch_each(ex, sums.size(), note_if_bad<score_is_nan<S>>{{source}, fault_sink(ex)});
      commit_fault<nan_score>(ex, nan_at_index{});
      launch_each(ex, sums.size(), store_score<S>{source, out, true});
    });
  }

  template <class Op, class... Others>
  static void map_op(gpu& ex, const Op& op, const scaled_units& scales, const any_view<device>& out,
                     const masked_input<device>& in, const Others&... others) {
    with_real(out, [&]<class Real>(Real /*unused*/) {
      map_tensor(ex, bound_op<Real, Op, 1 + sizeof...(Others)>(ex, op, in, others...), scales, out);
    });
  }

  template <class Op>
  static void sum_op(gpu& ex, const Op& op, const scaled_units& scales,
                     const masked_input<device>& in, const any_view<device>& other, double* sums) {
    with_real(other, [&]<class Real>(Real /*unused*/) {
      using fold = op_fold<bound_op<Real, Op, 2>>;
      fold_units(ex, fold{{sums}, {ex, op, in, other}, scales.columns}, scales.units);
    });
  }

  template <class Op, class Missing>
  static void encode(gpu& ex, const Op& op, const scaled_units& scales,
                     const masked_input<device>& in, std::byte* codes, const Missing& missing) {
    encode_tensor(ex, op, scales, in, codes, missing);
  }

  template <class Op>
  static void decode(gpu& ex, const Op& op, const scaled_units& scales, const std::byte* codes,
                     const any_view<device>& out) {
    decode_tensor(ex, op, scales, codes, out);
  }

  template <class Space>
  static void multiply(gpu& ex, const bitmask_product<Space>& product) {
    const std::int64_t blocks = ceil_div(product.rows * product.batch, block_size / warp_size);
    product.visit_values([&]<class T>(T /*unused*/) {
      launch(ex, blocks_for(ex, blocks), multiply_rows<T>{product});
    });
  }

  template <class Range>
  static void find_widest(gpu& ex, const Range* ranges, std::int64_t count, Range* whole) {
    write_value(ex, Range{0, 0}, whole);
    launch_each(ex, count, widen_to_magnitude{ranges, whole});
  }

  template <class Space>
  static void find_ranges(gpu& ex, const masked_input<Space>& in, const tiling& units,
                          value_range* ranges, std::int64_t* non_finite) {
    write_value(ex, std::int64_t{0}, non_finite);
    fold_units(ex, range_fold{{ex, in}, ranges, reinterpret_cast<std::uint64_t*>(non_finite)},
               units);
  }

  template <class Cover>
  static void count_bins(gpu& ex, const masked_input<device>& in, const tiling& units,
                         const Cover& cover, const value_range* ranges, int bins,
                         std::int64_t* counts, value_range* batch, std::int64_t* non_finite) {
    find_ranges(ex, in, units, batch, non_finite);
    const bin_counting counting = plan_counting(ex, in, units, ranges, bins, counts);
    launch_each(ex, units.grid().size(), cover);
    count_unit_bins(ex, counting);
  }

  template <class User>
  static void for_each_sample(gpu& ex, const masked_input<device>& in, const tiling& units,
                              const User& use) {
    search_samples(ex, in, units, use);
  }
};

}  // namespace on_gpu

template <>
struct backend<gpu> : primitives_for<gpu, on_gpu::primitives> {};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
