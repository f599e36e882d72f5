#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "secateur/core/number.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// XXH64, as its specification defines it.
inline std::uint64_t xxh64(std::span<const std::byte> bytes, std::uint64_t seed) {
  constexpr std::uint64_t prime[] = {0x9e3779b185ebca87U, 0xc2b2ae3d27d4eb4fU, 0x165667b19e3779f9U,
                                     0x85ebca77c2b2ae63U, 0x27d4eb2f165667c5U};
  const auto mix = [&](std::uint64_t state, std::uint64_t word) {
    return std::rotl(state + word * prime[1], 31) * prime[0];
  };
  const std::byte* at = bytes.data();
  const std::byte* const end = at + bytes.size();
  std::uint64_t hash = seed + prime[4];
  if (bytes.size() >= 32) {
    std::uint64_t lanes[] = {seed + prime[0] + prime[1], seed + prime[1], seed, seed - prime[0]};
    while (end - at >= 32) {
      SECATEUR_UNROLL
      for (int lane = 0; lane < 4; ++lane, at += 8) {
        lanes[lane] = mix(lanes[lane], load<std::uint64_t>(at));
      }
    }
    hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
           std::rotl(lanes[3], 18);
    for (const std::uint64_t lane : lanes) {
      hash = (hash ^ mix(0, lane)) * prime[0] + prime[3];
    }
  }
  hash += bytes.size();
  for (; end - at >= 8; at += 8) {
    hash = std::rotl(hash ^ mix(0, load<std::uint64_t>(at)), 27) * prime[0] + prime[3];
  }
  for (; end - at >= 4; at += 4) {
    hash = std::rotl(hash ^ load<std::uint32_t>(at) * prime[0], 23) * prime[1] + prime[2];
  }
  for (; at < end; ++at) {
    hash = std::rotl(hash ^ std::to_integer<std::uint64_t>(*at) * prime[4], 11) * prime[0];
  }
  hash = (hash ^ hash >> 33U) * prime[1];
  hash = (hash ^ hash >> 29U) * prime[2];
  return hash ^ hash >> 32U;
}

}  // namespace SECATEUR_NAMESPACE::detail
