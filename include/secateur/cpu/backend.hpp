#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <numeric>
#include <optional>

#include "secateur/core/buffer.hpp"
#include "secateur/core/digit_query.hpp"
#include "secateur/core/range.hpp"
#include "secateur/cpu/access/huge_pages.hpp"
#include "secateur/cpu/apply.hpp"
#include "secateur/cpu/masks.hpp"
#include "secateur/cpu/score/lowering.hpp"
#include "secateur/cpu/sorting.hpp"

#ifdef SECATEUR_COMPILED
#include "secateur/compiled/backend.hpp"
#include "secateur/compiled/cpu_kernels.hpp"
#else
#include "secateur/cpu/products.hpp"
#include "secateur/cpu/quantize/codes.hpp"
#include "secateur/cpu/quantize/histograms.hpp"
#include "secateur/cpu/score/distances.hpp"
#include "secateur/cpu/score/outputs.hpp"
#include "secateur/cpu/select/digit_counts.hpp"
#include "secateur/cpu/select/groups.hpp"
#include "secateur/cpu/select/rows.hpp"
#endif

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The front end has checked shapes and spaces. Whatever writes a mask leaves its padding 0.
struct cpu_primitives {
  using scratch = scratch_scope;

  /// The calls of many tensors, which a GPU joins into few launches and one wait. Scratch that
  /// lanes share must be taken before the batch is made. It ends with a `flush` or a `wait`.
  class batch {
   public:
    explicit batch(cpu& ex) : ex_(ex) {}

    /// Calls `work()`. Lanes with no `flush` between them may run side by side, so none may write
    /// what another uses. A lane that is alone, and a call outside lanes, has a `flush` to each
    /// side.
    template <class Work>
    void lane(const Work& work, bool /*is_alone*/ = false) {
      is_open_ = true;
      work();
      is_open_ = false;
      ++lanes_;
    }
    static void flush() {}
    /// Waits for all lanes, and raises the fault of the first that has one.
    static void wait() {}
    /// After a fault in the data, the position among this batch's lanes of the one that met it.
    [[nodiscard]] std::optional<std::size_t> failed_lane() const {
      return is_open_ ? std::optional(lanes_) : std::nullopt;
    }

    // These three are for inside a lane. What comes to the host is there after `wait`.

    void write(const void* from, std::size_t bytes, void* to) { copy_bytes(ex_, from, bytes, to); }
    void read(const void* from, std::size_t bytes, void* to) { copy_bytes(ex_, from, bytes, to); }
    /// The number of bits that are set in both of two masks, which may be one.
    void count_kept(const std::uint64_t* one, const std::uint64_t* other, std::int64_t size,
                    std::int64_t* count) {
      const auto bits = [&](const std::uint64_t* words) {
        return mask_view<host>(words, mask_bytes(size), shape{size});
      };
      const auto term = [](std::int64_t /*index*/, std::uint64_t a, std::uint64_t b) {
        return static_cast<std::uint64_t>(std::popcount(a & b));
      };
      *count = static_cast<std::int64_t>(sum_words(ex_, term, bits(one), bits(other)));
    }

   private:
    cpu& ex_;
    std::size_t lanes_ = 0;
    bool is_open_ = false;
  };

  static buffer<host> make_buffer(cpu& /*ex*/, std::size_t bytes) {
    buffer<host> result(bytes);
    prefer_huge_pages(result.data(), bytes);
    return result;
  }

  static void clear_buffer(cpu& /*ex*/, buffer<host>& bytes) {
    if (bytes.size() > 0) {
      std::memset(bytes.data(), 0, bytes.size());
    }
  }

  static void copy_bytes(cpu& /*ex*/, const void* from, std::size_t bytes, void* to) {
    if (bytes > 0) {
      std::memcpy(to, from, bytes);
    }
  }

  /// Fails unless the executor can use the memory of these views and buffers. The primitives check
  /// the views that they are given themselves.
  template <class... Views>
  static void require_reachable(cpu& /*ex*/, const Views&... /*views*/) {}

  // These three cross between the host and the executor's space. The last two wait.

  template <class T>
  static void write_value(cpu& /*ex*/, T value, T* place) {
    *place = value;
  }
  static void read_bytes(cpu& ex, const void* from, std::size_t bytes, void* to) {
    copy_bytes(ex, from, bytes, to);
  }
  static void write_bytes(cpu& ex, const void* from, std::size_t bytes, void* to) {
    copy_bytes(ex, from, bytes, to);
  }

  /// Calls `step(i)` for each i below `count`. A call is about as much work as `cost` weights.
  template <class Step>
  static void for_each(cpu& ex, std::int64_t count, std::int64_t cost, const Step& step) {
    for_each_index(ex, count, cost, step);
  }

  /// Raises `check.report(i)` for the lowest i below `count` for which `check.is_bad(i)`. Wherever
  /// a primitive raises for a fault in the data, it may do so at the next wait instead, provided
  /// that the primitives in between write nothing.
  template <class Check>
  static void require_none(cpu& ex, std::int64_t count, const Check& check) {
    lowest_index found;
    for_each_index(ex, count, 16, [&](std::int64_t i) {
      if (check.is_bad(i)) {
        found.offer(i);
      }
    });
    if (const auto index = found.value()) {
      check.report(*index).raise();
    }
  }

  // These two work in place, on scratch: they may write even after a fault in the data.

  /// Sorts unsigned keys upwards, and their values with them. Equal keys keep their order.
  template <class Key, class Value>
  static void sort(cpu& ex, Key* keys, Value* values, std::int64_t count) {
    sort_by_digits(ex, keys, values, count);
  }

  /// Each value becomes the sum of those up to and including it. They are unsigned integers, so
  /// that every executor gives the same bits; CUB's scan of floats differs from run to run.
  template <class T>
  static void scan(cpu& ex, T* values, std::int64_t count) {
    scan_in_runs(ex, values, count);
  }

  /// Word i of `out` becomes `map(word i of each input...)`. `out` may be an input.
  template <class Map, class... Views>
  static void map_words(cpu& ex, Map map, const writable_mask_view<host>& out,
                        const Views&... inputs) {
    map_mask_words(ex, map, out, inputs...);
  }

  /// The sum modulo 2^64 of `term(i, word i of each input...)`.
  template <class Term, class... Views>
  static std::uint64_t sum_words(cpu& ex, Term term, const Views&... inputs) {
    return sum_mask_words(ex, term, inputs...);
  }

  /// `Element` is the type of both views, or void if only they know it.
  template <class Element>
  static void apply(cpu& ex, const masked_input<host>& in, const any_view<host>& out) {
    visit_dtype<Element>(out.dtype(), [&]<class T>(T /*unused*/) {
      apply_mask<bits_of<T>>(ex, kept_of(in), in.values, out);
    });
  }

  /// Masks `input_at(0)` to `input_at(tensors - 1)` in place, in one dispatch.
  template <class InputAt>
  static void apply_all(cpu& ex, std::int64_t tensors, const InputAt& input_at) {
    apply_masks(ex, tensors, input_at);
  }

  /// Sets the bit of each element that has any `significant` bit.
  template <class Bits>
  static void pack_flags(cpu& ex, const void* data, const layout& view, Bits significant,
                         const writable_mask_view<host>& out) {
    pack_nonzero(ex, static_cast<const std::byte*>(data), view, significant, out.words());
  }

  /// Writes `one` for each set bit and 0 for each clear one.
  template <class Bits>
  static void unpack_flags(cpu& ex, const mask_view<host>& bits, Bits one, void* data,
                           const layout& view) {
    unpack_bits(ex, bits, one, static_cast<std::byte*>(data), view);
  }

  // In these two, `pair_at(t)` gives the unit_bits of each tensor. Null bits are passed over,
  // and units that are single elements have bits only to intersect.

  /// Sets each unit's bit if the mask keeps any of its elements.
  template <class PairAt>
  static void find_kept_units(cpu& ex, std::int64_t tensors, const PairAt& pair_at) {
    for (std::int64_t t = 0; t < tensors; ++t) {
      if (const auto pair = pair_at(t); pair.bits != nullptr) {
        find_units_with_bits(ex, pair.elements, pair.units, pair.bits);
      }
    }
  }

  /// Writes each unit's bit to its elements or, if `intersect`, ANDs it in: for all or for none.
  template <class PairAt>
  static void spread_units(cpu& ex, std::int64_t tensors, const PairAt& pair_at, bool intersect) {
    for (std::int64_t t = 0; t < tensors; ++t) {
      const auto [units, elements, bits] = pair_at(t);
      if (bits != nullptr && units.is_by_elements()) {
        map_words(ex, std::bit_and{}, elements, mask_view<host>(elements),
                  mask_view{bits, elements.byte_count(), elements.shape()});
      } else if (bits != nullptr) {
        spread_unit_bits(ex, {bits, units.grid().size()}, units, elements.words(), intersect);
      }
    }
  }

  // In the three selections, units that are pruned already rank below all others, ties go in index
  // order, and a NaN among the other scores raises nan_error.

  /// Prunes the k lowest units of the fields `field_at(0)` to `field_at(tensors - 1)`. Given
  /// limits, one for each, it may prune any number of the lowest, and should try for the number
  /// that comes to k once each tensor's part is held to its limits. It may hold any part itself.
  template <class FieldAt, class Limits = std::nullptr_t>
  static void select_lowest(cpu& ex, std::int64_t tensors, const FieldAt& field_at,
                            const selection_bits* bits, std::int64_t k, Limits limits = nullptr) {
    select(ex, tensors, field_at, bits, [&](const auto* sources) {
      return select_lowest_keys(ex, sources, tensors, bits, k, limits);
    });
  }

  /// Calls `search(bits of a key, count)`, where `count(digit_query, counts)` writes to zeroed
  /// counts on the host how many of the fields' units have each digit. NaN ranks above all else.
  template <class FieldAt, class Search>
  static void count_digits(cpu& ex, std::int64_t tensors, const FieldAt& field_at,
                           const selection_bits* bits, const unit_places* places,
                           const Search& search) {
    with_key_sources(ex, tensors, field_at, bits, [&]<class Key>(const key_source<Key>* sources) {
      search(8 * int{sizeof(Key)}, [&](const digit_query& query, std::int64_t* counts) {
        count_key_digits(ex, sources, tensors, places, query, counts);
      });
    });
  }

  /// Prunes the k lowest units at each index of the middle axis, in each of `layers` such splits.
  template <class Field>
  static void select_in_rows(cpu& ex, const Field& field, const selection_bits& bits,
                             const axis_split& rows, std::int64_t k, std::int64_t layers = 1) {
    select(ex, 1, only<Field>{field}, &bits, [&](const auto* source) {
      return select_row_keys(ex, source, rows, layers, k, bits.result);
    });
  }

  /// Keeps the n highest of every m units along the middle axis.
  template <class Field>
  static void select_in_groups(cpu& ex, const Field& field, const selection_bits& bits,
                               const axis_split& along, int n, int m) {
    select(ex, 1, only<Field>{field}, &bits, [&](const auto* source) {
      return select_group_keys(ex, source, along, n, m, bits.result);
    });
  }

  /// Writes each unit's score to the element of `out` with the same row-major index. The
  /// scores are those that a selection with these bits ranks by; a pruned unit's is 0.
  template <class Field>
  static void write_scores(cpu& ex, const Field& field, const any_view<host>& out,
                           const selection_bits& bits = {}) {
    scratch_scope scratch(ex);
    store_scores(ex, exact_scores(ex, scratch, field, out.size(), bits), out);
  }

  /// Adds each unit's score to a contiguous view, or raises nan_error and adds nothing.
  template <class Field>
  static void add_scores(cpu& ex, const Field& field, const any_view<host>& sums,
                         const selection_bits& bits = {}) {
    scratch_scope scratch(ex);
    add_to_sums(ex, exact_scores(ex, scratch, field, sums.size(), bits), sums);
  }

  // An op is an element_op of quant/codec.hpp. It gets the scale of each element's unit and the
  // element of each input, all of one dtype, with those that the mask prunes as +0.

  /// Writes the op's results, rounded to that dtype. `out` may be an input. Takes no scratch.
  template <class Op, class... Others>
  static void map_op(cpu& ex, const Op& op, const scaled_units& scales, const any_view<host>& out,
                     const masked_input<host>& in, const Others&... others) {
    map_by_op(ex, op, scales, out, in, others...);
  }

  /// The sum of the op's results over each unit of a tensor that is not empty.
  template <class Op>
  static void sum_op(cpu& ex, const Op& op, const scaled_units& scales,
                     const masked_input<host>& in, const any_view<host>& other, double* sums) {
    sum_by_op(ex, op, scales, in, other, sums);
  }

  /// Packs the op's codes. Raises `missing.report(i)` for the first i at which it gave no_code.
  template <class Op, class Missing>
  static void encode(cpu& ex, const Op& op, const scaled_units& scales,
                     const masked_input<host>& in, std::byte* codes, const Missing& missing) {
    if (const auto index = pack_by_op(ex, op, scales, in, codes)) {
      missing.report(*index).raise();
    }
  }

  /// Writes the op's result for each packed code.
  template <class Op>
  static void decode(cpu& ex, const Op& op, const scaled_units& scales, const std::byte* codes,
                     const any_view<host>& out) {
    unpack_by_op(ex, op, scales, codes, out);
  }

  /// Writes a product whose output is not empty.
  template <class Space>
  static void multiply(cpu& ex, const bitmask_product<Space>& product) {
    product.visit_values([&]<class T>(T /*unused*/) { multiply_bitmask<T>(ex, product); });
  }

  /// Writes a range with the largest magnitude that any of these has. Takes no scratch.
  template <class Range>
  static void find_widest(cpu& ex, const Range* ranges, std::int64_t count, Range* whole) {
    *whole = {};
    std::mutex guard;
    parallel_for(ex, {ex, count, 2}, [&](int, std::int64_t first, std::int64_t last) {
      const Range own = std::accumulate(ranges + first, ranges + last, Range{},
                                        [](Range a, Range b) { return a.joined(b); });
      const std::lock_guard lock(guard);
      *whole = whole->joined(own);
    });
  }

  // These three take a tensor that is not empty, and see its finite, unpruned elements as floats.

  /// Writes the range of each unit, with +0 for -0, and how many unpruned elements are not finite.
  template <class Space = host>
  static void find_ranges(cpu& ex, const masked_input<Space>& in, const tiling& units,
                          value_range* ranges, std::int64_t* non_finite) {
    *non_finite = find_unit_ranges(ex, in, units, ranges);
  }

  /// Does `find_ranges` into `batch`, and adds each unit's values to its 2 * bins counts. Before it
  /// adds any it calls `cover(unit)`, which widens `ranges` and the counts to what `batch` holds so
  /// far. Nothing fails after the first call.
  template <class Cover>
  static void count_bins(cpu& ex, const masked_input<host>& in, const tiling& units,
                         const Cover& cover, const value_range* ranges, int bins,
                         std::int64_t* counts, value_range* batch, std::int64_t* non_finite) {
    *non_finite = count_unit_bins(ex, in, units, {cover, ranges, bins, counts, batch});
  }

  /// Calls `use(unit, values, count)` with the values of each unit, in row-major order.
  template <class User>
  static void for_each_sample(cpu& ex, const masked_input<host>& in, const tiling& units,
                              const User& use) {
    visit_unit_values(ex, in, units, use);
  }

 private:
  template <class FieldAt, class Selector>
  static void select(cpu& ex, std::int64_t tensors, const FieldAt& field_at,
                     const selection_bits* bits, const Selector& selector) {
    with_key_sources(ex, tensors, field_at, bits, [&](const auto* sources) {
      if (!selector(sources)) {
        report_nan(ex, sources, tensors);
        fail("the scores changed while they were being ranked");
      }
    });
  }

  template <class Field>
  static const key_source<std::int64_t>* exact_scores(cpu& ex, scratch_scope& scratch,
                                                      const Field& field, std::int64_t units,
                                                      selection_bits bits = {}) {
    bits.units = units;
    return lower_fields<std::int64_t, Field>(ex, scratch, 1, only<Field>{field}, &bits,
                                             dtype::float64);
  }
};

template <>
struct backend<cpu> : primitives_for<cpu, cpu_primitives> {};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
