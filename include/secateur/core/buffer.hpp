#pragma once

#include <cstddef>
#include <cstring>
#include <new>
#include <utility>

#include "secateur/core/space.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Uninitialised bytes that a state object owns. Copies are deep, and need no executor.
template <class Space>
class buffer;

template <>
class buffer<host> {
 public:
  buffer() = default;
  explicit buffer(std::size_t size)
      : data_(size == 0 ? nullptr : ::operator new(size, alignment)), size_(size) {}
  buffer(const buffer& other) : buffer(other.size_) {
    if (size_ > 0) {
      std::memcpy(data_, other.data_, size_);
    }
  }
  buffer(buffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  buffer& operator=(buffer other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~buffer() { ::operator delete(data_, alignment); }

  [[nodiscard]] void* data() { return data_; }
  [[nodiscard]] const void* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] static host space() { return {}; }

 private:
  static constexpr std::align_val_t alignment{64};

  void* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
