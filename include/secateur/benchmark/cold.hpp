#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "secateur/benchmark/passes.hpp"
#include "secateur/benchmark/race.hpp"
#include "secateur/core/buffer.hpp"
#include "secateur/cpu/access/huge_pages.hpp"
#include "secateur/cpu/threads/usable_cores.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// The bytes in up to `count` of the third-level caches that Linux lists under `cores`. In a
/// virtual machine sysconf would give those of the whole host.
inline std::int64_t last_caches(int count, const std::string& cores = "/sys/devices/system/cpu") {
  std::map<std::string, std::int64_t> by_sharers;
  for (int core = 0; core < cpu::max_threads && std::ssize(by_sharers) < count; ++core) {
    const std::string folder = concat(cores, "/cpu", core, "/cache/index3/");
    const std::string size = system_file(folder + "size");
    by_sharers[system_file(folder + "shared_cpu_list")] =
        positive_number_in(std::string_view(size).substr(0, size.find('K'))) << 10;
    by_sharers.erase("");  // a core that is absent, or has no such cache
  }
  std::int64_t bytes = 0;
  for (const auto& [sharers, size] : by_sharers) {
    bytes += size;
  }
  return bytes;
}

}  // namespace SECATEUR_NAMESPACE::detail

namespace SECATEUR_NAMESPACE::bench {

/// For work on memory that is in no cache, as one layer of a large model is. Before each turn the
/// threads of `ex` read `evicted` bytes of other memory. They write none, so no contender pays for
/// storing what the one before it left in the caches. `ex` must outlive the result.
inline conditions cold(cpu& ex, std::int64_t evicted) {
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

/// The same with four times the last caches that the threads can be on, and at least 128 MB.
inline conditions cold(cpu& ex) {
  return cold(ex, 4 * std::max<std::int64_t>(32 << 20, detail::last_caches(ex.threads())));
}

}  // namespace SECATEUR_NAMESPACE::bench
