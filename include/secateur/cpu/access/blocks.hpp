#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "secateur/core/field.hpp"
#include "secateur/cpu/access/elements.hpp"

// Kernels that take any dtype at run time. A block of 64 elements is loaded, widened, masked,
// worked on, narrowed and stored before the next, so the branches cost little and memory stays
// busy.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Contiguous elements, readable up to a whole number of blocks.
struct block_source {
  const std::byte* data;
  dtype type;
  bit_reader kept;
  std::int64_t first;  ///< The index of the first element in the mask.
  std::int64_t ahead;  ///< How many bytes on the caller will read next.
};

/// Brings pieces of a view into that form.
class tile_reader {
 public:
  tile_reader(const any_view<host>& view, bit_reader kept) : view_(view), kept_(kept) {}

  /// Up to a tile, unless they are whole blocks of a contiguous view. What follows the last element
  /// is unspecified.
  block_source read(std::int64_t first, std::int64_t count, std::int64_t ahead = stream_distance) {
    const int size = size_of(view_.dtype());
    const std::int64_t padded = round_up(count, 64);
    if (view_.is_contiguous() && first + padded <= view_.size()) {
      return {view_.data() + first * size, view_.dtype(), kept_, first, ahead};
    }
    const auto gather_any = size == 2   ? gather<std::int16_t>
                            : size == 4 ? gather<std::int32_t>
                                        : gather<std::int64_t>;
    const std::byte* const data = gather_any(view_.data(), view_, first, count, buffer_);
    std::memmove(buffer_, data, static_cast<std::size_t>(data == buffer_ ? 0 : count * size));
    std::memset(buffer_ + count * size, 0, static_cast<std::size_t>((padded - count) * size));
    return {buffer_, view_.dtype(), kept_, first, 0};
  }

 private:
  const any_view<host>& view_;
  bit_reader kept_;
  alignas(64) std::byte buffer_[tile_size * sizeof(double)];
};

/// 64 elements from `index` on as Real, with `fill` wherever `kept` has a 0. The result is in the
/// source or in `buffer`. Real is double only for a source of doubles; as floats they saturate.
template <class Isa, class Real>
SECATEUR_INLINE const std::byte* load_block(const block_source& source, std::int64_t index,
                                            std::uint64_t kept, Real fill, Real* buffer) {
  const std::byte* data = source.data + index * width<Real>;
  if constexpr (sizeof(Real) == 4) {
    if (source.type == dtype::float32) {
      prefetch_line<256>(data, source.ahead);
    } else if (source.type == dtype::float64) {
      for (std::int64_t lane = 0; lane < 64; ++lane) {
        buffer[lane] = saturate_to_float(load<double>(source.data + (index + lane) * 8));
      }
      data = bytes_of(buffer);
    } else {
      prefetch_line<128>(source.data + index * 2, source.ahead);
      if (source.type == dtype::bfloat16) {
        Isa::template widen<bfloat16>(source.data + index * 2, buffer);
      } else {
        Isa::template widen<half>(source.data + index * 2, buffer);
      }
      data = bytes_of(buffer);
    }
  }
  if (kept == ~std::uint64_t{0}) {
    return data;
  }
  block_of<Isa, bits_of<Real>>(data).store_kept(bytes_of(buffer), kept,
                                                bit_cast<bits_of<Real>>(fill));
  return bytes_of(buffer);
}

SECATEUR_INLINE std::uint64_t kept_at(const block_source& source, std::int64_t index) {
  return source.kept ? source.kept.word_at(source.first + index) : ~std::uint64_t{0};
}

/// Makes streamed stores visible to other threads.
inline void end_streaming() {
#if defined(__GNUC__) && defined(__x86_64__)
  _mm_sfence();
#endif
}

/// Has `produce(data, direct)` write whole blocks, and puts `count` elements in the view. Unless
/// `data` is `direct`ly in the view, they are at most a tile.
template <class Producer>
void write_tile(const any_view<host>& view, std::int64_t first, std::int64_t count,
                const Producer& produce) {
  const int size = size_of(view.dtype());
  std::byte* const data = view.writable_data();
  const bool direct = view.is_contiguous() && count % 64 == 0;
  alignas(64) std::byte buffer[tile_size * sizeof(double)];
  produce(direct ? data + first * size : buffer, direct);
  if (!direct) {
    const auto copy = size == 2   ? copy_elements<std::int16_t, true>
                      : size == 4 ? copy_elements<std::int32_t, true>
                                  : copy_elements<std::int64_t, true>;
    copy(buffer, data, view, first, count);
  }
}

/// Streamed stores bypass the cache. They need an address aligned to a register, or in pieces to 16
/// bytes, which is all that `malloc` gives.
enum class store_kind : std::uint8_t { cached, streamed_in_pieces, streamed };

/// For an output that is not also read. It is streamed if the cache is too small to be of use.
inline store_kind stores_for(cpu& ex, const std::byte* out, std::int64_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(out);
  if (bytes < tuning_of(ex).streamed_bytes || address % 16 != 0) {
    return store_kind::cached;
  }
  return address % 64 == 0 ? store_kind::streamed : store_kind::streamed_in_pieces;
}

/// Calls `kernel(isa, Real{})` with the type that elements of `type` are computed in.
template <class Kernel>
auto dispatch_real(instruction_set set, dtype type, const Kernel& kernel) {
  if (type == dtype::float64) {
    return portable::enter([&](portable isa) { return kernel(isa, double{}); });
  }
  return dispatch(set, [&](auto isa) { return kernel(isa, float{}); });
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
