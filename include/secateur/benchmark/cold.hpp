#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "secateur/benchmark/passes.hpp"
#include "secateur/benchmark/race.hpp"
#include "secateur/core/buffer.hpp"
#include "secateur/cpu/access/huge_pages.hpp"

#ifdef __linux__
#include <unistd.h>
#endif

namespace SECATEUR_NAMESPACE::bench {

/// How much `cold` reads unless told: four times the last cache, and at least 128 MB.
inline std::int64_t eviction_bytes() {
  std::int64_t cache = 32 << 20;
#ifdef _SC_LEVEL3_CACHE_SIZE
  cache = std::max<std::int64_t>(cache, ::sysconf(_SC_LEVEL3_CACHE_SIZE));
#endif
  return 4 * cache;
}

/// For work on memory that is in no cache, as one layer of a large model is. Before each turn the
/// threads of `ex` read other memory. They write none, so no contender pays for storing what the
/// one before it left in the caches. `ex` must outlive the result.
inline conditions cold(cpu& ex, std::int64_t evicted = eviction_bytes()) {
  if (evicted < 1) {
    detail::fail("cold: cannot empty the caches by reading ", evicted, " bytes");
  }
  const auto other = std::make_shared<detail::buffer<host>>(static_cast<std::size_t>(evicted));
  detail::prefer_huge_pages(other->data(), other->size());
  std::memset(other->data(), 1, other->size());  // pages never written would all be one page
  detail::pass_regions regions;
  regions.add({evicted, static_cast<const std::byte*>(other->data())});
  return {.before = [&ex, other, regions] {
    [[maybe_unused]] const volatile std::uint8_t kept =
        detail::run_pass(ex, regions, {.streams = 4, .pieces = 16 * std::int64_t{ex.threads()}}, 0);
  }};
}

}  // namespace SECATEUR_NAMESPACE::bench
