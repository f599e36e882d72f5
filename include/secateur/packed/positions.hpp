#pragma once

#include <cstdint>

#include "secateur/mask/operations.hpp"

// A kept element's position is the number of kept elements before it, in row-major order.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The elements or values that one task of packing or unpacking takes.
inline constexpr std::int64_t packing_chunk = 512;

SECATEUR_HD inline std::int64_t ones_in(std::uint64_t bits) {
  return static_cast<std::int64_t>(set_bit_count{}(0, bits));
}

/// `bits` is not 0.
SECATEUR_HD inline int lowest_one(std::uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __ffsll(static_cast<long long>(bits)) - 1;
#else
  return std::countr_zero(bits);
#endif
}

/// The kept elements in [first, last).
template <class Space>
SECATEUR_HD std::int64_t count_between(const mask_view<Space>& kept, std::int64_t first,
                                       std::int64_t last) {
  std::int64_t count = 0;
  for (; first < last; first += 64) {
    count += ones_in(bits_between(kept, first, last));
  }
  return count;
}

/// The position at which each chunk of a mask starts, and then the number that it keeps.
template <class Space>
struct position_table {
  mask_view<Space> kept;
  std::int64_t* starts;

  [[nodiscard]] SECATEUR_HD std::int64_t chunks() const {
    return ceil_div(kept.size(), packing_chunk);
  }

  /// `index` may be one past the end.
  [[nodiscard]] SECATEUR_HD std::int64_t position_of(std::int64_t index) const {
    return starts[index / packing_chunk] +
           count_between(kept, index / packing_chunk * packing_chunk, index);
  }

  /// Calls `visit(position, index)` for each position in [first, last), which is not empty.
  template <class Visitor>
  SECATEUR_HD void for_positions(std::int64_t first, std::int64_t last, Visitor&& visit) const {
    std::int64_t chunk = 0;
    for (std::int64_t beyond = chunks(); beyond - chunk > 1;) {
      const std::int64_t middle = (chunk + beyond) / 2;
      (starts[middle] <= first ? chunk : beyond) = middle;
    }
    std::int64_t position = starts[chunk];
    for (std::int64_t word = chunk * (packing_chunk / 64); position < last; ++word) {
      for (std::uint64_t bits = kept.word(word); bits != 0 && position < last; bits &= bits - 1) {
        if (position >= first) {
          visit(position, word * 64 + lowest_one(bits));
        }
        ++position;
      }
    }
  }

  /// The same for the kept elements of one chunk.
  template <class Visitor>
  SECATEUR_HD void for_chunk(std::int64_t first, std::int64_t last, Visitor&& visit) const {
    std::int64_t position = starts[first / packing_chunk];
    for (; first < last; first += 64) {
      for (std::uint64_t bits = kept.word(first / 64); bits != 0; bits &= bits - 1) {
        visit(position++, first + lowest_one(bits));
      }
    }
  }
};

/// A prefix sum in four passes, so that it needs no primitive of its own.
template <class Space>
struct position_pass {
  static constexpr std::int64_t span = 256;
  enum class step : std::uint8_t { count, scan_spans, scan_totals, add_totals };

  position_table<Space> table;
  std::int64_t* totals;
  step now;

  SECATEUR_HD void operator()(std::int64_t i) const {
    const std::int64_t entries = table.chunks() + 1;
    if (now == step::count) {
      table.starts[i] = count_between(table.kept, i * packing_chunk,
                                      at_most((i + 1) * packing_chunk, table.kept.size()));
    } else if (now == step::scan_spans) {
      totals[i] = scan(table.starts + i * span, at_most(entries - i * span, +span));
    } else if (now == step::scan_totals) {
      scan(totals, ceil_div(entries, span));
    } else {
      table.starts[i] += totals[i / span];
    }
  }

  SECATEUR_HD static std::int64_t scan(std::int64_t* counts, std::int64_t size) {
    std::int64_t sum = 0;
    for (std::int64_t i = 0; i < size; ++i) {
      sum += counts[i];
      counts[i] = sum - counts[i];
    }
    return sum;
  }
};

inline namespace SECATEUR_BASELINE {

template <class Executor, class Space>
position_table<Space> find_positions(Executor& ex, typename backend<Executor>::scratch& scratch,
                                     const mask_view<Space>& kept) {
  using pass = position_pass<Space>;
  const std::int64_t entries = ceil_div(kept.size(), packing_chunk) + 1;
  const std::int64_t spans = ceil_div(entries, pass::span);
  const position_table<Space> table{kept, scratch.template take<std::int64_t>(entries)};
  auto* const totals = scratch.template take<std::int64_t>(spans);
  backend<Executor>::for_each(ex, entries, 64, pass{table, totals, pass::step::count});
  backend<Executor>::for_each(ex, spans, pass::span, pass{table, totals, pass::step::scan_spans});
  backend<Executor>::for_each(ex, 1, 1, pass{table, totals, pass::step::scan_totals});
  backend<Executor>::for_each(ex, entries, 1, pass{table, totals, pass::step::add_totals});
  return table;
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
