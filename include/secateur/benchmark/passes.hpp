#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "secateur/cpu/dispatch.hpp"
#include "secateur/cpu/simd/lines.hpp"
#include "secateur/cpu/threads/parallel.hpp"

// Plain passes over memory. Their only arithmetic is an exclusive or, whose time does not depend
// on the values.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Bytes to read, perhaps with as many from a second place, and perhaps a place to write them.
struct pass_region {
  std::int64_t bytes;
  const std::byte* first;
  const std::byte* second = nullptr;
  std::byte* out = nullptr;

  [[nodiscard]] pass_region part(std::int64_t begin, std::int64_t end) const {
    return {end - begin, first + begin, second != nullptr ? second + begin : nullptr,
            out != nullptr ? out + begin : nullptr};
  }
};

enum class pass_stores : std::uint8_t { plain, past_cache, by_memcpy };

/// One way to make a pass.
struct pass_form {
  int streams = 1;            ///< Places at which each thread works in turn: 1, 2, 4 or 8.
  std::int64_t distance = 0;  ///< How far ahead it prefetches; 0 leaves that to the hardware.
  pass_stores stores = pass_stores::plain;
  std::int64_t pieces = 1;  ///< What the threads share out.
  instruction_set instructions = best_instruction_set();
};

inline namespace SECATEUR_BASELINE {

inline constexpr std::int64_t pass_step = 128;

/// The region is `Streams` equal runs of whole steps. Returns as `run_pass` does. Each stream has
/// its own instructions: a load that jumped between them would mislead the hardware's prefetcher.
template <class Lines, int Streams, bool HasSecond, bool Writes>
SECATEUR_INLINE std::uint64_t pass_streams(pass_region region, pass_form form, std::uint8_t key) {
  using lanes = typename Lines::lanes;
  const lanes keys = lanes{} + key * std::uint64_t{0x0101010101010101};
  const bool bypasses = form.stores == pass_stores::past_cache;
  const std::int64_t length = region.bytes / Streams;
  constexpr int lines = Streams == 1 ? 2 : Streams;
  lanes seen[2] = {};
  for (std::int64_t start = 0; start < length; start += 64 * lines / Streams) {
    SECATEUR_UNROLL
    for (std::int64_t line = 0; line < lines; ++line) {
      const std::int64_t at = start + line * (Streams == 1 ? 64 : length);
      if (form.distance > 0) {
        prefetch_line<64>(region.first + at, form.distance);
        if constexpr (HasSecond) {
          prefetch_line<64>(region.second + at, form.distance);
        }
        if (Writes && !bypasses && region.out != region.first) {
          prefetch_line<64>(region.out + at, form.distance);
        }
      }
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < 64; i += sizeof(lanes)) {
        lanes values;
        std::memcpy(&values, region.first + at + i, sizeof values);
        if constexpr (HasSecond) {
          lanes others;
          std::memcpy(&others, region.second + at + i, sizeof others);
          values ^= others;
        }
        if constexpr (Writes) {
          values ^= keys;
          if (bypasses) {
            Lines::store_past_cache(region.out + at + i, values);
          } else {
            std::memcpy(region.out + at + i, &values, sizeof values);
          }
        } else {
          seen[line % 2] ^= values;
        }
      }
    }
  }
  std::uint64_t folded = 0;
  for (std::size_t i = 0; i < sizeof(lanes) / 8; ++i) {
    folded ^= seen[0][i] ^ seen[1][i];
  }
  return folded;
}

template <int Streams>
std::uint64_t pass_lines(const pass_region& region, const pass_form& form, std::uint8_t key) {
  const auto kernel = [=]<class Lines>(Lines) __attribute__((always_inline)) {
    if (region.out == nullptr) {
      return pass_streams<Lines, Streams, false, false>(region, form, key);
    }
    return region.second == nullptr ? pass_streams<Lines, Streams, false, true>(region, form, key)
                                    : pass_streams<Lines, Streams, true, true>(region, form, key);
  };
  return dispatch_lines(form.instructions, kernel);
}

inline std::uint64_t pass_bytes(const pass_region& region, std::uint8_t key) {
  std::byte seen{};
  for (std::int64_t i = 0; i < region.bytes; ++i) {
    if (region.out == nullptr) {
      seen ^= region.first[i];
    } else {
      region.out[i] = region.first[i] ^ std::byte{key} ^
                      (region.second != nullptr ? region.second[i] : std::byte{});
    }
  }
  return static_cast<std::uint64_t>(seen);
}

/// One thread's part: single bytes up to a whole line, the streams, and what they leave.
inline std::uint64_t pass_alone(const pass_region& region, const pass_form& form,
                                std::uint8_t key) {
  if (form.stores == pass_stores::by_memcpy) {
    std::memcpy(region.out, region.first, static_cast<std::size_t>(region.bytes));
    return 0;
  }
  const auto address =
      reinterpret_cast<std::uintptr_t>(region.out != nullptr ? region.out : region.first);
  std::int64_t done = std::min(region.bytes, static_cast<std::int64_t>(-address % 64));
  std::uint64_t seen = pass_bytes(region.part(0, done), key);
  for (const int streams : {form.streams, 1}) {
    std::int64_t steps = (region.bytes - done) / pass_step / streams;
    if (streams > 1 && steps > 0 && steps % 2 == 0) {
      --steps;  // or the streams could all fall in one set of the cache
    }
    const pass_region part = region.part(done, done + streams * steps * pass_step);
    constexpr std::array loops{pass_lines<1>, pass_lines<2>, pass_lines<4>, pass_lines<8>};
    seen ^= loops[std::countr_zero(static_cast<unsigned>(streams))](part, form, key);
    done += part.bytes;
  }
  if (form.stores == pass_stores::past_cache) {
    portable_lines::fence();
  }
  return seen ^ pass_bytes(region.part(done, region.bytes), key);
}

}  // namespace SECATEUR_BASELINE

/// Regions end to end, so that many small ones cost a single call to the threads.
class pass_regions {
 public:
  void add(const pass_region& region) {
    if (region.bytes > 0) {
      regions_.push_back(region);
      starts_.push_back(bytes() + region.bytes);
    }
  }

  [[nodiscard]] std::int64_t bytes() const { return starts_.back(); }

  /// Calls `visit(region)` on the parts that make up the bytes [begin, end) of them all.
  template <class Visit>
  void for_parts(std::int64_t begin, std::int64_t end, const Visit& visit) const {
    auto index = static_cast<std::size_t>(std::upper_bound(starts_.begin(), starts_.end(), begin) -
                                          starts_.begin() - 1);
    for (; begin < end; begin = starts_[++index]) {
      visit(regions_[index].part(begin - starts_[index],
                                 std::min(end, starts_[index + 1]) - starts_[index]));
    }
  }

 private:
  std::vector<pass_region> regions_;
  std::vector<std::int64_t> starts_ = {0};
};

inline namespace SECATEUR_BASELINE {

/// Where there is an `out`, it gets first ^ second ^ key. Returns the exclusive or of the bytes
/// that are only read.
inline std::uint8_t run_pass(cpu& ex, const pass_regions& regions, const pass_form& form,
                             std::uint8_t key) {
  const std::int64_t bytes = regions.bytes();
  const std::int64_t piece = round_up(ceil_div(bytes, form.pieces), pass_step);
  std::atomic<std::uint64_t> all = 0;
  parallel_for(ex, {ex, form.pieces, 1 << 30}, [&](int, std::int64_t begin, std::int64_t end) {
    std::uint64_t seen = 0;
    regions.for_parts(std::min(bytes, begin * piece), std::min(bytes, end * piece),
                      [&](const pass_region& part) { seen ^= pass_alone(part, form, key); });
    all ^= seen;
  });
  std::uint64_t folded = all;
  for (const unsigned shift : {32U, 16U, 8U}) {
    folded ^= folded >> shift;
  }
  return static_cast<std::uint8_t>(folded);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
