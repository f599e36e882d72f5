#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "secateur/gpu/operand.cuh"
#include "secateur/gpu/unit_folds.cuh"

// FPGM in its direct form, in double, which stays accurate for near-duplicate channels. A block
// takes a tile of channels against some of the other tiles, so no n x n matrix is stored.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu {

struct distance_job {
  static constexpr int tile = 32;

  operand input;
  const std::uint64_t* kept_elements;
  const std::uint64_t* kept_channels;
  std::int64_t channels;
  std::int64_t length;
  divisor inner;
  std::int64_t tiles;
  std::int64_t parts;
  double* partial;

  [[nodiscard]] std::int64_t tasks() const { return tiles * parts; }

  /// 0 beyond either end.
  [[nodiscard]] SECATEUR_DEVICE double value(std::int64_t channel, std::int64_t at) const {
    const divisor::result split = inner.divide(at);
    const std::int64_t index =
        (split.quotient * channels + channel) * inner.value() + split.remainder;
    return channel < channels && at < length && is_kept(kept_elements, index)
               ? input.get<double>(index)
               : 0;
  }
};

struct sum_tile_distances {
  static constexpr int tile = distance_job::tile;
  static constexpr int lanes = block_size / tile;  ///< The threads that share a channel.
  static constexpr int each = tile / lanes;        ///< The other channels that one of them takes.

  struct tiles {
    double values[2][tile][tile + 1];  // the spare column spreads a column over the banks
  };

  SECATEUR_DEVICE void operator()(const distance_job& job, std::int64_t task) const {
    auto& held = block::shared<tiles>().values;
    const std::int64_t first = task % job.tiles * tile;
    const std::int64_t part = task / job.tiles;
    const int row = block::rank() / lanes;
    const int lane = block::rank() % lanes;
    double sum = 0;
    for (std::int64_t other = part * tile; other < job.channels; other += job.parts * tile) {
      double squares[each] = {};
      for (std::int64_t at = 0; at < job.length; at += tile) {
        rolled(2 * each, [&](int i) {
          const int channel = block::rank() / tile + i / 2 * lanes;
          held[i % 2][channel][block::rank() % tile] =
              job.value((i % 2 == 0 ? first : other) + channel, at + block::rank() % tile);
        });
        block::barrier();
        for (int column = 0; column < tile; ++column) {
          unrolled<each>([&](int j) {
            const double difference = held[0][row][column] - held[1][lane + j * lanes][column];
            squares[j] += difference * difference;
          });
        }
        block::barrier();
      }
      unrolled<each>([&](int j) {
        const std::int64_t channel = other + (lane + j * lanes);
        if (channel < job.channels && is_kept(job.kept_channels, channel)) {
          sum += std::sqrt(squares[j]);
        }
      });
    }
    sum = join_lanes<sum_fold<>>(sum, lanes);
    if (lane == 0 && first + row < job.channels) {
      job.partial[part * job.channels + first + row] = sum;
    }
  }
};

/// Scores any number of fields in two launches.
class distance_batch {
 public:
  distance_batch(gpu& ex, std::int64_t most)
      : ex_(ex), scratch_(ex), distances_(scratch_, most), joins_(scratch_, most) {}

  void add(const distance_field<device>& field, const selection_bits& bits, double* scores) {
    constexpr std::int64_t blocks_to_fill_a_gpu = 1024;
    const std::int64_t channels = field.channels.extent;
    const std::int64_t length = field.channels.outer * field.channels.inner;
    const std::int64_t tiles = ceil_div(channels, distance_job::tile);
    const std::int64_t parts =
        std::max<std::int64_t>(1, std::min({tiles, blocks_to_fill_a_gpu / tiles, length / 64}));
    double* const partial = parts > 1 ? scratch_.take<double>(parts * channels) : scores;
    distances_.add({operand(ex_, field.input), bits.kept_elements, bits.kept_units, channels,
                    length, divisor(field.channels.inner), tiles, parts, partial});
    if (parts > 1) {
      joins_.add({{scores}, partial, channels, parts});
    }
  }

  void run() {
    launch_tasks(ex_, distances_.upload(ex_), sum_tile_distances{});
    launch_tasks(ex_, joins_.upload(ex_), join_parts{});
  }

 private:
  gpu& ex_;
  scratch_scope scratch_;
  job_list<distance_job> distances_;
  job_list<parts_job<sum_fold<>>> joins_;
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu
