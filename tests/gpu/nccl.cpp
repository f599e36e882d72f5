#include <doctest/doctest.h>

#include <numeric>
#include <thread>
#include <vector>

#include <secateur/adapters/nccl.hpp>

TEST_CASE("NCCL adds and broadcasts more than is staged at once, with a rank on each GPU") {
  int size = 0;
  REQUIRE(cudaGetDeviceCount(&size) == cudaSuccess);
  std::vector<ncclComm_t> groups(size);
  REQUIRE(ncclCommInitAll(groups.data(), size, nullptr) == ncclSuccess);
  const auto run = [&](int rank) {
    static_assert(secateur::collectives<secateur::nccl_group>);
    secateur::nccl_group group(groups[rank]);  // a communicator would skip NCCL on one GPU
    CHECK(secateur::communicator(secateur::nccl_group(groups[rank])).rank() == rank);

    std::vector<std::int64_t> counts(3'000'000);
    std::iota(counts.begin(), counts.end(), std::int64_t{1} << 40U);
    std::vector<std::int64_t> expected = counts;
    for (std::int64_t& one : expected) {
      one *= size;
    }
    group.sum(std::span(counts));
    CHECK((counts == expected));

    double reals[] = {rank + 0.5};
    group.sum(std::span<double>(reals));
    CHECK(reals[0] == size * size / 2.0);

    std::vector<int> ranks(5'000'000, rank);
    group.broadcast(std::as_writable_bytes(std::span(ranks)), size - 1);
    CHECK((ranks == std::vector<int>(ranks.size(), size - 1)));
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      threads.emplace_back([&, rank] { CHECK_NOTHROW(run(rank)); });
    }
  }
  for (ncclComm_t group : groups) {
    ncclCommDestroy(group);
  }
}
