#pragma once

#include <concepts>

#include "secateur/core/adapter.hpp"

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

/// Where a view's memory is, as part of its type.
template <class T>
concept memory_space = std::same_as<T, host> || std::same_as<T, device>;

namespace detail {

/// `host`, `device`, or `location` for what is placed at run time.
template <class T>
using space_of = typename view_t<T>::space_type;

template <class Space, class... Arguments>
inline constexpr bool uses_space = (std::same_as<space_of<Arguments>, Space> || ...);

template <class... Arguments>
inline constexpr bool same_space =
    !uses_space<host, Arguments...> || !uses_space<device, Arguments...>;

/// The first `memory_space` among those of the arguments, if there is one.
template <class First, class... Rest>
struct leading_space {
  using type = space_of<First>;
};
template <class First, class Second, class... Rest>
  requires(!memory_space<space_of<First>>)
struct leading_space<First, Second, Rest...> : leading_space<Second, Rest...> {};

/// For `if constexpr`: skipping the body leaves the assertion as the only compiler error.
template <class... Arguments>
constexpr bool require_same_space() {
  static_assert(same_space<Arguments...>,
                "secateur: host and device arguments are mixed in one call");
  return same_space<Arguments...>;
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
