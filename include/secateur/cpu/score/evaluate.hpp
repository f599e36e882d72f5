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

template <class Isa, class T, bool Fold, class Out, class Update, class... Pointers>
SECATEUR_INLINE void evaluate_blocks(Out* out, std::int64_t count, std::int64_t ahead,
                                     const Update& update, Pointers... inputs) {
  // A local copy can live in registers.
  alignas(64) Out lanes[Fold ? 64 : 1];
  if constexpr (Fold) {
    std::memcpy(lanes, out, sizeof lanes);
  }
  std::int64_t i = 0;
  for (; i + 64 <= count; i += 64) {
    (prefetch_line<64 * sizeof(T)>(inputs + i * width<T>, ahead), ...);
    update_block(Fold ? lanes : out + i, update, real_block<Isa, T>(inputs + i * width<T>)...);
  }
  if constexpr (Fold) {
    std::memcpy(out, lanes, sizeof lanes);
  }
  for (; i < count; ++i) {
    update(out[Fold ? i & 63 : i], static_cast<real_of<T>>(load<T>(inputs + i * width<T>))...);
  }
}

/// Calls `update(out[i], operands[i]...)` for each i below `count`, or with `out[i % 64]` if
/// `Fold`. The caller will next read `ahead` bytes further on. The portable set, which has no
/// instruction to widen 16-bit types, must be given them as floats.
template <bool Fold = false, class T, class Operands, class Out, class Update>
void evaluate(instruction_set set, const operand_tiles<T, Operands>& tiles, std::int64_t count,
              const Update& update, Out* out, std::int64_t ahead = stream_distance) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    const auto kernel = [&](auto isa) {
      evaluate_blocks<decltype(isa), T, Fold>(out, count, ahead, update, tiles.data[I]...);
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
