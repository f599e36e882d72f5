#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "secateur/core/number.hpp"
#include "secateur/cpu/dispatch.hpp"

// Registers that arithmetic can be written on as on numbers. What C++ has no operator for is in
// `vector_primitives`: here in portable form, and in vectors_x86.hpp for AVX2 and AVX-512.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

template <class Isa, class Real>
struct vector_primitives;

/// One register of T. Integers have as many lanes as the floating-point type of their width. A cast
/// between native vectors keeps the bits; nvcc refuses to spell it `reinterpret_cast`.
template <class Isa, class T>
struct simd_vector {
  using element = T;
  using real = std::conditional_t<sizeof(T) == 4, float, double>;
  using reals = simd_vector<Isa, real>;
  using integers = simd_vector<Isa, bits_of<T>>;
  using primitives = vector_primitives<Isa, real>;
  // NOLINTNEXTLINE(modernize-use-using): g++ drops the attribute from an alias.
  typedef T native __attribute__((vector_size(sizeof(typename Isa::floats))));
  static constexpr int size = sizeof(native) / sizeof(T);

  native lanes;

  simd_vector() = default;
  SECATEUR_INLINE simd_vector(const native& given) : lanes(given) {}
  SECATEUR_INLINE simd_vector(T everywhere) { primitives::fill(*this, everywhere); }

  [[nodiscard]] SECATEUR_INLINE integers bits() const { return typename integers::native(lanes); }
  [[nodiscard]] SECATEUR_INLINE reals as_reals() const { return typename reals::native(lanes); }

  using self = simd_vector;
  SECATEUR_INLINE self operator-() const { return -lanes; }
  SECATEUR_INLINE self operator~() const { return ~lanes; }
  SECATEUR_INLINE self operator+(const self& other) const { return lanes + other.lanes; }
  SECATEUR_INLINE self operator-(const self& other) const { return lanes - other.lanes; }
  SECATEUR_INLINE self operator*(const self& other) const { return lanes * other.lanes; }
  SECATEUR_INLINE self operator/(const self& other) const { return lanes / other.lanes; }
  SECATEUR_INLINE self operator&(const self& other) const { return lanes & other.lanes; }
  SECATEUR_INLINE self operator|(const self& other) const { return lanes | other.lanes; }
  SECATEUR_INLINE self operator^(const self& other) const { return lanes ^ other.lanes; }
  SECATEUR_INLINE self operator<<(int count) const { return lanes << count; }
  SECATEUR_INLINE self operator>>(int count) const { return lanes >> count; }

  /// These two pass a NaN in `*this` on.
  [[nodiscard]] SECATEUR_INLINE self at_least(const self& least) const {
    self result = *this;
    primitives::raise(result, least);
    return result;
  }
  [[nodiscard]] SECATEUR_INLINE self at_most(const self& most) const {
    self result = *this;
    primitives::lower(result, most);
    return result;
  }

  /// +0 in the lanes where `a` and `b` differ or are NaN; if not `Equal`, in the others.
  template <bool Equal = true>
  [[nodiscard]] SECATEUR_INLINE self where_equal(const self& a, const self& b) const {
    self result = *this;
    primitives::template keep_where_equal<Equal>(result, a, b);
    return result;
  }
};

/// Memory may have any alignment. A primitive that takes a pointer to vectors works on as many of
/// them as fill one register with its narrower type.
template <class Isa, class Real>
struct vector_primitives {
  using reals = simd_vector<Isa, Real>;
  using integers = typename reals::integers;
  static constexpr std::size_t size = reals::size;

  template <class T>
  SECATEUR_INLINE static void fill(simd_vector<Isa, T>& out, T value) {
    out.lanes = value - decltype(out.lanes){};
  }

  SECATEUR_INLINE static void raise(reals& value, const reals& least) {
    value.lanes = least.lanes > value.lanes ? least.lanes : value.lanes;
  }
  SECATEUR_INLINE static void lower(reals& value, const reals& most) {
    value.lanes = most.lanes < value.lanes ? most.lanes : value.lanes;
  }
  template <bool Equal>
  SECATEUR_INLINE static void keep_where_equal(reals& value, const reals& a, const reals& b) {
    const integers same = typename integers::native(a.lanes == b.lanes);
    value = (value.bits() & (Equal ? same : ~same)).as_reals();
  }

  /// Clears the lanes of four vectors whose bit is 0.
  SECATEUR_INLINE static void keep(reals* four, const std::uint8_t* kept) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, kept, size / 2);
    const integers all = static_cast<std::int32_t>(bits);
    integers own = 0;
    SECATEUR_UNROLL
    for (std::size_t lane = 0; lane < size; ++lane) {
      own.lanes[lane] = 1 << lane;
    }
    SECATEUR_UNROLL
    for (std::size_t i = 0; i < 4; ++i, own = own << size) {
      const auto set = typename integers::native((all & own).lanes == own.lanes);
      four[i] = (four[i].bits() & set).as_reals();
    }
  }

  /// Makes one vector of halves or bfloat16s.
  template <class Narrow>
  SECATEUR_INLINE static void widen(const std::byte* data, reals& out) {
    if constexpr (std::same_as<Narrow, half>) {
      out = widened_halves(data);
    } else {
      words narrow;
      std::memcpy(&narrow, data, sizeof narrow);
      const integers wide = __builtin_convertvector(narrow, typename integers::native);
      out = (wide << 16).as_reals();
    }
  }

  /// Rounds two vectors to halves or bfloat16s. A NaN must be one that the type holds.
  template <class Narrow>
  SECATEUR_INLINE static void narrow(const reals* two, integers& out) {
    words halves[2];
    SECATEUR_UNROLL
    for (std::size_t i = 0; i < 2; ++i) {
      if constexpr (std::same_as<Narrow, half>) {
        halves[i] = narrowed_to_halves(two[i]);
      } else {
        const auto bits = unsigned_lanes(two[i].lanes);
        halves[i] = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, words);
      }
    }
    std::memcpy(&out.lanes, halves, sizeof halves);
  }

  /// Gives each lane of one vector a field of 4, 8 or 16 bits.
  template <int Bits>
  SECATEUR_INLINE static void spread(const std::byte* data, integers& out) {
    std::uint64_t fields = 0;
    std::memcpy(&fields, data, size * Bits / 8);
    const auto field = [&](int lane) {
      return static_cast<bits_of<Real>>(fields >> (lane * Bits) & ((1U << Bits) - 1));
    };
    if constexpr (size == 2) {
      out = typename integers::native{field(0), field(1)};
    } else {
      out = typename integers::native{field(0), field(1), field(2), field(3)};
    }
  }

  /// The reverse, for four vectors whose lanes fit. The fields start at the first byte of `out`,
  /// and go on into a second vector if they need it.
  template <int Bits>
  SECATEUR_INLINE static void pack(const integers* four, integers* out) {
    bits_of<Real> lanes[4 * size];
    std::memcpy(lanes, four, sizeof lanes);
    std::conditional_t<Bits == 16, std::uint16_t, std::uint8_t> fields[4 * size];
    for (std::size_t i = 0; i < 4 * size; ++i) {
      fields[i] = lanes[i];
    }
    if constexpr (Bits == 4) {
      for (std::size_t i = 0; i < 2 * size; ++i) {
        fields[i] = fields[2 * i] | fields[2 * i + 1] << 4U;
      }
    }
    std::memcpy(static_cast<void*>(out), fields, size * Bits / 2);
  }

  /// Adds each lane to a sum of its own.
  SECATEUR_INLINE static void add_to(double* sums, const reals& terms) {
    SECATEUR_UNROLL
    for (std::size_t lane = 0; lane < size; ++lane) {
      sums[lane] += terms.lanes[lane];
    }
  }

  /// Stores the first bytes of a vector past the cache, if there is a way. `to` is aligned to
  /// `Bytes`; or, unless they are stored `Whole`, to 16.
  template <std::size_t Bytes, bool Whole>
  SECATEUR_INLINE static void stream(std::byte* to, const integers& values) {
#if defined(__x86_64__) && !defined(SECATEUR_COMPILED)
    if constexpr (Bytes == 16) {
      return _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(values.lanes));
    }
#endif
    std::memcpy(to, &values.lanes, Bytes);
  }

 private:
  using words = std::uint16_t __attribute__((vector_size(8)));
  using unsigned_lanes = std::uint32_t __attribute__((vector_size(16)));

#ifdef __aarch64__
  SECATEUR_INLINE static reals widened_halves(const std::byte* data) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const std::uint8_t*>(data))));
  }
  SECATEUR_INLINE static words narrowed_to_halves(reals values) {
    return vreinterpret_u16_f16(vcvt_f16_f32(values.lanes));
  }
#else
  // These are long, and every kernel would have many copies.
  [[gnu::noinline]] static reals widened_halves(const std::byte* data) {
    return typename reals::native{load<half>(data), load<half>(data + 2), load<half>(data + 4),
                                  load<half>(data + 6)};
  }
  [[gnu::noinline]] static words narrowed_to_halves(reals values) {
    return words{half(values.lanes[0]).bits(), half(values.lanes[1]).bits(),
                 half(values.lanes[2]).bits(), half(values.lanes[3]).bits()};
  }
#endif
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
