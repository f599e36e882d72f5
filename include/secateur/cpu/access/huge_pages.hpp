#pragma once

#include <cstddef>
#include <cstdint>

#include "secateur/core/config.hpp"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Faulting in small pages takes longer than filling them. This is advice, which Linux may ignore.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t page = std::size_t{2} << 20U;
  const std::size_t skip = -reinterpret_cast<std::uintptr_t>(data) % page;
  if (bytes >= skip + page) {
    ::madvise(static_cast<std::byte*>(data) + skip, (bytes - skip) / page * page, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
