#pragma once

#include <concepts>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE {

/// Memory that the CPU reads.
struct host {
  friend bool operator==(host, host) = default;
};

/// Memory on a GPU. `device{}` is the current GPU and `device{1}` the one with that CUDA ordinal.
struct device {
  static constexpr int current = -1;
  int ordinal = current;

  friend bool operator==(device, device) = default;
};

template <class T>
concept memory_space = std::same_as<T, host> || std::same_as<T, device>;

namespace detail {

template <class First, class... Rest>
inline constexpr bool same_space =
    (std::same_as<typename First::space_type, typename Rest::space_type> && ...);

/// For `if constexpr`: skipping the body leaves the assertion as the only compiler error.
template <class... Arguments>
constexpr bool require_same_space() {
  static_assert(same_space<Arguments...>,
                "secateur: host and device arguments are mixed in one call");
  return same_space<Arguments...>;
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
