#pragma once

#include <functional>

#include <secateur/distributed/communicator.hpp>

namespace test {

/// Runs `body` on this many ranks: threads that take turns, or under MPI the first processes. It
/// does nothing if there are too few. `body` must not use REQUIRE, which would leave others
/// waiting.
void on_ranks(int count, const std::function<void(const secateur::communicator&)>& body);

}  // namespace test
