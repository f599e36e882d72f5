#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "secateur/core/any_view.hpp"
#include "secateur/cpu/access/bits.hpp"
#include "secateur/cpu/dispatch.hpp"
#include "secateur/cpu/simd/transposes.hpp"
#include "secateur/cpu/threads/parallel.hpp"

// Kernels see only contiguous elements of one type. These functions bring a row-major range of any
// view into that form, and copy nothing when it is in that form already.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

template <class T>
std::byte* bytes_of(T* data) {
  return reinterpret_cast<std::byte*>(data);
}

template <class T>
inline constexpr std::int64_t width = sizeof(T);

/// The axes of a view that is not empty, from the last to the first. Those of extent 1 drop out,
/// and one that continues the next merges with it.
struct merged_axes {
  merged_axes(const layout& view) {
    for (int axis = view.rank() - 1; axis >= 0; --axis) {
      if (view.extent(axis) == 1) {
        continue;
      }
      if (rank > 0 && view.stride(axis) == steps[rank - 1] * extents[rank - 1]) {
        extents[rank - 1] *= view.extent(axis);
      } else {
        extents[rank] = view.extent(axis);
        steps[rank++] = view.stride(axis);
      }
    }
  }

  /// The offset of the place with this index among the axes from `axis` on.
  [[nodiscard]] std::int64_t offset(std::int64_t index, int axis) const {
    std::int64_t result = 0;
    for (; axis < rank - 1; ++axis) {
      result += index % extents[axis] * steps[axis];
      index /= extents[axis];
    }
    return axis < rank ? result + index * steps[axis] : result;
  }

  friend bool operator==(const merged_axes&, const merged_axes&) = default;

  int rank = 0;
  std::int64_t extents[max_rank] = {1, 1};
  std::int64_t steps[max_rank] = {};
};

/// `count` lines along merged axis 0, which are neighbours on axis 1.
struct patch {
  std::int64_t done;  ///< The elements of earlier patches.
  std::int64_t offset;
  std::int64_t length;
  std::int64_t count;
};

/// Calls `visit(patch)` for those that make up the elements [first, first + count), in order.
template <class Visitor>
void for_each_patch(const merged_axes& axes, std::int64_t first, std::int64_t count,
                    const Visitor& visit) {
  const std::int64_t length = axes.extents[0];
  std::int64_t index[max_rank] = {};
  std::int64_t offset = 0;
  for (int axis = 0; axis < axes.rank; ++axis) {
    index[axis] = first % axes.extents[axis];
    first /= axes.extents[axis];
    offset += index[axis] * axes.steps[axis];
  }
  for (std::int64_t done = 0; done < count;) {
    patch next{done, offset, std::min(count - done, length - index[0]), 1};
    if (next.length == length) {
      const std::int64_t lines = axes.extents[1] - index[1];
      next.count = lines * length <= count - done ? lines : (count - done) / length;
    }
    visit(next);
    done += next.count * next.length;
    offset += (next.count - 1) * axes.steps[1] - index[0] * axes.steps[0];
    index[0] = 0;
    index[1] += next.count - 1;
    for (int axis = 1; axis < axes.rank; ++axis) {
      offset += axes.steps[axis];
      if (++index[axis] < axes.extents[axis]) {
        break;
      }
      offset -= axes.extents[axis] * axes.steps[axis];
      index[axis] = 0;
    }
  }
}

/// Calls `visit(done, offset, stride, length)` for each line of those patches.
template <class Visitor>
void for_each_run(const merged_axes& axes, std::int64_t first, std::int64_t count,
                  const Visitor& visit) {
  for_each_patch(axes, first, count, [&](const patch& lines) {
    for (std::int64_t i = 0; i < lines.count; ++i) {
      visit(lines.done + i * lines.length, lines.offset + i * axes.steps[1], axes.steps[0],
            lines.length);
    }
  });
}

template <class Bits>
void copy_strided(const std::byte* in, std::int64_t in_stride, std::byte* out,
                  std::int64_t out_stride, std::int64_t count) {
  if (in_stride == 1 && out_stride == 1) {
    std::memcpy(out, in, static_cast<std::size_t>(count) * sizeof(Bits));
    return;
  }
  std::int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    SECATEUR_UNROLL
    for (std::int64_t j = i; j < i + 4; ++j) {
      store(out + j * out_stride * width<Bits>, load<Bits>(in + j * in_stride * width<Bits>));
    }
  }
  for (; i < count; ++i) {
    store(out + i * out_stride * width<Bits>, load<Bits>(in + i * in_stride * width<Bits>));
  }
}

/// Element j of line i becomes element i of line j, for `lines` lines of `length` elements. Both
/// are at least a small square's side. It prefetches as much as it moves, from `soon` on.
template <class Bits>
[[gnu::noinline]] void transpose_elements(const std::byte* in, std::int64_t in_step, std::byte* out,
                                          std::int64_t out_step, std::int64_t lines,
                                          std::int64_t length, const std::byte* soon,
                                          std::int64_t ahead) {
  constexpr std::int64_t side = small_square_side<Bits>;
  constexpr std::int64_t square_bytes = side * side * width<Bits>;
  in_step *= width<Bits>;
  out_step *= width<Bits>;
  // A square at the edge overlaps the one before, unless only one line is left for it.
  const std::int64_t square_lines = lines - (lines % side == 1 ? 1 : 0);
  const std::int64_t square_length = length - (length % side == 1 ? 1 : 0);
  for (std::int64_t line = 0; line < square_lines; line += side) {
    const std::int64_t i = std::min(line, square_lines - side);
    for (std::int64_t place = 0; place < square_length; place += side, ahead += square_bytes) {
      const std::int64_t j = std::min(place, square_length - side);
      prefetch<square_bytes>(soon, ahead);
      transpose_small_square<Bits>(in + i * in_step + j * width<Bits>, in_step,
                                   out + j * out_step + i * width<Bits>, out_step);
    }
  }
  if (square_lines < lines) {
    copy_strided<Bits>(in + square_lines * in_step, 1, out + square_lines * width<Bits>,
                       out_step / width<Bits>, length);
  }
  if (square_length < length) {
    copy_strided<Bits>(in + square_length * width<Bits>, in_step / width<Bits>,
                       out + square_length * out_step, 1, lines);
  }
}

/// Copies the elements [first, first + count) of a view to a contiguous array or, if `ToView`,
/// from one.
template <class Bits, bool ToView>
void copy_elements(const std::byte* in, std::byte* out, const layout& view, std::int64_t first,
                   std::int64_t count) {
  if (count == 0) {
    return;
  }
  const merged_axes axes(view);
  const std::int64_t step = axes.steps[0];
  for_each_patch(axes, first, count, [&](const patch& lines) {
    const std::byte* const from = in + (ToView ? lines.done : lines.offset) * width<Bits>;
    std::byte* const to = out + (ToView ? lines.offset : lines.done) * width<Bits>;
    if constexpr (sizeof(Bits) == 2 || sizeof(Bits) == 4) {
      if (axes.steps[1] == 1 && std::min(lines.count, lines.length) >= small_square_side<Bits>) {
        // In a dense layout this is within the next matrix, if not a later one.
        const std::int64_t ahead =
            (first + lines.done + (axes.rank == 3 ? axes.steps[2] : 0)) * width<Bits> +
            stream_distance;
        return ToView ? transpose_elements<Bits>(from, lines.length, to, step, lines.count,
                                                 lines.length, out, ahead)
                      : transpose_elements<Bits>(from, step, to, lines.length, lines.length,
                                                 lines.count, in, ahead);
      }
    }
    for (std::int64_t i = 0; i < lines.count; ++i) {
      const std::int64_t in_view = i * axes.steps[1] * width<Bits>;
      const std::int64_t in_array = i * lines.length * width<Bits>;
      copy_strided<Bits>(from + (ToView ? in_array : in_view), ToView ? 1 : step,
                         to + (ToView ? in_view : in_array), ToView ? step : 1, lines.length);
    }
  });
}

/// The elements [first, first + count) of a view: in place if it is contiguous, else in `buffer`.
template <class Bits>
const std::byte* gather(const std::byte* data, const layout& view, std::int64_t first,
                        std::int64_t count, std::byte* buffer) {
  if (view.is_contiguous()) {
    return data + first * width<Bits>;
  }
  copy_elements<Bits, false>(data, buffer, view, first, count);
  return buffer;
}

/// Has `produce(pointer)` write up to a tile of contiguous elements, and puts them in the view.
template <class Bits, class Producer>
void scatter(std::byte* data, const layout& view, std::int64_t first, std::int64_t count,
             const Producer& produce) {
  alignas(64) std::byte buffer[tile_size * sizeof(Bits)];
  produce(view.is_contiguous() ? data + first * width<Bits> : buffer);
  if (!view.is_contiguous()) {
    copy_elements<Bits, true>(buffer, data, view, first, count);
  }
}

template <class Isa, class Bits>
SECATEUR_INLINE void blend_blocks(const std::byte* in, Bits significant, bit_reader kept,
                                  std::int64_t first, std::int64_t count, Bits fill, std::byte* out,
                                  std::int64_t ahead = stream_distance) {
  std::int64_t i = 0;
  if (kept && first % 8 == 0) {
    for (const std::uint8_t* bits = kept.byte_of(first); i + 64 <= count; i += 64, bits += 8) {
      prefetch<8>(bits, stream_distance / 8);
      prefetch<64 * sizeof(Bits)>(in + i * width<Bits>, ahead);
      block_of<Isa, Bits>(in + i * width<Bits>, significant)
          .store_kept(out + i * width<Bits>, load<std::uint64_t>(bits), fill);
    }
  }
  for (; i < count && count >= 64; i += 64) {
    i = std::min(i, count - 64);  // blending twice does no harm
    prefetch<64 * sizeof(Bits)>(in + i * width<Bits>, ahead);
    block_of<Isa, Bits>(in + i * width<Bits>, significant)
        .store_kept(out + i * width<Bits>, kept ? kept.word_at(first + i) : ~std::uint64_t{0},
                    fill);
  }
  for (; i < count; ++i) {
    const auto value = static_cast<Bits>(load<Bits>(in + i * width<Bits>) & significant);
    store(out + i * width<Bits>, !kept || kept[first + i] ? value : fill);
  }
}

/// out[i] = kept[first + i] ? in[i] & significant : fill. With no mask all are kept. `out` may be
/// `in`.
template <class Bits>
void blend(instruction_set set, const std::byte* in, Bits significant, bit_reader kept,
           std::int64_t first, std::int64_t count, Bits fill, std::byte* out) {
  dispatch(set, [&](auto isa) {
    blend_blocks<decltype(isa)>(in, significant, kept, first, count, fill, out);
  });
}

/// 64 stored elements as the floats or doubles that functors take.
template <class Isa, class T>
class real_block {
 public:
  SECATEUR_INLINE explicit real_block(const std::byte* data) : data_(data) {
    if constexpr (sizeof(T) == 2) {
      Isa::template widen<T>(data, wide_);
    }
  }

  SECATEUR_INLINE real_of<T> operator[](std::int64_t lane) const {
    if constexpr (sizeof(T) == 2) {
      return wide_[lane];
    } else {
      return load<T>(data_ + lane * width<T>);
    }
  }

 private:
  const std::byte* data_;
  alignas(64) float wide_[sizeof(T) == 2 ? 64 : 1];
};

template <class Isa, class From, class To>
SECATEUR_INLINE void widen_blocks(const std::byte* __restrict in, std::int64_t count,
                                  To* __restrict out) {
  std::int64_t i = 0;
  for (; i + 64 <= count; i += 64) {
    prefetch<64 * sizeof(From)>(in + i * width<From>);
    const real_block<Isa, From> values(in + i * width<From>);
    SECATEUR_INDEPENDENT
    for (std::int64_t lane = 0; lane < 64; ++lane) {
      out[i + lane] = values[lane];
    }
  }
  for (; i < count; ++i) {
    out[i] = load<From>(in + i * width<From>);
  }
}

/// Up to a tile of a view's elements as T, which must hold them exactly, with pruned ones as +0.
/// The result points into the view or into `buffer`. `Stored` is the view's element type, if known.
template <class T, class Stored = void>
const std::byte* read_elements(instruction_set set, const any_view<host>& view, bit_reader kept,
                               std::int64_t first, std::int64_t count, T* buffer) {
  const std::byte* data = bytes_of(buffer);
  visit_dtype<Stored>(view.dtype(), [&]<class From>(From /*unused*/) {
    if constexpr (std::is_same_v<From, T>) {
      data = gather<bits_of<T>>(view.data(), view, first, count, bytes_of(buffer));
    } else if constexpr (sizeof(From) < sizeof(T)) {
      alignas(64) std::byte narrow[tile_size * sizeof(From)];
      const std::byte* in = gather<bits_of<From>>(view.data(), view, first, count, narrow);
      dispatch(set, [&](auto isa) { widen_blocks<decltype(isa), From>(in, count, buffer); });
    }
  });
  if (!kept) {
    return data;
  }
  blend<bits_of<T>>(set, data, -1, kept, first, count, 0, bytes_of(buffer));
  return bytes_of(buffer);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
