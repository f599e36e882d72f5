#pragma once

#include <cstddef>
#include <cstdint>

#include "secateur/cpu/instruction_set.hpp"
#include "secateur/cpu/simd/avx2.hpp"
#include "secateur/cpu/simd/avx512.hpp"
#include "secateur/cpu/simd/neon.hpp"
#include "secateur/cpu/simd/portable.hpp"
#include "secateur/cpu/simd/targets.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Calls `kernel(isa)` compiled for `set`. What the kernel calls must be SECATEUR_INLINE or small,
/// and should take its arguments by value, so that stores cannot seem to change them. A caller
/// that never asks for the portable set can leave that copy out.
template <bool Portable = true, class Kernel>
auto dispatch([[maybe_unused]] instruction_set set, const Kernel& kernel) {
#if defined(__GNUC__) && defined(__x86_64__)
  if (set == instruction_set::avx512) {
    return enter_avx512<avx512>(kernel);
  }
  if (set == instruction_set::avx2) {
    return enter_avx2<avx2>(kernel);
  }
#elif defined(__GNUC__) && defined(__aarch64__)
  if (set == instruction_set::neon) {
    return neon::enter(kernel);
  }
#endif
  if constexpr (Portable) {
    return portable::enter(kernel);
  }
}

template <class Isa, class Key>
using block_of = typename Isa::template block<Key>;

/// How far ahead of its loads a streaming kernel prefetches. Hardware prefetchers stop at each
/// page.
inline constexpr std::int64_t stream_distance = 4096;

/// Asks for `Bytes` bytes from `data + distance` on, which need not be valid memory.
template <std::size_t Bytes, int Locality = 3>
SECATEUR_INLINE void prefetch([[maybe_unused]] const void* data,
                              [[maybe_unused]] std::int64_t distance = stream_distance) {
#ifdef __GNUC__
  const auto address =
      reinterpret_cast<std::uintptr_t>(data) + static_cast<std::uintptr_t>(distance);
  SECATEUR_UNROLL
  for (std::size_t line = 0; line < Bytes; line += 64) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the tensor.
    __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0, Locality);
  }
#endif
}

/// For a distance that may reach a later line of a matrix. That much would crowd the first-level
/// cache, so it stops in the second.
template <std::size_t Bytes>
SECATEUR_INLINE void prefetch_line(const void* data, std::int64_t distance) {
  if (distance > stream_distance) {
    prefetch<Bytes, 2>(data, distance);
  } else {
    prefetch<Bytes>(data, distance);
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
