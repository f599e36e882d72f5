#pragma once

#if defined(__GNUC__) && defined(__aarch64__)

#include <arm_neon.h>

#include <bit>
#include <cstddef>
#include <cstdint>

#include "secateur/core/number.hpp"
#include "secateur/mask/multiply_job.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

/// For each nibble of a mask, the bytes that each lane takes. One that is out of range gives 0.
inline constexpr struct spread_table {
  constexpr spread_table() {
    for (unsigned bits = 0; bits < 16; ++bits) {
      std::uint8_t next = 0;
      for (unsigned byte = 0; byte < 16; ++byte) {
        bytes[bits][byte] = (bits >> byte / 4 & 1U) != 0 ? next++ : 0xff;
      }
    }
  }

  std::uint8_t bytes[16][16] = {};
} spreads;

/// The primitives of simd/portable.hpp.
struct neon {
  template <class Key>
  class block {
   public:
    block() = default;

    SECATEUR_INLINE explicit block(const std::byte* data, Key significant = -1) {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        parts_[i] = load<vector>(data + 16 * i) & significant;
      }
    }

    [[nodiscard]] SECATEUR_INLINE std::uint64_t above(Key limit) const {
      const vector limits = vector{} + limit;
      return compare<0>(&limits);
    }

    [[nodiscard]] SECATEUR_INLINE std::uint64_t above(const block& other) const {
      return compare<1>(other.parts_);
    }

    SECATEUR_INLINE void add(Key amount) {
      using bits = std::conditional_t<sizeof(Key) == 2, uint16x8_t,
                                      std::conditional_t<sizeof(Key) == 4, uint32x4_t, uint64x2_t>>;
      SECATEUR_UNROLL
      for (vector& part : parts_) {
        part = bit_cast<vector>(bit_cast<bits>(part) + bit_cast<bits>(vector{} + amount));
      }
    }

    SECATEUR_INLINE void raise(block& peak) const {
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        vector& most = peak.parts_[i % 4];
        most = parts_[i] > most ? parts_[i] : most;
      }
    }

    SECATEUR_INLINE void store_kept(std::byte* out, std::uint64_t kept, Key fill) const {
      vector own{};
      SECATEUR_UNROLL
      for (std::size_t lane = 0; lane < lanes; ++lane) {
        own[lane] = static_cast<Key>(1U << lane);
      }
      SECATEUR_UNROLL
      for (std::size_t i = 0; i < count; ++i) {
        const vector bits = own & static_cast<Key>(kept >> (i * lanes));
        store<vector>(out + 16 * i, bits != 0 ? parts_[i] : vector{} + fill);
      }
    }

   private:
    using vector = std::conditional_t<sizeof(Key) == 2, int16x8_t,
                                      std::conditional_t<sizeof(Key) == 4, int32x4_t, int64x2_t>>;
    static constexpr std::size_t lanes = 16 / sizeof(Key);
    static constexpr std::size_t count = 64 / lanes;

    /// One byte for each lane of `Parts` vectors from `First` on: every unzip halves the lanes'
    /// width.
    template <std::size_t Step, std::size_t First, std::size_t Parts = sizeof(Key)>
    SECATEUR_INLINE uint8x16_t flags(const vector* others) const {
      if constexpr (Parts == 1) {
        return bit_cast<uint8x16_t>(parts_[First] > others[First * Step]);
      } else {
        return vuzp1q_u8(flags<Step, First, Parts / 2>(others),
                         flags<Step, First + Parts / 2, Parts / 2>(others));
      }
    }

    template <std::size_t Step>
    SECATEUR_INLINE std::uint64_t compare(const vector* others) const {
      // Each byte keeps the bit of its place; three pairwise sums then join eight bytes in one.
      const uint8x16_t place = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201U));
      const uint8x16_t low =
          vpaddq_u8(flags<Step, 0>(others) & place, flags<Step, sizeof(Key)>(others) & place);
      const uint8x16_t high = vpaddq_u8(flags<Step, 2 * sizeof(Key)>(others) & place,
                                        flags<Step, 3 * sizeof(Key)>(others) & place);
      const uint8x16_t all = vpaddq_u8(low, high);
      return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(all, all)), 0);
    }

    vector parts_[count] = {};
  };

  SECATEUR_INLINE static std::int64_t lowest_bit(std::uint64_t bits) {
    return std::countr_zero(bits);
  }

  template <class Narrow>
  SECATEUR_INLINE static void widen(const std::byte* data, float* out) {
    SECATEUR_UNROLL
    for (std::size_t i = 0; i < 64; i += 4) {
      const auto narrow = load<uint16x4_t>(data + 2 * i);
      if constexpr (std::same_as<Narrow, half>) {
        vst1q_f32(out + i, vcvt_f32_f16(vreinterpret_f16_u16(narrow)));
      } else {
        vst1q_f32(out + i, vreinterpretq_f32_u32(vshll_n_u16(narrow, 16)));
      }
    }
  }

  class sixteen {
   public:
    SECATEUR_INLINE void load(const float* data) { parts_ = vld1q_f32_x4(data); }
    SECATEUR_INLINE void store(float* data) const { vst1q_f32_x4(data, parts_); }

    template <class T>
    SECATEUR_INLINE void spread(const std::byte* values, std::uint32_t bits,
                                const byte_scale& scale) {
      SECATEUR_UNROLL
      for (unsigned i = 0; i < 4; ++i) {
        const unsigned kept = bits >> 4 * i & 15U;
        parts_.val[i] = vreinterpretq_f32_u8(vqtbl1q_u8(
            vreinterpretq_u8_f32(four<T>(values, scale)), vld1q_u8(spreads.bytes[kept])));
        values += (0x4332322132212110U >> 4 * kept & 15U) * sizeof(T);  // the bits of each nibble
      }
    }

    SECATEUR_INLINE void add_product(const sixteen& a, const sixteen& b) {
      SECATEUR_UNROLL
      for (unsigned i = 0; i < 4; ++i) {
        parts_.val[i] = vfmaq_f32(parts_.val[i], a.parts_.val[i], b.parts_.val[i]);
      }
    }

   private:
    template <class T>
    SECATEUR_INLINE static float32x4_t four(const std::byte* values,
                                            [[maybe_unused]] const byte_scale& scale) {
      if constexpr (std::same_as<T, float>) {
        return detail::load<float32x4_t>(values);
      } else if constexpr (std::same_as<T, byte_code>) {
        const uint8x8_t bytes = vcreate_u8(detail::load<std::uint32_t>(values));
        const uint32x4_t wide = vmovl_u16(vget_low_u16(vmovl_u8(bytes))) ^ scale.flip;
        return (vcvtq_f32_u32(wide) - scale.bias) * scale.step;
      } else if constexpr (std::same_as<T, half>) {
        return vcvt_f32_f16(vreinterpret_f16_u16(detail::load<uint16x4_t>(values)));
      } else {
        return vreinterpretq_f32_u32(vshll_n_u16(detail::load<uint16x4_t>(values), 16));
      }
    }

    float32x4x4_t parts_ = {};
  };

  using floats = float __attribute__((vector_size(16)));
  using doubles = double __attribute__((vector_size(16)));
  static constexpr int registers = 32;

  template <class Kernel>
#ifndef __clang__
  [[gnu::optimize("fp-contract=off")]]
#endif
  [[gnu::flatten, gnu::noinline]] static auto
  enter(const Kernel& kernel) {
    return kernel(neon{});
  }
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE

#endif
