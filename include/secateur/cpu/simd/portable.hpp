#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "secateur/core/number.hpp"
#include "secateur/mask/multiply_job.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// The primitives that kernels are written on, in plain C++. Every instruction set has the same.
/// No vector is passed by value, so code without the target attribute can call them.
struct portable {
  /// 64 signed integers. Bit i of a result or argument belongs to lane i.
  template <class Key>
  class block {
   public:
    /// All lanes 0.
    block() = default;

    /// Loads from any alignment, and keeps the `significant` bits of each lane.
    SECATEUR_INLINE explicit block(const std::byte* data, Key significant = -1) {
      for (int i = 0; i < 64; ++i) {
        lanes_[i] = static_cast<Key>(load<Key>(data + i * sizeof(Key)) & significant);
      }
    }

    [[nodiscard]] SECATEUR_INLINE std::uint64_t above(Key limit) const {
      std::uint8_t flags[64];
      for (int i = 0; i < 64; ++i) {
        flags[i] = lanes_[i] > limit ? 1 : 0;
      }
      return pack(flags);
    }

    [[nodiscard]] SECATEUR_INLINE std::uint64_t above(const block& other) const {
      std::uint8_t flags[64];
      for (int i = 0; i < 64; ++i) {
        flags[i] = lanes_[i] > other.lanes_[i] ? 1 : 0;
      }
      return pack(flags);
    }

    /// Adds to every lane, and wraps round.
    SECATEUR_INLINE void add(Key amount) {
      using bits = std::make_unsigned_t<Key>;
      for (Key& lane : lanes_) {
        lane = static_cast<Key>(static_cast<bits>(lane) + static_cast<bits>(amount));
      }
    }

    /// Makes the highest lane of `peak` at least as high as the highest here.
    SECATEUR_INLINE void raise(block& peak) const {
      for (int i = 0; i < 64; ++i) {
        peak.lanes_[i] = lanes_[i] > peak.lanes_[i] ? lanes_[i] : peak.lanes_[i];
      }
    }

    /// Stores the lanes whose bit is set, and `fill` in place of the others.
    SECATEUR_INLINE void store_kept(std::byte* out, std::uint64_t kept, Key fill) const {
      std::uint8_t flags[64];
      for (std::size_t i = 0; i < 64; i += 8) {
        // Copies one byte of `kept` eight times, and leaves bit j in copy j.
        store(flags + i, (kept >> i & 0xffU) * 0x0101010101010101U & 0x8040201008040201U);
      }
      Key result[64];
      for (int i = 0; i < 64; ++i) {
        const Key lane = lanes_[i];
        result[i] = flags[i] != 0 ? lane : fill;
      }
      std::memcpy(out, result, sizeof result);
    }

   private:
    SECATEUR_INLINE static std::uint64_t pack(const std::uint8_t* flags) {
      std::uint64_t bits = 0;
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < 64; i += 8) {
        // The product gathers the lowest bit of each byte in the top byte.
        bits |= load<std::uint64_t>(flags + i) * 0x0102040810204080U >> 56U << i;
      }
      return bits;
    }

    Key lanes_[64] = {};
  };

  /// The place of the lowest set bit or, with no branch, 63 or 64 if there is none.
  SECATEUR_INLINE static std::int64_t lowest_bit(std::uint64_t bits) {
    return std::countr_zero(bits | std::uint64_t{1} << 63U);
  }

  /// Converts 64 halves or bfloat16s, at any alignment.
  template <class Narrow>
  SECATEUR_INLINE static void widen(const std::byte* data, float* __restrict out) {
    for (std::size_t i = 0; i < 64; ++i) {
      out[i] = Narrow::from_bits(load<std::uint16_t>(data + 2 * i));
    }
  }

  /// The 16 floats of one step of a product. All lanes start as 0.
  class sixteen {
   public:
    SECATEUR_INLINE void load(const float* data) { std::memcpy(lanes_, data, sizeof lanes_); }
    SECATEUR_INLINE void store(float* data) const { std::memcpy(data, lanes_, sizeof lanes_); }

    /// Gives one value after another to the lanes whose bit is set, and 0 to the others. It may
    /// read 16 values. Only a `byte_code` uses the scale.
    template <class T>
    SECATEUR_INLINE void spread(const std::byte* values, std::uint32_t bits,
                                [[maybe_unused]] const byte_scale& scale) {
      for (int i = 0; i < 16; ++i) {
        const std::uint32_t kept = bits >> i & 1U;
        float value = 0;
        if constexpr (std::same_as<T, byte_code>) {
          value = scale(detail::load<T>(values));
        } else {
          value = detail::load<T>(values);
        }
        lanes_[i] = bit_cast<float>(bit_cast<std::uint32_t>(value) & (0U - kept));
        values += kept * sizeof(T);
      }
    }

    /// With one rounding wherever the hardware has a fused multiply-add.
    SECATEUR_INLINE void add_product(const sixteen& a, const sixteen& b) {
      for (int i = 0; i < 16; ++i) {
#ifdef FP_FAST_FMAF
        lanes_[i] = std::fma(a.lanes_[i], b.lanes_[i], lanes_[i]);
#else
        lanes_[i] += a.lanes_[i] * b.lanes_[i];
#endif
      }
    }

   private:
    float lanes_[16] = {};
  };

  /// One register's worth of arithmetic lanes, and how many registers there are.
#ifdef __GNUC__
  using floats = float __attribute__((vector_size(16)));
  using doubles = double __attribute__((vector_size(16)));
#else
  using floats = float;
  using doubles = double;
#endif
  static constexpr int registers = 16;

  /// Calls `kernel(portable{})`, compiled for this instruction set. g++ would otherwise fuse
  /// products into sums wherever the target allows, and the sets would differ in the last bit.
  template <class Kernel>
#if defined(__GNUC__) && !defined(__clang__)
  [[gnu::optimize("fp-contract=off")]]
#endif
  [[gnu::flatten, gnu::noinline]] static auto
  enter(const Kernel& kernel) {
    return kernel(portable{});
  }
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
