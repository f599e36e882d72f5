#pragma once

#include <cstdint>

// The compiled peers are built for this very processor, apart from secateur, and borrow its
// threads.

namespace bench {

using part_function = void (*)(const void* context, std::int64_t first, std::int64_t last);

/// `share_work` of rows.cpp.
extern "C" void (*lent_threads)(std::int64_t count, const void* context, part_function part);

/// Calls `body(first, last)` on ranges that cover [0, count).
template <class Body>
void on_threads(std::int64_t count, const Body& body) {
  lent_threads(count, &body, [](const void* erased, std::int64_t first, std::int64_t last) {
    (*static_cast<const Body*>(erased))(first, last);
  });
}

}  // namespace bench
