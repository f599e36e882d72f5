#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "secateur/core/field.hpp"
#include "secateur/cpu/access/elements.hpp"

// The loops in which functors, the user's included, meet elements.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Calls `step(i)` for each i below `count`, with no product fused into a sum.
template <class Step>
void for_each_index(cpu& ex, std::int64_t count, std::int64_t cost, const Step& step) {
  parallel_for(ex, {ex, count, cost}, [&](int, std::int64_t first, std::int64_t last) {
    portable::enter([=](portable /*isa*/) {
      for (std::int64_t i = first; i < last; ++i) {
        step(i);
      }
    });
  });
}

/// Elements of every operand as contiguous T: up to a tile, unless none needs its buffer.
template <class T, class Operands>
struct operand_tiles {
  operand_tiles(instruction_set set, const Operands& inputs, bit_reader kept, std::int64_t first,
                std::int64_t count) {
    // Several operands may be narrower than their common type.
    using common = typename Operands::element_type;
    using stored = std::conditional_t<Operands::count == 1 || sizeof(T) == 2,
                                      std::conditional_t<sizeof(T) == 2, T, common>, void>;
    for (std::size_t i = 0; i < Operands::count; ++i) {
      data[i] = read_elements<T, stored>(set, inputs.views[i], kept, first, count, buffers[i]);
    }
  }

  /// Makes a whole block of the elements [first, last). Copies of the first fill it up, so that a
  /// functor sees no value that the tensors lack.
  void keep_last_block(std::int64_t first, std::int64_t last) {
    for (std::size_t i = 0; i < Operands::count; ++i) {
      std::memmove(buffers[i], data[i] + first * width<T>,
                   static_cast<std::size_t>(last - first) * sizeof(T));
      std::fill(buffers[i] + (last - first), buffers[i] + 64, T(buffers[i][0]));
      data[i] = bytes_of(buffers[i]);
    }
  }

  const std::byte* data[Operands::count];
  alignas(64) T buffers[Operands::count][tile_size];
};

template <class Out, class Update, class... Blocks>
SECATEUR_INLINE void update_block(Out* __restrict out, const Update& update,
                                  const Blocks&... blocks) {
  // g++ vectorises at -O2 only when the length is fixed.
  SECATEUR_INDEPENDENT
  for (std::int64_t lane = 0; lane < 64; ++lane) {
    update(out[lane], blocks[lane]...);
  }
}

template <class Isa, class T, class Out, class Update, class... Pointers>
SECATEUR_INLINE void evaluate_blocks(Out* out, std::int64_t count, const Update& update,
                                     Pointers... inputs) {
  std::int64_t i = 0;
  for (; i + 64 <= count; i += 64) {
    (prefetch<64 * sizeof(T)>(inputs + i * width<T>), ...);
    update_block(out + i, update, real_block<Isa, T>(inputs + i * width<T>)...);
  }
  for (; i < count; ++i) {
    update(out[i], static_cast<real_of<T>>(load<T>(inputs + i * width<T>))...);
  }
}

/// Calls `update(out[i], operands[i]...)` for each i below `count`. The portable set, which has no
/// instruction to widen 16-bit types, must be given them as floats.
template <class T, class Operands, class Out, class Update>
void evaluate(instruction_set set, const operand_tiles<T, Operands>& tiles, std::int64_t count,
              const Update& update, Out* out) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    const auto kernel = [&](auto isa) {
      evaluate_blocks<decltype(isa), T>(out, count, update, tiles.data[I]...);
    };
    if constexpr (std::is_same_v<T, double>) {
      portable::enter(kernel);  // weights are seldom double, so one loop serves
    } else {
      dispatch<sizeof(T) != 2>(set, kernel);
    }
  }(std::make_index_sequence<Operands::count>{});
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
