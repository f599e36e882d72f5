#pragma once

#include <benchmark/benchmark.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <secateur/secateur.hpp>

#include "measure.hpp"

// What the memory system can do with no thought at all. Each limit comes in several forms, on the
// machine's best instruction set and all its cores, and the fastest counts.

namespace bench {

namespace sec = secateur;

inline sec::cpu& limit_executor() {
  static sec::cpu ex;
  return ex;
}

/// Calls `step(register, offset)` for each 256 bytes below `bytes`.
template <class Step>
void stream(std::int64_t bytes, const Step& step) {
  sec::cpu& ex = limit_executor();
  sec::detail::parallel_for(ex, {ex, bytes / 256, 64},
                            [&](int, std::int64_t begin, std::int64_t end) {
                              sec::detail::dispatch(ex.instructions(), [=](auto isa) {
                                const Step local = step;
                                typename decltype(isa)::floats lanes{};
                                for (std::int64_t i = begin; i < end; ++i) {
                                  local(lanes, i * 256);
                                }
                              });
                            });
}

/// One form for each prefetch distance; 0 leaves it to the hardware.
template <class Make>
limit at_each_distance(const char* name, const Make& make) {
  limit result{name, {}};
  for (const std::int64_t distance : {0, 2048, 4096, 8192}) {
    result.forms.emplace_back(make(distance));
  }
  return result;
}

/// Loads every byte of some aligned tensors into a register, one tensor after another.
template <class... Views>
limit read(const Views&... views) {
  const std::vector<sec::any_view<>> inputs{views...};
  return at_each_distance("read", [=](std::int64_t distance) {
    return [=] {
      for (const auto& view : inputs) {
        stream(view.size() * size_of(view.dtype()),
               [data = view.data(), distance](auto& lanes, std::int64_t offset) {
                 if (distance > 0) {
                   sec::detail::prefetch<256>(data + offset, distance);
                 }
                 SECATEUR_UNROLL
                 for (std::size_t i = 0; i < 256; i += sizeof lanes) {
                   using vector = std::remove_reference_t<decltype(lanes)>;
                   lanes = *reinterpret_cast<const volatile vector*>(data + offset + i);
                 }
               });
      }
    };
  });
}

/// The C library's memcpy on all cores: one call for each core, or calls of 1 MB, which is too
/// little for it to bypass the cache.
inline limit copy(const sec::any_view<>& from, const sec::any_view<>& to) {
  sec::cpu& ex = limit_executor();
  const std::int64_t bytes = from.size() * size_of(from.dtype());
  limit result{"memcpy", {}};
  for (const std::int64_t piece :
       {sec::detail::ceil_div(bytes, ex.threads()), std::int64_t{1} << 20}) {
    result.forms.emplace_back([=, &ex] {
      sec::detail::parallel_for(
          ex, {ex, sec::detail::ceil_div(bytes, piece), piece},
          [&](int, std::int64_t first, std::int64_t last) {
            for (std::int64_t at = first * piece; at < last * piece; at += piece) {
              std::memcpy(to.writable_data() + at, from.data() + at,
                          static_cast<std::size_t>(std::min(piece, bytes - at)));
            }
          });
    });
  }
  return result;
}

/// Multiplies a tensor in place. Its bytes are taken as floats whatever the dtype, which is the
/// least that scaling could cost.
inline limit scale_in_place(const sec::any_view<>& view) {
  float factor = 1;
  benchmark::DoNotOptimize(factor);
  return at_each_distance("scale", [=](std::int64_t distance) {
    return [=] {
      stream(view.size() * size_of(view.dtype()),
             [data = view.writable_data(), distance, factor](auto& lanes, std::int64_t offset) {
               if (distance > 0) {
                 sec::detail::prefetch<256>(data + offset, distance);
               }
               SECATEUR_UNROLL
               for (std::size_t i = 0; i < 256; i += sizeof lanes) {
                 std::memcpy(&lanes, data + offset + i, sizeof lanes);
                 lanes *= factor;
                 std::memcpy(data + offset + i, &lanes, sizeof lanes);
               }
             });
    };
  });
}

}  // namespace bench
