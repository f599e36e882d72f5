#pragma once

#include <string>

#include "secateur/core/error.hpp"
#include "secateur/core/space.hpp"

namespace SECATEUR_NAMESPACE {

/// The host or one GPU, as a run-time value. Both kinds of space convert to it.
class location {
 public:
  constexpr location(host /*unused*/ = {}) {}
  constexpr location(device which) : ordinal_(which.ordinal) {
    if (which.ordinal < device::current) {
      detail::fail("device{", which.ordinal, "}: an ordinal cannot be negative");
    }
  }

  [[nodiscard]] constexpr bool is_host() const { return ordinal_ == on_host; }
  /// An error on the host.
  [[nodiscard]] constexpr device gpu() const {
    if (is_host()) {
      detail::fail("the data is on the host, not on a GPU");
    }
    return {ordinal_};
  }

  /// Whether both may be one place. The current GPU may be any.
  [[nodiscard]] constexpr bool may_be(location other) const {
    return *this == other || (!is_host() && !other.is_host() &&
                              (ordinal_ == device::current || other.ordinal_ == device::current));
  }

  friend constexpr bool operator==(location, location) = default;

  /// "cpu", "cuda:1", or "cuda" for the current GPU.
  friend std::string to_string(location where) {
    return where.is_host()                     ? "cpu"
           : where.ordinal_ == device::current ? "cuda"
                                               : "cuda:" + std::to_string(where.ordinal_);
  }

 private:
  static constexpr int on_host = device::current - 1;

  int ordinal_ = on_host;
};

}  // namespace SECATEUR_NAMESPACE
