#pragma once

#include <cstddef>
#include <cstdint>

#include "secateur/core/number.hpp"
#include "secateur/core/space.hpp"
#include "secateur/core/unit.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

SECATEUR_HD constexpr std::int64_t word_count(std::int64_t bits) { return (bits + 63) >> 6; }

/// A word whose lowest `count` bits are set; all of them from 64 up.
SECATEUR_HD constexpr std::uint64_t low_bits(std::int64_t count) {
  return count >= 64 ? ~std::uint64_t{0} : (std::uint64_t{1} << count) - 1;
}

}  // namespace detail

/// The bytes that a writable mask of `size` elements needs: whole 64-bit words.
template <detail::integer Size>
constexpr std::size_t mask_bytes(Size size) {
  return static_cast<std::size_t>(detail::word_count(shape{size}.size())) * 8;
}

/// Read-only access to one bit for each element of a tensor. Trivially copyable.
///
/// A set bit keeps its element. Bits are in row-major order, lowest bit first, so the bytes are
/// those of `numpy.packbits(keep.ravel(), bitorder="little")`.
template <memory_space Space = host>
class mask_view {
 public:
  using space_type = Space;

  /// Reads exactly ceil(size / 8) of the `bytes` at `data`, which may have any alignment.
  template <detail::integer Bytes>
  mask_view(Space space, const void* data, Bytes bytes, const secateur::shape& extents)
      : data_(static_cast<const std::uint8_t*>(data)), shape_(extents), space_(space) {
    if (std::cmp_less(bytes, byte_count())) {
      detail::fail("a mask of shape ", extents, " needs ", byte_count(), " bytes but was given ",
                   bytes);
    }
    if (data == nullptr && size() > 0) {
      detail::fail("a mask of shape ", extents, " was given a null pointer");
    }
  }
  template <detail::integer Bytes>
  mask_view(const void* data, Bytes bytes, const secateur::shape& extents)
      : mask_view(Space{}, data, bytes, extents) {}

  [[nodiscard]] SECATEUR_HD const secateur::shape& shape() const { return shape_; }
  /// The number of elements, kept or not.
  [[nodiscard]] SECATEUR_HD std::int64_t size() const { return shape_.size(); }
  [[nodiscard]] SECATEUR_HD const std::uint8_t* data() const { return data_; }
  /// The bytes that hold bits: ceil(size / 8).
  [[nodiscard]] SECATEUR_HD std::int64_t byte_count() const { return (size() + 7) >> 3; }
  [[nodiscard]] SECATEUR_HD Space space() const { return space_; }

  /// Whether the element with this row-major index is kept. Unchecked.
  SECATEUR_HD bool operator[](std::int64_t index) const {
    return (data_[index >> 3] >> (index & 7) & 1) != 0;
  }

  /// The bits of the 64 elements from 64 * index on. Bits past the last element are 0. Unchecked.
  [[nodiscard]] SECATEUR_HD std::uint64_t word(std::int64_t index) const {
    const std::int64_t left = size() - index * 64;
    if (left >= 64) {
      return detail::load<std::uint64_t>(data_ + index * 8);
    }
    std::uint64_t bits = 0;
    for (int shift = 0; shift < left; shift += 8) {
      bits |= std::uint64_t{data_[index * 8 + shift / 8]} << shift;
    }
    return bits & detail::low_bits(left);
  }

 private:
  const std::uint8_t* data_;
  secateur::shape shape_;
  Space space_;
};

/// A `mask_view` that calls can write to. Every call leaves the padding bits 0.
template <memory_space Space = host>
class writable_mask_view : public mask_view<Space> {
 public:
  /// `data` must be aligned to 8 bytes and hold `mask_bytes(size)` bytes.
  template <detail::integer Bytes>
  writable_mask_view(Space space, void* data, Bytes bytes, const secateur::shape& extents)
      : mask_view<Space>(space, data, mask_bytes(extents.size()), extents) {
    if (std::cmp_less(bytes, mask_bytes(extents.size()))) {
      detail::fail("a writable mask of shape ", extents, " needs mask_bytes(", extents.size(),
                   ") = ", mask_bytes(extents.size()), " bytes but was given ", bytes);
    }
    if (reinterpret_cast<std::uintptr_t>(data) % 8 != 0) {
      detail::fail("a writable mask must be aligned to 8 bytes");
    }
  }
  template <detail::integer Bytes>
  writable_mask_view(void* data, Bytes bytes, const secateur::shape& extents)
      : writable_mask_view(Space{}, data, bytes, extents) {}

  /// The ceil(size / 64) words that hold the bits.
  [[nodiscard]] SECATEUR_HD std::uint64_t* words() const {
    return reinterpret_cast<std::uint64_t*>(const_cast<std::uint8_t*>(this->data()));
  }
};

namespace detail {

/// The bits of up to 64 elements in [first, last), which is within the mask and not empty.
template <class Space>
SECATEUR_HD std::uint64_t bits_between(const mask_view<Space>& kept, std::int64_t first,
                                       std::int64_t last) {
  const auto shift = static_cast<int>(first & 63);
  std::uint64_t bits = kept.word(first >> 6) >> shift;
  if (shift > 0 && last - first > 64 - shift) {
    bits |= kept.word((first >> 6) + 1) << (64 - shift);
  }
  return bits & low_bits(last - first);
}

/// A mask, and whole words with one bit for each of its units.
template <class View>
struct unit_bits {
  tiling units;
  View elements;
  std::uint64_t* bits;
};

}  // namespace detail

template <class Bytes>
mask_view(const void*, Bytes, const shape&) -> mask_view<host>;
template <class Bytes>
writable_mask_view(void*, Bytes, const shape&) -> writable_mask_view<host>;

}  // namespace SECATEUR_NAMESPACE
