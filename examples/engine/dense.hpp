#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <vector>

#include "thread_pool.hpp"

// The baseline: the product that an engine would have without secateur.

namespace engine {

using lanes = float __attribute__((vector_size(64)));
inline constexpr std::size_t lane_count = sizeof(lanes) / sizeof(float);

/// Aligned floats, with zeros after them up to a whole number of `lanes`.
class padded_floats {
 public:
  explicit padded_floats(std::size_t size)
      : size_(size), steps_((size + lane_count - 1) / lane_count) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] float* data() { return reinterpret_cast<float*>(steps_.data()); }
  [[nodiscard]] const std::vector<lanes>& steps() const { return steps_; }

 private:
  std::size_t size_;
  std::vector<lanes> steps_;
};

/// A copy of a float32 matrix with aligned rows, which a file's are not.
class dense_matrix {
 public:
  dense_matrix(const std::byte* values, std::size_t rows, std::size_t columns)
      : bands_((rows + band - 1) / band),
        steps_((columns + lane_count - 1) / lane_count),
        weights_(bands_ * band * steps_) {
    const std::size_t row_bytes = columns * sizeof(float);
    for (std::size_t row = 0; row < rows; ++row) {
      std::memcpy(&weights_[row * steps_], values + row * row_bytes, row_bytes);
    }
  }

  void multiply(thread_pool& pool, const padded_floats& in, padded_floats& out) const {
    constexpr std::size_t least_steps_for_a_thread = 2048;
    const auto parts =
        std::min<std::size_t>(weights_.size() / least_steps_for_a_thread, pool.threads());
    if (parts < 2) {
      multiply_bands(0, bands_, in.steps().data(), out.data());
      return;
    }
    pool.run(static_cast<int>(parts), [&](std::size_t part) {
      multiply_bands(bands_ * part / parts, bands_ * (part + 1) / parts, in.steps().data(),
                     out.data());
    });
  }

 private:
  /// The rows that share each load of the input. Those past the last write to the padding.
  static constexpr std::size_t band = 4;

  void multiply_bands(std::size_t first, std::size_t last, const lanes* in, float* out) const {
    for (std::size_t top = first * band; top < last * band; top += band) {
      lanes sums[band] = {};
      for (std::size_t step = 0; step < steps_; ++step) {
        for (std::size_t row = 0; row < band; ++row) {
          sums[row] += weights_[(top + row) * steps_ + step] * in[step];
        }
      }
      for (std::size_t row = 0; row < band; ++row) {
        float quarters[4];
        for (int i = 0; i < 4; ++i) {
          quarters[i] = (sums[row][i] + sums[row][i + 4]) + (sums[row][i + 8] + sums[row][i + 12]);
        }
        out[top + row] = (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
      }
    }
  }

  std::size_t bands_;
  std::size_t steps_;
  std::vector<lanes> weights_;
};

}  // namespace engine
