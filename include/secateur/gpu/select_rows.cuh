#pragma once

#include <cstdint>

#include "secateur/gpu/cut_search.cuh"
#include "secateur/gpu/key_source.cuh"

// The k lowest units of each row, one block to a row. It counts the row until the candidates fit
// shared memory, usually once. A second read, from the GPU's cache, writes the bits that are
// certain and sets the candidates aside, and the search ends among those.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu {

template <class Source, class Key = typename Source::key_type>
struct select_each_row {
  Source source;
  unit_geometry rows;
  std::int64_t k;
  int position_bits;
  std::uint32_t cache_room;
  bool owns_words;  ///< Whether no two rows share 32 bits. If they do, the mask starts as ones.
  fault_sink faults;

  struct storage {
    digit_counts counts;
    key_cache<Key> cache;
    cut_search<Key> next;
  };

  SECATEUR_DEVICE void operator()() const {
    auto& own = block::shared<storage>();
    own.counts.clear();
    for (std::int64_t row = block::index(); row < rows.units(); row += block::count()) {
      if (block::rank() == 0) {
        own.cache.offered = 0;
      }
      block::barrier();
      cut_search<Key> search(k, rows.unit_size(), position_bits);
      while (!search.is_done() && search.candidates() > cache_room) {
        for_each_piece(row, [&](piece part, const octet<Key>& keys) {
          search.count(own.counts.of, keys, part.first, part.lanes());
        });
        search = settled(search, own);
      }
      write_certain_bits(row, search, own.cache);
      block::barrier();
      if (!search.is_done()) {
        finish_in_cache(search, own);
      }
    }
  }

  template <class User>
  SECATEUR_DEVICE void for_each_piece(std::int64_t row, const User& use) const {
    for (std::int64_t number = block::rank(); number < rows.pieces(); number += block_size) {
      const piece part = rows.piece_of(row, number);
      use(part, source.keys(part));
    }
  }

  SECATEUR_DEVICE static cut_search<Key> settled(const cut_search<Key>& search, storage& own) {
    block::barrier();
    search.settle_digit(own.counts.take(), own.next);
    block::barrier();
    return own.next;
  }

  SECATEUR_DEVICE void write_certain_bits(std::int64_t row, const cut_search<Key>& search,
                                          key_cache<Key>& cache) const {
    for_each_piece(row, [&](piece part, const octet<Key>& keys) {
      source.note_nan(faults, part.first, keys);
      const std::uint32_t open =
          search.is_done() ? 0 : search.candidate_lanes(keys, part.first) & part.lanes();
      const std::uint32_t pruned =
          search.highest().covered(keys, part.first) & part.lanes() & ~open;
      if (owns_words) {
        write_lanes(source.result, part.first, ~pruned);
      } else {
        clear_lanes(source.result, part.first, pruned);
      }
      cache.offer(keys, part.first, open, cache_room);
    });
  }

  SECATEUR_DEVICE void finish_in_cache(cut_search<Key> search, storage& own) const {
    const key_cache<Key>& cache = own.cache;
    const std::uint32_t held = at_most(cache.offered, cache_room);
    while (!search.is_done()) {
      for (std::uint32_t i = block::rank(); i < held; i += block_size) {
        if (search.is_candidate(cache.keys[i], cache.positions[i])) {
          search.count(own.counts.of, cache.keys[i], cache.positions[i]);
        }
      }
      search = settled(search, own);
    }
    for (std::uint32_t i = block::rank(); i < held; i += block_size) {
      if (search.highest().covers(cache.keys[i], cache.positions[i])) {
        clear_lanes(source.result, cache.positions[i], 1);
      }
    }
  }
};

struct keep_all_from {
  std::uint64_t* words;
  std::int64_t first_word;
  std::int64_t size;

  SECATEUR_DEVICE void operator()(std::int64_t i) const {
    words[first_word + i] = low_bits(size - (first_word + i) * 64);
  }
};

template <class Source>
void select_in_long_rows(gpu& ex, const Source& source, const axis_split& rows, std::int64_t layers,
                         std::int64_t k) {
  if (rows.outer * rows.inner >= std::int64_t{1} << 32) {
    fail("per_row on a GPU takes rows of fewer than 2^32 units, not ", rows.outer * rows.inner);
  }
  const shape extents{layers, rows.outer, rows.extent, rows.inner};
  const unit_geometry geometry(tiling(extents, blocks{1, rows.outer, 1, rows.inner}));
  const bool owns_words = rows.inner % 32 == 0;
  const std::int64_t words = word_count(source.size);
  const std::int64_t first_word = owns_words ? words - 1 : 0;
  launch_each(ex, words - first_word, keep_all_from{source.result, first_word, source.size});
  launch(ex, blocks_for(ex, geometry.units()),
         select_each_row<Source>{source, geometry, k, position_bits_for(source.size),
                                 state_of(ex).tuning.cached_keys, owns_words, fault_sink(ex)});
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu
