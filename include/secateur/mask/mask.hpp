#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "secateur/core/buffer.hpp"
#include "secateur/core/executor.hpp"
#include "secateur/mask/mask_view.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Asks for a mask whose bits the caller is about to write. A bare `{}` cannot stand for it.
struct uninitialized {
  explicit uninitialized() = default;
};

struct constant_bits {
  std::uint64_t bits;
  SECATEUR_HD constexpr std::uint64_t operator()() const { return bits; }
};

struct same_bits {
  SECATEUR_HD constexpr std::uint64_t operator()(std::uint64_t bits) const { return bits; }
};

}  // namespace detail

/// Owns one bit for each element of a tensor. A value: copies are deep, and it may outlive the
/// executor that made it.
template <memory_space Space = host>
class mask {
 public:
  using space_type = Space;

  /// The mask of an empty tensor.
  mask() = default;

  /// Keeps every element.
  template <executor Executor>
  SECATEUR_INLINE mask(Executor& ex, const secateur::shape& extents)
      : mask(ex, extents, detail::uninitialized{}) {
    write(ex, detail::constant_bits{~std::uint64_t{0}});
  }

  /// Copies the bits of a view.
  template <executor Executor>
  SECATEUR_INLINE mask(Executor& ex, const mask_view<Space>& bits)
      : mask(ex, bits.shape(), detail::uninitialized{}) {
    write(ex, detail::same_bits{}, bits);
  }

  template <executor Executor>
  SECATEUR_INLINE mask(Executor& ex, const secateur::shape& extents,
                       detail::uninitialized /*unused*/)
      : shape_(extents), bits_(detail::make_buffer<Space>(ex, mask_bytes(extents.size()))) {}

  mask(const mask&) = default;
  mask(mask&& other) noexcept { swap(other); }
  mask& operator=(mask other) noexcept {
    swap(other);
    return *this;
  }
  ~mask() = default;

  [[nodiscard]] const secateur::shape& shape() const { return shape_; }
  /// The number of elements, kept or not.
  [[nodiscard]] std::int64_t size() const { return shape_.size(); }
  [[nodiscard]] Space space() const { return bits_.space(); }

  /// A copy in the space of `ex`.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE mask<typename Executor::space_type> to(Executor& ex) const {
    return {shape_, detail::copy_to(ex, bits_)};
  }

  /// Valid until the mask is assigned to or destroyed.
  [[nodiscard]] mask_view<Space> view() const {
    return {space(), bits_.data(), bits_.size(), shape_};
  }
  [[nodiscard]] writable_mask_view<Space> view() {
    return {space(), bits_.data(), bits_.size(), shape_};
  }

  /// The same shape and the same bits. `equal` compares views, and masks in any space.
  friend bool operator==(const mask& a, const mask& b)
    requires std::same_as<Space, host>
  {
    return a.shape_ == b.shape_ &&
           (a.size() == 0 || std::memcmp(a.bits_.data(), b.bits_.data(), a.bits_.size()) == 0);
  }

 private:
  template <memory_space>
  friend class mask;

  mask(const secateur::shape& extents, detail::buffer<Space> bits)
      : shape_(extents), bits_(std::move(bits)) {}

  template <class Executor, class Map, class... Views>
  SECATEUR_INLINE void write(Executor& ex, Map map, const Views&... inputs) {
    if constexpr (detail::same_space<Executor, mask>) {  // else making the buffer has said why
      detail::backend<Executor>::map_words(ex, map, view(), inputs...);
    }
  }

  void swap(mask& other) noexcept {
    std::swap(shape_, other.shape_);
    std::swap(bits_, other.bits_);
  }

  static constexpr secateur::shape empty{0};

  secateur::shape shape_ = empty;
  detail::buffer<Space> bits_;
};

template <executor Executor>
mask(Executor&, const shape&) -> mask<typename Executor::space_type>;

namespace detail {

template <class Space>
mask_view<Space> read_bits(const mask<Space>& owner) {
  return owner.view();
}
template <class Space>
mask_view<Space> read_bits(const mask_view<Space>& view) {
  return view;
}

template <class Space>
writable_mask_view<Space> write_bits(mask<Space>& owner) {
  return owner.view();
}
template <class Space>
writable_mask_view<Space> write_bits(const writable_mask_view<Space>& view) {
  return view;
}

}  // namespace detail

/// A `mask`, or either kind of view of one.
template <class T>
concept readable_mask = requires(const T& bits) { detail::read_bits(bits); };

/// A `mask` that is not const, or a `writable_mask_view`.
template <class T>
concept writable_mask = requires(T& bits) { detail::write_bits(bits); };

}  // namespace SECATEUR_NAMESPACE
