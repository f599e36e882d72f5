#pragma once

#include <cmath>
#include <cstdint>

#include <secateur/secateur.hpp>

// Replace these two with your own kernel and the call that it should agree with.

/// Writes the mask of rows [first, last): one bit a weight, lowest bit first, 1 to keep. Rows are a
/// multiple of 64 long. This one keeps the two largest magnitudes of every four.
inline void my_kernel(secateur::tensor_view<const float> weights, std::int64_t first,
                      std::int64_t last, std::uint64_t* words) {
  const std::int64_t row_words = weights.extent(1) / 64;
  for (std::int64_t word = first * row_words; word < last * row_words; ++word) {
    std::uint64_t bits = 0;
    for (int group = 0; group < 64; group += 4) {
      const float* const four = weights.data() + word * 64 + group;
      int wins[4] = {};
      for (int i = 0; i < 4; ++i) {
        for (int j = i + 1; j < 4; ++j) {
          const int earlier = std::abs(four[i]) > std::abs(four[j]) ? 1 : 0;  // else it goes first
          wins[i] += earlier;
          wins[j] += 1 - earlier;
        }
        bits |= static_cast<std::uint64_t>(wins[i] / 2) << (group + i);
      }
    }
    words[word] = bits;
  }
}

inline void reference_kernel(secateur::cpu& ex, secateur::tensor_view<const float> weights,
                             secateur::mask<>& out) {
  secateur::allocate(ex, secateur::level{weights}, secateur::n_of_m{2, 4}, out);
}
