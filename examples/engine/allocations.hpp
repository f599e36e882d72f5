#pragma once

#include <cstdint>

namespace engine {

/// The calls of any `operator new` so far, on all threads.
std::int64_t allocations();

}  // namespace engine
