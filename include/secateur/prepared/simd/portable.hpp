#pragma once

#include <cstddef>
#include <cstdint>

#include "secateur/cpu/simd/portable.hpp"
#include "secateur/prepared/layer_data.hpp"

namespace SECATEUR_NAMESPACE::detail::prepared::inline SECATEUR_BASELINE {

/// A byte in the low bits of this number is a float already.
inline constexpr float byte_offset = 0x1p23F;

/// The primitives that the kernels of prepared layers are written on. No vector is passed by value,
/// so code without an instruction set's target attribute can call them. Any alignment serves.
struct portable_products {
  static constexpr int lanes = 4;
  static constexpr int registers = 16;
  using floats = float __attribute__((vector_size(16)));
  using words = std::uint32_t __attribute__((vector_size(16)));

  template <class Kernel>
  static void enter(const Kernel& kernel) {
    portable::enter(kernel);
  }

  SECATEUR_INLINE static void fetch(words& out, const void* from) { out = load<words>(from); }
  SECATEUR_INLINE static void put(float* to, const floats& values) { store(to, values); }
  SECATEUR_INLINE static void fill(floats& out, float value) {
    out = floats{value, value, value, value};
  }
  SECATEUR_INLINE static void add_product(floats& sum, const floats& a, const floats& b) {
    sum += a * b;
  }

  /// Loads a T for each lane.
  template <class T>
  SECATEUR_INLINE static void widen(floats& out, const void* from) {
    T values[lanes];
    std::memcpy(values, from, sizeof values);
    out = floats{static_cast<float>(values[0]), static_cast<float>(values[1]),
                 static_cast<float>(values[2]), static_cast<float>(values[3])};
  }

  /// Gives one T after another to the lanes whose bit is set, and 0 to the others. It may read a T
  /// for each lane.
  template <class T>
  SECATEUR_INLINE static void spread(floats& out, const std::byte* values, std::uint32_t bits) {
    const auto lane = [&](unsigned i) {
      const unsigned before = 0x32212110U >> 4 * (bits & ((1U << i) - 1)) & 3U;
      return static_cast<float>(load<T>(values + before * sizeof(T)));
    };
    const words own = {1, 2, 4, 8};
    out = bit_cast<floats>(bit_cast<words>(floats{lane(0), lane(1), lane(2), lane(3)}) &
                           bit_cast<words>((own & bits) == own));
  }

  /// Each lane takes one of four floats, by the lowest two bits of its place.
  SECATEUR_INLINE static void pick(floats& out, const float* four, const words& places) {
    out = floats{four[places[0] & 3U], four[places[1] & 3U], four[places[2] & 3U],
                 four[places[3] & 3U]};
  }

  /// Each lane takes the float that its 16-bit place names.
  SECATEUR_INLINE static void gather(floats& out, const float* from, const std::byte* places) {
    const auto lane = [&](std::size_t i) { return from[load<std::uint16_t>(places + 2 * i)]; };
    out = floats{lane(0), lane(1), lane(2), lane(3)};
  }

  /// Of a square of `lanes` rows. Strides are in floats.
  SECATEUR_INLINE static void transpose(const float* from, std::int64_t from_stride, float* to,
                                        std::int64_t to_stride) {
    SECATEUR_UNROLL
    for (int i = 0; i < lanes; ++i) {
      put(to + i * to_stride, floats{from[i], from[from_stride + i], from[2 * from_stride + i],
                                     from[3 * from_stride + i]});
    }
  }

  /// Replaces each byte, which is below 16, by that entry of `fp4_levels`.
  SECATEUR_INLINE static void look_up_fp4(words& bytes) {
    std::uint8_t each[sizeof bytes];
    store(each, bytes);
    for (std::uint8_t& byte : each) {
      byte = fp4_levels[byte];
    }
    fetch(bytes, each);
  }

  /// That byte of each lane, plus `byte_offset`.
  SECATEUR_INLINE static void offset_byte(floats& out, const words& bytes, int which) {
    out = bit_cast<floats>((bytes >> 8 * which & 255U) | bit_cast<std::uint32_t>(byte_offset));
  }

  /// `dot` takes this from each byte if they are wide.
  static constexpr int wide_bias = 0;

  /// For each lane, the exact sum of its bytes in `codes` times 4 * Count inputs, none of which is
  /// -128. Unless they are `Wide`, no byte is above 24.
  template <bool Wide, int Count>
  SECATEUR_INLINE static void dot(floats& out, const words (&codes)[Count],
                                  const std::int8_t* inputs) {
    // Each product fits a float, and so does their sum.
    out = floats{};
    for (int i = 0; i < Count; ++i) {
      SECATEUR_UNROLL
      for (int which = 0; which < 4; ++which) {
        floats code;
        offset_byte(code, codes[i], which);
        out += (code - byte_offset) * static_cast<float>(inputs[4 * i + which]);
      }
    }
  }
};

}  // namespace SECATEUR_NAMESPACE::detail::prepared::inline SECATEUR_BASELINE
