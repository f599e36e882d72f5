#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "secateur/mask/masked.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// Reads runs of bits that start anywhere. Empty when it stands for "no mask".
class bit_reader {
 public:
  bit_reader() = default;
  bit_reader(const void* data, std::int64_t bits)
      : data_(static_cast<const std::uint8_t*>(data)), bytes_((bits + 7) >> 3) {}
  bit_reader(const mask_view<host>& view) : bit_reader(view.data(), view.size()) {}

  explicit operator bool() const { return data_ != nullptr; }

  bool operator[](std::int64_t index) const { return (data_[index >> 3] >> (index & 7) & 1) != 0; }

  [[nodiscard]] bool holds(std::int64_t index) const { return index >> 3 < bytes_; }
  [[nodiscard]] const std::uint8_t* byte_of(std::int64_t index) const {
    return data_ + (index >> 3);
  }

  /// The 64 bits from `index` on. Bytes past the end read as 0.
  [[nodiscard]] SECATEUR_INLINE std::uint64_t word_at(std::int64_t index) const {
    const std::int64_t byte = index >> 3;
    const auto shift = static_cast<unsigned>(index & 7);
    if (byte + 8 < bytes_) [[likely]] {
      const auto bits = load<std::uint64_t>(data_ + byte);
      return shift == 0 ? bits : bits >> shift | std::uint64_t{data_[byte + 8]} << (64 - shift);
    }
    std::uint64_t bits = 0;
    for (std::int64_t i = byte; i < bytes_; ++i) {
      bits |= std::uint64_t{data_[i]} << (8 * (i - byte));
    }
    return bits >> shift;
  }

  /// Copies whole words from bit `first` on. At least eight more bits must follow them.
  void copy_words(std::int64_t first, std::int64_t count, std::uint64_t* out) const {
    const std::uint8_t* const in = data_ + (first >> 3);
    const auto shift = static_cast<unsigned>(first & 7);
    if (shift == 0) {
      std::memcpy(out, in, static_cast<std::size_t>(count) * 8);
      return;
    }
    for (std::int64_t i = 0; i < count; ++i) {
      out[i] = load<std::uint64_t>(in + 8 * i) >> shift | std::uint64_t{in[8 * i + 8]}
                                                              << (64 - shift);
    }
  }

  /// out[i * spacing] = word_at(first + i * step), for each i below `count`.
  SECATEUR_INLINE void copy_spaced_words(std::int64_t first, std::int64_t step, std::int64_t count,
                                         std::uint64_t* out, std::int64_t spacing) const {
    if ((first | step) % 8 == 0 && holds(first + (count - 1) * step + 63)) {
      const std::uint8_t* const in = byte_of(first);
      for (std::int64_t i = 0; i < count; ++i) {
        out[i * spacing] = load<std::uint64_t>(in + i * (step >> 3));
      }
      return;
    }
    for (std::int64_t i = 0; i < count; ++i) {
      out[i * spacing] = word_at(first + i * step);
    }
  }

  [[nodiscard]] bool any(std::int64_t first, std::int64_t count) const {
    for (std::int64_t i = 0; i < count; i += 64) {
      if ((word_at(first + i) & low_bits(count - i)) != 0) {
        return true;
      }
    }
    return false;
  }

 private:
  const std::uint8_t* data_ = nullptr;
  std::int64_t bytes_ = 0;
};

inline bit_reader kept_of(const masked_input<host>& input) {
  return {input.kept, input.values.size()};
}

/// Writes a run of bits that starts anywhere. Threads may write neighbouring runs at once: only the
/// words at the two ends can be shared, and those are merged atomically.
class bit_writer {
 public:
  bit_writer(std::uint64_t* words, std::int64_t first)
      : word_(words + (first >> 6)), used_(first & 63), foreign_(low_bits(used_)) {}
  bit_writer(const bit_writer&) = delete;
  bit_writer& operator=(const bit_writer&) = delete;
  ~bit_writer() {
    if (low_bits(used_) != foreign_) {
      merge(low_bits(used_) & ~foreign_);
    }
  }

  /// Appends the lowest `count` bits, 1 to 64 of them.
  SECATEUR_INLINE void append(std::uint64_t bits, std::int64_t count) {
    bits &= low_bits(count);
    pending_ |= bits << used_;
    if (used_ + count >= 64) {
      if (foreign_ == 0) [[likely]] {
        *word_ = pending_;
      } else {
        merge(~foreign_);
        foreign_ = 0;
      }
      ++word_;
      pending_ = bits >> 1U >> (63 - used_);
    }
    used_ = (used_ + count) & 63;
  }

  void append(const bit_reader& source, std::int64_t first, std::int64_t count) {
    std::int64_t i = 0;
    if (count >= 256) {
      // Once the output is at the start of a word, the rest is a plain copy.
      i = 64 - used_;
      append(source.word_at(first), i);
      const std::int64_t words = (count - i - 8) >> 6;
      source.copy_words(first + i, words, word_);
      word_ += words;
      i += words * 64;
    }
    for (; i < count; i += 64) {
      append(source.word_at(first + i), std::min<std::int64_t>(64, count - i));
    }
  }

 private:
  void merge(std::uint64_t own) {
    const std::atomic_ref word(*word_);
    word.fetch_and(~own, std::memory_order_relaxed);
    word.fetch_or(pending_, std::memory_order_relaxed);
  }

  std::uint64_t* word_;
  std::int64_t used_;
  std::uint64_t foreign_;
  std::uint64_t pending_ = 0;
};

/// Call before bit_writers fill `size` bits, as none of them owns the padding.
inline void clear_padding(std::uint64_t* words, std::int64_t size) {
  if (size % 64 != 0) {
    words[size / 64] = 0;
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
