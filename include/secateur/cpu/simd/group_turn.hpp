#pragma once

#include <cstdint>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// For `block::beats<M, Gap>()`, which sets that can turn M lanes within a register have. It says
/// whether each lane beats the one `Gap` places on, counted round its group of M. Of two equal keys
/// the later wins. If `Gap` is half of M, only the bits of each group's first half count.
template <class Key, int M, int Gap>
struct group_turn {
  constexpr group_turn() {
    constexpr int size = sizeof(Key);
    for (int byte = 0; byte < 64; ++byte) {
      const int lane = byte / size;
      const int rival = lane / M * M + (lane + Gap) % M;
      bytes[byte] = static_cast<std::uint8_t>((rival * size + byte % size) % 16);
      lanes[lane] = static_cast<Key>(rival);
      handicap[lane] = rival < lane ? 1 : 0;
    }
  }

  // Where each rival is, for a shuffle within 16 bytes and for a permutation.
  std::uint8_t bytes[64] = {};
  Key lanes[64 / sizeof(Key)] = {};
  /// What is added to a lane, so that it wins its ties. Only a NaN's key can overflow.
  Key handicap[64 / sizeof(Key)] = {};
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
