#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "secateur/cpu/select/lowest.hpp"

// Prunes the k lowest keys of each row. Row r is the keys (o, r, i) of an axis_split: `outer`
// pieces of `inner` keys each. A stack has `layers` such splits, one after another.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The longest row that one thread takes alone. A place within it fits 16 bits.
inline constexpr std::int64_t longest_cached_row = 1 << 16;

/// Appends the bits of one row. Returns whether it met a NaN.
template <class Key>
bool append_row(const cached_keys<Key>& row, Key infinity, std::int64_t k, search_hint<Key>& hint,
                bit_writer& out) {
  // The last few counts each gain only a key or two, so a long row makes them on a band.
  constexpr std::int64_t most = 256;
  const std::int64_t length = row.keys.count;
  const std::int64_t ahead = row.ahead;
  const std::int64_t enough = length >= 2048 ? std::min(length / 96, most) : 0;
  const bracket<Key> range = narrow(bracket<Key>::everything(length), k, enough, row, hint);
  if (range.settles(k)) {
    cut<Key> at = range.cut_for(k);
    return write_cut(row.set, row.keys, infinity, at, out);
  }
  std::uint64_t words[longest_cached_row / 64];
  alignas(64) Key keys[key_room(most)];
  std::uint16_t places[most + 2];
  const band_list<Key> band{keys, places};
  const sweep_counts swept =
      sweep_keys(row.set, row.keys, range.low, range.high, infinity, words, 0, band, ahead);
  const cached_keys<Key> few{row.set, padded_keys(keys, swept.inside)};
  const std::int64_t rest = k - range.up_to_low;
  search_hint<Key> within;
  const bracket<Key> last =
      narrow<Key>({range.low, range.high, 0, swept.inside}, rest, 0, few, within);
  patch_band(band, swept.inside, last.cut_for(rest), words);
  hint.key = last.high;
  out.append({words, length}, 0, length);
  return swept.nan;
}

/// Rows of one piece are searched where they lie, while the next row is on its way to the cache.
template <class Key>
bool select_in_whole_rows(cpu& ex, const key_source<Key>& source, const axis_split& rows,
                          std::int64_t k, std::uint64_t* result) {
  const std::int64_t length = rows.inner;
  const work_split work(ex, rows.extent, length);
  scratch_scope scratch(ex);
  Key* const buffers = scratch.take<Key>(work.workers * key_room(length));
  std::atomic<bool> nan = false;
  parallel_for(ex, work, [&](int worker, std::int64_t row, std::int64_t last) {
    const instruction_set set = ex.instructions();
    bit_writer out(result, row * length);
    search_hint<Key> hint;
    for (; row < last; ++row) {
      const key_span<Key> keys =
          source.read(set, row * length, length, buffers + worker * key_room(length));
      const bool in_place = keys.data != bytes_of(buffers + worker * key_room(length));
      if (append_row<Key>({set, keys, in_place ? length * width<Key> : 0}, source.infinity, k, hint,
                          out)) {
        nan = true;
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
  std::atomic<bool> nan = false;
  parallel_for(ex, work, [&](int worker, std::int64_t item, std::int64_t last) {
    const instruction_set set = ex.instructions();
    Key* const keys = all_keys + worker * batch * room;
    std::uint64_t* const bits = all_bits + worker * batch * words;
    search_hint<Key> hint;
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
        clear_padding(bits + row * words, length);
        bit_writer out(bits + row * words, 0);
        if (append_row<Key>({set, own}, source.infinity, k, hint, out)) {
          nan = true;
        }
      }
      const bit_reader chosen(bits, count * words * 64);
      for (std::int64_t o = 0; o < rows.outer; ++o) {
        bit_writer out(result, piece_start(o));
        prefetch<64>(result, piece_start(o + 8) / 8);
        if (rows.inner == 1) {
          std::uint64_t column = 0;
          for (std::int64_t row = 0; row < count; ++row) {
            column |= (bits[row * words + (o >> 6)] >> (o & 63) & 1U) << row;
          }
          out.append(column, count);
          continue;
        }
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
  return rows.outer == 1
             ? select_in_whole_rows(ex, source, {1, layers * rows.extent, rows.inner}, k, result)
             : select_in_woven_rows(ex, source, rows, layers, k, result);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
