#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "secateur/core/callback.hpp"
#include "secateur/core/executor.hpp"
#include "secateur/core/key_width.hpp"
#include "secateur/cpu/score/key_source.hpp"
#include "secateur/cpu/score/unit_sums.hpp"

// Turns fields into key sources. Each form of field says here how many scores it must store, and
// how its keys are computed.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

template <class Operands, class Rank, class Finish>
std::int64_t stored_scores(const mapped_field<Operands, Rank, Finish>& /*field*/) {
  return 0;
}
/// Sums are kept when that takes at most a bit for each weight; those of small units are
/// recomputed.
template <class Operands, class Term, class Finish>
std::int64_t stored_scores(const summed_field<Operands, Term, Finish>& field) {
  const std::int64_t units = field.units.grid().size();
  return units <= field.units.shape().size() / 64 ? units : 0;
}
inline std::int64_t stored_scores(const distance_field<host>& field) {
  return field.input.size() == 0 ? 0 : field.channels.extent;
}

/// Only 64-bit keys hold finished scores, and so compare with those of any other field.
template <class Key, class T, class Field>
void compute_mapped(instruction_set set, const key_source<Key>& source, std::int64_t first,
                    std::int64_t count, Key* out) {
  const auto& field = *static_cast<const Field*>(source.field);
  const operand_tiles<T, decltype(field.inputs)> tiles(set, field.inputs, {}, first, count);
  if constexpr (sizeof(Key) == 2) {
    blend<Key>(set, tiles.data[0], highest_key<Key>, {}, 0, count, 0, bytes_of(out));
  } else {
    const auto write_key = [&field](Key& key, auto... values) {
      if constexpr (sizeof(Key) == 8) {
        key = to_key(field.finish(static_cast<double>(field.rank(values...))));
      } else {
        key = to_key(static_cast<float>(field.rank(values...)));
      }
    };
    evaluate(set, tiles, count, write_key, out);
  }
}

template <class Key, class Operands, class Rank, class Finish>
void lower(cpu& ex, const mapped_field<Operands, Rank, Finish>& field, double* /*store*/,
           key_source<Key>& source) {
  const any_view<host>& view = field.inputs.views[0];
  visit_dtype<typename Operands::element_type>(field.inputs.element(), [&]<class T>(T /*unused*/) {
    using ranked = ranked_as<Operands, Rank, T>;
    if constexpr (sizeof(ranked) <= sizeof(Key)) {
      // Keys wider than the scores need are the rare case, so there 16-bit types share float's
      // loop.
      using element = std::conditional_t<sizeof(ranked) == sizeof(Key), T, real_of<T>>;
      using form = mapped_field<Operands, Rank, Finish>;
      source.compute = &compute_mapped<Key, element, form>;
      if constexpr (sizeof(Key) > 2) {
        if (ex.instructions() == instruction_set::portable) {
          source.compute = &compute_mapped<Key, real_of<T>, form>;
        }
      }
    }
    if (std::is_same_v<Rank, magnitude> && sizeof(T) == sizeof(Key) && view.is_contiguous()) {
      source.stored = view.data();
      source.significant = highest_key<Key>;
    }
  });
}

/// Turns scores into keys where they lie, and makes them the source.
inline void use_stored_scores(double* scores, key_source<std::int64_t>& source) {
  for (std::int64_t i = 0; i < source.size; ++i) {
    store(scores + i, to_key(scores[i]));
  }
  source.stored = bytes_of(scores);
}

inline void compute_sums(instruction_set set, const term_source& terms, std::int64_t first,
                         std::int64_t count, std::int64_t* out) {
  double sums[tile_size];
  sum_units(set, terms, first, count, sums);
  std::transform(sums, sums + count, out, [&](double sum) { return to_key(terms.finish(sum)); });
}

template <class Operands, class Term, class Finish>
void lower(cpu& ex, const summed_field<Operands, Term, Finish>& field, double* store,
           key_source<std::int64_t>& source) {
  if (stored_scores(field) > 0) {
    sum_all_units(ex, terms_of(ex.instructions(), field, source.kept_elements), store);
    use_stored_scores(store, source);
    return;
  }
  source.compute = [](instruction_set set, const key_source<std::int64_t>& self, std::int64_t first,
                      std::int64_t count, std::int64_t* out) {
    const auto& erased = *static_cast<const summed_field<Operands, Term, Finish>*>(self.field);
    compute_sums(set, terms_of(set, erased, self.kept_elements), first, count, out);
  };
}

template <class Space>
void lower(cpu& ex, const distance_field<Space>& field, double* store,
           key_source<std::int64_t>& source) {
  if (source.size > 0) {
    sum_distances(ex, field, source.kept_elements, source.kept_units(), store);
    use_stored_scores(store, source);
  }
}

/// One source for each field, with the keys of `precision`. Sums that are kept are computed now.
template <class Key, class Field>
[[gnu::noinline]] key_source<Key>* lower_fields(cpu& ex, scratch_scope& scratch,
                                                std::int64_t tensors,
                                                callback<const Field&(std::int64_t)> field_at,
                                                const selection_bits* bits, dtype precision) {
  const auto stored_by = [&](std::int64_t t) {
    return visit_field(field_at(t), [](const auto& field) { return stored_scores(field); });
  };
  std::int64_t stored = 0;
  for (std::int64_t t = 0; t < tensors; ++t) {
    stored += stored_by(t);
  }
  auto* const sources = scratch.take<key_source<Key>>(tensors);
  auto* store = scratch.take<double>(stored);
  for (std::int64_t t = 0; t < tensors; ++t) {
    key_source<Key>& source = sources[t];
    source = key_source<Key>{.size = bits[t].units,
                             .kept_elements = {bits[t].kept_elements, bits[t].elements},
                             .kept_words = bits[t].kept_units,
                             .infinity = static_cast<Key>(infinity_key(precision))};
    visit_field(field_at(t), [&](const auto& field) {
      source.field = &field;
      if constexpr (requires { lower(ex, field, store, source); }) {
        lower(ex, field, store, source);
      }
    });
    store += stored_by(t);
  }
  return sources;
}

/// Calls `use(sources)` with the narrowest keys that order the scores of all the fields.
template <class FieldAt, class User>
void with_key_sources(cpu& ex, std::int64_t tensors, const FieldAt& field_at,
                      const selection_bits* bits, const User& use) {
  scratch_scope scratch(ex);
  with_key_type(tensors, field_at, [&]<class Key>(Key /*unused*/, dtype precision) {
    use(lower_fields<Key, std::remove_cvref_t<decltype(field_at(0))>>(ex, scratch, tensors,
                                                                      field_at, bits, precision));
  });
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
