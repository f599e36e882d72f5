#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "secateur/core/field.hpp"
#include "secateur/cpu/elements.hpp"

// The one loop in which functors, the user's included, meet elements.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Up to a tile of every operand, as contiguous T.
template <class T, class Operands>
struct operand_tiles {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): buffers are filled only when needed.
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
  for (std::int64_t lane = 0; lane < 64; ++lane) {
    update(out[lane], blocks[lane]...);
  }
}

template <class Isa, class T, class Out, class Update, class... Pointers>
SECATEUR_INLINE void evaluate_blocks(Out* out, std::int64_t wrap, std::int64_t count,
                                     std::int64_t ahead, const Update& update, Pointers... inputs) {
  std::int64_t i = 0;
  for (; i + 64 <= count; i += 64) {
    (prefetch<64 * sizeof(T)>(inputs + i * width<T>, ahead), ...);
    update_block(out + (i & wrap), update, real_block<Isa, T>(inputs + i * width<T>)...);
  }
  for (; i < count; ++i) {
    update(out[i & wrap], static_cast<real_of<T>>(load<T>(inputs + i * width<T>))...);
  }
}

/// Calls `update(out[i & wrap], operands[i]...)` for each i below `count`. `wrap` is one less than
/// a power of two of at least 64. The caller will next read `ahead` bytes further on.
template <class T, class Operands, class Out, class Update>
void evaluate(instruction_set set, const operand_tiles<T, Operands>& tiles, std::int64_t count,
              const Update& update, Out* out, std::int64_t wrap = -1,
              std::int64_t ahead = stream_distance) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    dispatch(set, [&](auto isa) {
      evaluate_blocks<decltype(isa), T>(out, wrap, count, ahead, update, tiles.data[I]...);
    });
  }(std::make_index_sequence<Operands::count>{});
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
