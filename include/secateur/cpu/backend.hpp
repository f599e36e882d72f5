#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <vector>

#include "secateur/core/buffer.hpp"
#include "secateur/cpu/lowering.hpp"
#include "secateur/cpu/mask_kernels.hpp"
#include "secateur/cpu/select_groups.hpp"
#include "secateur/cpu/select_lowest.hpp"
#include "secateur/cpu/select_rows.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The front end has checked shapes and spaces. Whatever writes a mask leaves its padding 0.
template <>
struct backend<cpu> {
  using scratch = scratch_scope;

  static buffer<host> make_buffer(cpu& /*ex*/, std::size_t bytes) { return buffer<host>(bytes); }

  static void clear_buffer(cpu& /*ex*/, buffer<host>& bytes) {
    if (bytes.size() > 0) {
      std::memset(bytes.data(), 0, bytes.size());
    }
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

  /// The indices of the set bits, on the host.
  static std::vector<std::int64_t> kept_indices(cpu& /*ex*/, const mask_view<host>& bits) {
    std::vector<std::int64_t> indices;
    for (std::int64_t word = 0; word < word_count(bits.size()); ++word) {
      for (std::uint64_t rest = bits.word(word); rest != 0; rest &= rest - 1) {
        indices.push_back(word * 64 + std::countr_zero(rest));
      }
    }
    return indices;
  }

  /// `Element` is the type of both views, or void if only they know it.
  template <class Element>
  static void apply(cpu& ex, const mask_view<host>& bits, const any_view<host>& in,
                    const any_view<host>& out) {
    visit_dtype<Element>(in.dtype(),
                         [&]<class T>(T /*unused*/) { apply_mask<bits_of<T>>(ex, bits, in, out); });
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

  /// One bit for each unit: whether the mask keeps any of its elements.
  static void find_kept_units(cpu& ex, const mask_view<host>& bits, const tiling& units,
                              std::uint64_t* result) {
    find_units_with_bits(ex, bits, units, result);
  }

  /// Writes each unit's bit to its elements or, if `intersect`, ANDs it in. Takes no scratch.
  static void spread_units(cpu& ex, const std::uint64_t* chosen, const tiling& units,
                           const writable_mask_view<host>& out, bool intersect) {
    spread_unit_bits(ex, {chosen, units.grid().size()}, units, out.words(), intersect);
  }

  // In the three selections, units that are pruned already rank below all others, ties go in index
  // order, and a NaN among the other scores raises nan_error.

  /// Prunes the k lowest units of the fields `field_at(0)` to `field_at(tensors - 1)`.
  template <class FieldAt>
  static void select_lowest(cpu& ex, std::int64_t tensors, const FieldAt& field_at,
                            const selection_bits* bits, std::int64_t k) {
    select(ex, tensors, field_at, bits,
           [&](const auto* sources) { return select_lowest_keys(ex, sources, tensors, bits, k); });
  }

  /// Prunes the k lowest units at each index of the middle axis.
  template <class Field>
  static void select_in_rows(cpu& ex, const Field& field, const selection_bits& bits,
                             const axis_split& rows, std::int64_t k) {
    select(ex, 1, only<Field>{field}, &bits,
           [&](const auto* source) { return select_row_keys(ex, *source, rows, k, bits.result); });
  }

  /// Keeps the n highest of every m units along the middle axis.
  template <class Field>
  static void select_in_groups(cpu& ex, const Field& field, const selection_bits& bits,
                               const axis_split& along, int n, int m) {
    select(ex, 1, only<Field>{field}, &bits, [&](const auto* source) {
      return source->size == 0 || group_selector(ex, *source, along, n, m, bits.result).run();
    });
  }

  /// Writes each unit's score to the element of `out` with the same row-major index.
  template <class Field>
  static void write_scores(cpu& ex, const Field& field, const any_view<host>& out) {
    scratch_scope scratch(ex);
    const auto& source = exact_scores(ex, scratch, field, out.size());
    update_from_scores(ex, source, out,
                       [](const std::byte* /*old*/, double score) { return score; });
  }

  /// Adds each unit's score to a contiguous view, or raises nan_error and adds nothing.
  template <class Field>
  static void add_scores(cpu& ex, const Field& field, const any_view<host>& sums) {
    scratch_scope scratch(ex);
    const auto& source = exact_scores(ex, scratch, field, sums.size());
    report_nan(ex, &source, 1);
    if (sums.dtype() == dtype::float32) {
      update_from_scores<float>(ex, source, sums, [](const std::byte* old, double add) {
        return load<float>(old) + add;
      });
    } else {
      update_from_scores<double>(ex, source, sums, [](const std::byte* old, double add) {
        return load<double>(old) + add;
      });
    }
  }

 private:
  template <class Field>
  struct only {
    const Field& field;
    const Field& operator()(std::int64_t /*tensor*/) const { return field; }
  };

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
  static const key_source<std::int64_t>& exact_scores(cpu& ex, scratch_scope& scratch,
                                                      const Field& field, std::int64_t units) {
    const selection_bits bits{.units = units};
    return *lower_fields<std::int64_t>(ex, scratch, 1, only<Field>{field}, &bits, dtype::float64);
  }

  template <class Element = void, class Update>
  static void update_from_scores(cpu& ex, const key_source<std::int64_t>& source,
                                 const any_view<host>& out, const Update& update) {
    visit_dtype<Element>(out.dtype(), [&]<class T>(T /*unused*/) {
      parallel_tiles(ex, out.size(), [&](std::int64_t first, std::int64_t count) {
        alignas(64) std::int64_t keys[tile_size];
        source.copy(ex.instructions(), first, count, keys);
        scatter<bits_of<T>>(out.writable_data(), out, first, count, [&](std::byte* target) {
          for (std::int64_t i = 0; i < count; ++i, target += sizeof(T)) {
            store(target, static_cast<T>(update(target, from_key(keys[i]))));
          }
        });
      });
    });
  }
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
