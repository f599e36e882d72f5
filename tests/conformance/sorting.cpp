#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "support/executors.hpp"

namespace test {
namespace {

template <class Key>
void check_sort_and_scan(executor& ex, std::int64_t count, Key varying) {
  std::mt19937_64 bits(count);
  std::vector<Key> given(count);
  std::generate(given.begin(), given.end(), [&] { return static_cast<Key>(bits()) & varying; });
  std::vector<Key> order(count);
  std::iota(order.begin(), order.end(), 0);
  shared_vector<Key> keys(given.begin(), given.end());
  shared_vector<Key> values(order.begin(), order.end());
  shared_vector<std::uint64_t> sums(given.begin(), given.end());
  sec::detail::backend<executor>::sort(ex, keys.data(), values.data(), count);
  sec::detail::backend<executor>::scan(ex, sums.data(), count);
  ex.wait();

  std::sort(order.begin(), order.end(),
            [&](Key a, Key b) { return std::pair(given[a], a) < std::pair(given[b], b); });
  CHECK(std::equal(order.begin(), order.end(), values.begin()));
  CHECK(std::equal(order.begin(), order.end(), keys.begin(),
                   [&](Key at, Key key) { return given[at] == key; }));
  std::vector<std::uint64_t> expected(given.begin(), given.end());
  std::partial_sum(expected.begin(), expected.end(), expected.begin());
  CHECK(std::equal(expected.begin(), expected.end(), sums.begin()));
}

TEST_CASE("sorts are stable and scans exact, whichever digits vary") {
  for (auto& one : executors()) {
    INFO(one.name);
    for (const std::int64_t count : {0, 1, 3, 1001}) {
      for (const std::uint32_t varying : {0U, 0x300U, 0xff00ff0fU, ~0U}) {
        check_sort_and_scan(one.ex, count, varying);
      }
      check_sort_and_scan(one.ex, count, std::uint64_t{0xc0000ff000000001});
    }
  }
}

}  // namespace
}  // namespace test
