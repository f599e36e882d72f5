#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "secateur/cpu/select/columns.hpp"
#include "secateur/cpu/select/lowest.hpp"

// Prunes the k lowest keys of each row. Row r is the keys (o, r, i) of an axis_split: `outer`
// pieces of `inner` keys each. A stack has `layers` such splits, one after another.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Rows of one piece are searched where they lie, while the next row is on its way to the cache.
template <class Key>
bool select_in_whole_rows(cpu& ex, const key_source<Key>& source, const axis_split& rows,
                          std::int64_t k, std::uint64_t* result) {
  const std::int64_t length = rows.inner;
  const work_split work(ex, rows.extent, length);
  scratch_scope scratch(ex);
  Key* const buffers = scratch.take<Key>(work.workers * key_room(length));
  const typename row_selector<Key>::shared selectors(scratch, work.workers, length);
  std::atomic<bool> nan = false;
  parallel_for(ex, work, [&](int worker, std::int64_t row, std::int64_t last) {
    const instruction_set set = ex.instructions();
    std::uint64_t staged[longest_cached_row / 64];
    bit_writer out(result, row * length);
    row_selector<Key> selector = selectors.for_worker(worker, k, source.infinity);
    for (; row < last; ++row) {
      const key_span<Key> keys =
          source.read(set, row * length, length, buffers + worker * key_room(length));
      const std::byte* const next =
          source.stored != nullptr ? source.stored + (row + 1) * length * width<Key> : nullptr;
      std::uint64_t* const words = length % 64 == 0 ? result + row * length / 64 : staged;
      if (selector.select({set, keys, next}, words)) {
        nan = true;
      }
      if (words == staged) {
        out.append({staged, length}, 0, length);
      }
    }
  });
  return !nan;
}

/// Rows of many pieces are copied out several at a time, so that each read and write is a run.
template <class Key>
bool select_in_woven_rows(cpu& ex, const key_source<Key>& source, const axis_split& rows,
                          std::int64_t layers, std::int64_t k, std::uint64_t* result) {
  const std::int64_t length = rows.outer * rows.inner;
  const std::int64_t room = key_room(length);
  const std::int64_t words = word_count(length);
  const std::int64_t batch = std::clamp<std::int64_t>(
      std::min({4 * tuning_of(ex).cached_keys / room, tile_size / rows.inner, std::int64_t{32}}), 1,
      rows.extent);
  const std::int64_t batches = ceil_div(rows.extent, batch);
  const work_split work(ex, layers * batches, batch * length);
  scratch_scope scratch(ex);
  Key* const all_keys = scratch.take<Key>(work.workers * batch * room);
  auto* const all_bits = scratch.take<std::uint64_t>(work.workers * batch * words);
  const typename row_selector<Key>::shared selectors(scratch, work.workers, length);
  std::atomic<bool> nan = false;
  parallel_for(ex, work, [&](int worker, std::int64_t item, std::int64_t last) {
    const instruction_set set = ex.instructions();
    Key* const keys = all_keys + worker * batch * room;
    std::uint64_t* const bits = all_bits + worker * batch * words;
    row_selector<Key> selector = selectors.for_worker(worker, k, source.infinity);
    for (; item < last; ++item) {
      const std::int64_t first = item % batches * batch;
      const std::int64_t start = item / batches * rows.extent * length;
      const std::int64_t count = std::min(batch, rows.extent - first);
      const auto piece_start = [&](std::int64_t o) {
        return start + (o * rows.extent + first) * rows.inner;
      };
      for (std::int64_t o = 0; o < rows.outer; ++o) {
        if (count == 1) {
          source.copy(set, piece_start(o), rows.inner, keys + o * rows.inner);
          continue;
        }
        if (source.stored != nullptr) {
          prefetch<32 * sizeof(Key) + 64>(source.stored, piece_start(o + 8) * width<Key>);
        }
        alignas(64) Key buffer[key_room(tile_size)];
        const key_span<Key> pieces = source.read(set, piece_start(o), count * rows.inner, buffer);
        for (std::int64_t i = 0; i < rows.inner; ++i) {
          for (std::int64_t row = 0; row < count; ++row) {
            keys[row * room + o * rows.inner + i] = pieces[row * rows.inner + i];
          }
        }
      }
      for (std::int64_t row = 0; row < count; ++row) {
        const key_span<Key> own = padded_keys(keys + row * room, length);
        if (selector.select({set, own}, bits + row * words)) {
          nan = true;
        }
      }
      const bit_reader chosen(bits, count * words * 64);
      for (std::int64_t o = 0; o < rows.outer; ++o) {
        bit_writer out(result, piece_start(o));
        prefetch<64>(result, piece_start(o + 8) / 8);
        for (std::int64_t row = 0; row < count; ++row) {
          out.append(chosen, row * words * 64 + o * rows.inner, rows.inner);
        }
      }
    }
  });
  return !nan;
}

/// A row too long for the cache is a whole selection of its own, shared by all threads.
template <class Key>
bool select_in_long_rows(cpu& ex, const key_source<Key>& source, const axis_split& rows,
                         std::int64_t layers, std::int64_t k, std::uint64_t* result) {
  struct row_field {
    const key_source<Key>& whole;
    axis_split rows;
    std::int64_t row;

    [[nodiscard]] std::int64_t piece_start(std::int64_t o) const {
      return ((row / rows.extent * rows.outer + o) * rows.extent + row % rows.extent) * rows.inner;
    }
  } field{source, rows, 0};
  key_source<Key> row{
      .size = rows.outer * rows.inner, .field = &field, .infinity = source.infinity};
  row.compute = [](instruction_set set, const key_source<Key>& self, std::int64_t first,
                   std::int64_t count, Key* out) {
    const auto& own = *static_cast<const row_field*>(self.field);
    for (std::int64_t done = 0; done < count;) {
      const std::int64_t within = (first + done) % own.rows.inner;
      const std::int64_t part = std::min(count - done, own.rows.inner - within);
      own.whole.copy(set, own.piece_start((first + done) / own.rows.inner) + within, part,
                     out + done);
      done += part;
    }
  };
  scratch_scope scratch(ex);
  // A lone row needs no staging, which would take as much room as the mask.
  const bool lone = layers * rows.extent == 1;
  const selection_bits chosen{.result = lone ? result
                                             : scratch.take<std::uint64_t>(word_count(row.size))};
  for (; field.row < layers * rows.extent; ++field.row) {
    if (!select_lowest_keys(ex, lone ? &source : &row, 1, &chosen, k)) {
      return false;
    }
    for (std::int64_t o = 0; o < rows.outer && !lone; ++o) {
      bit_writer(result, field.piece_start(o))
          .append({chosen.result, row.size}, o * rows.inner, rows.inner);
    }
  }
  return true;
}

/// Returns false if a key is NaN.
template <class Key>
[[nodiscard]] bool select_row_keys(cpu& ex, const key_source<Key>* keys, const axis_split& rows,
                                   std::int64_t layers, std::int64_t k, std::uint64_t* result) {
  const key_source<Key>& source = *keys;
  if (source.size == 0) {
    return true;
  }
  clear_padding(result, source.size);
  if (rows.outer * rows.inner > std::min(tuning_of(ex).cached_keys, longest_cached_row)) {
    return select_in_long_rows(ex, source, rows, layers, k, result);
  }
  if (rows.outer > 1 && rows.inner == 1) {
    return column_selector(ex, source, rows.outer, rows.extent, layers, k).run(result);
  }
  return rows.outer == 1
             ? select_in_whole_rows(ex, source, {1, layers * rows.extent, rows.inner}, k, result)
             : select_in_woven_rows(ex, source, rows, layers, k, result);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
