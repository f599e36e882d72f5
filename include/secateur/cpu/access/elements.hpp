#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "secateur/core/any_view.hpp"
#include "secateur/cpu/access/bits.hpp"
#include "secateur/cpu/dispatch.hpp"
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

/// Calls `visit(done, offset, stride, length)` for the evenly spaced runs that make up the elements
/// [first, first + count) of a view, in order. `done` counts the elements of earlier runs.
template <class Visitor>
void for_each_run(const layout& view, std::int64_t first, std::int64_t count,
                  const Visitor& visit) {
  // Fastest axis first. Axes of extent 1 drop out, and one that continues the next merges with it.
  std::int64_t extents[max_rank] = {1};
  std::int64_t steps[max_rank] = {};
  int rank = 0;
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
  std::int64_t index[max_rank] = {};
  std::int64_t offset = 0;
  for (int axis = 0; axis < rank; ++axis) {
    index[axis] = first % extents[axis];
    first /= extents[axis];
    offset += index[axis] * steps[axis];
  }
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t length = std::min(count - done, extents[0] - index[0]);
    visit(done, offset, steps[0], length);
    done += length;
    offset -= index[0] * steps[0];
    index[0] = 0;
    for (int axis = 1; axis < rank; ++axis) {
      offset += steps[axis];
      if (++index[axis] < extents[axis]) {
        break;
      }
      offset -= extents[axis] * steps[axis];
      index[axis] = 0;
    }
  }
}

template <class Bits>
void copy_strided(const std::byte* in, std::int64_t in_stride, std::byte* out,
                  std::int64_t out_stride, std::int64_t count) {
  if (in_stride == 1 && out_stride == 1) {
    std::memcpy(out, in, static_cast<std::size_t>(count) * sizeof(Bits));
    return;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    store(out + i * out_stride * width<Bits>, load<Bits>(in + i * in_stride * width<Bits>));
  }
}

/// The elements [first, first + count) of a view: in place if it is contiguous, else in `buffer`.
template <class Bits>
const std::byte* gather(const std::byte* data, const layout& view, std::int64_t first,
                        std::int64_t count, std::byte* buffer) {
  if (view.is_contiguous()) {
    return data + first * width<Bits>;
  }
  for_each_run(view, first, count,
               [&](std::int64_t done, std::int64_t offset, std::int64_t stride, std::int64_t n) {
                 copy_strided<Bits>(data + offset * width<Bits>, stride,
                                    buffer + done * width<Bits>, 1, n);
               });
  return buffer;
}

/// Has `produce(pointer)` write up to a tile of contiguous elements, and puts them in the view.
template <class Bits, class Producer>
void scatter(std::byte* data, const layout& view, std::int64_t first, std::int64_t count,
             const Producer& produce) {
  alignas(64) std::byte buffer[tile_size * sizeof(Bits)];
  produce(view.is_contiguous() ? data + first * width<Bits> : buffer);
  if (!view.is_contiguous()) {
    for_each_run(view, first, count,
                 [&](std::int64_t done, std::int64_t offset, std::int64_t stride, std::int64_t n) {
                   copy_strided<Bits>(buffer + done * width<Bits>, 1, data + offset * width<Bits>,
                                      stride, n);
                 });
  }
}

template <class Isa, class Bits>
SECATEUR_INLINE void blend_blocks(const std::byte* in, Bits significant, bit_reader kept,
                                  std::int64_t first, std::int64_t count, Bits fill,
                                  std::byte* out) {
  std::int64_t i = 0;
  for (; i + 64 <= count; i += 64) {
    prefetch<64 * sizeof(Bits)>(in + i * width<Bits>);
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
