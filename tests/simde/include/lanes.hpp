#pragma once
#pragma GCC system_header

#include <cstddef>
#include <cstdint>

// Instructions that SIMDe lacks, lane by lane. They take any vector, and read it as lanes of T.
// None is inlined, which keeps the kernels quick to compile.

namespace stand_in {

template <class T, std::size_t Bytes>
using vector [[gnu::vector_size(Bytes)]] = T;

template <class T, class Vector>
auto lanes(Vector all) {
  return (vector<T, sizeof all>)all;
}

/// The first lanes of `all`, converted, fill `Bytes` bytes.
template <class From, class To, std::size_t Bytes, class Vector>
[[gnu::noinline]] auto convert(Vector all) {
  vector<To, Bytes> result = {};
  for (std::size_t i = 0; i < Bytes / sizeof(To); ++i) {
    result[i] = static_cast<To>(lanes<From>(all)[i]);
  }
  return result;
}

template <class Vector>
auto from_halves(Vector all) {
  return convert<_Float16, float, 2 * sizeof all>(all);
}

/// One bit for each lane.
template <class T, class Vector, class Relation>
[[gnu::noinline]] std::uint64_t compare(Vector a, Vector b, Relation holds) {
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < sizeof a / sizeof(T); ++i) {
    bits |= std::uint64_t{holds(T{lanes<T>(a)[i]}, T{lanes<T>(b)[i]})} << i;
  }
  return bits;
}

template <class T, class Vector>
[[gnu::noinline]] Vector expand(std::uint64_t bits, Vector all) {
  vector<T, sizeof all> result = {};
  for (std::size_t i = 0, next = 0; i < sizeof all / sizeof(T); ++i) {
    result[i] = (bits >> i & 1U) != 0 ? lanes<T>(all)[next++] : T{};
  }
  return (Vector)result;
}

template <class T, class Vector>
[[gnu::noinline]] Vector with_sign(Vector all, Vector signs) {
  const auto negative = (Vector)(lanes<T>(signs) < 0);
  return (Vector)((lanes<T>(all ^ negative) - lanes<T>(negative)) & (lanes<T>(signs) != 0));
}

/// Each float is chosen among the four of its 128 bits.
template <class Vector, class Places>
[[gnu::noinline]] Vector permute_in_fours(Vector all, Places places) {
  Vector result = {};
  for (std::size_t i = 0; i < sizeof all / 4; ++i) {
    result[i] = all[i / 4 * 4 + lanes<std::uint32_t>(places)[i] % 4];
  }
  return result;
}

/// a * b + c, rounded once.
template <class Vector>
[[gnu::noinline]] Vector fused(Vector a, Vector b, Vector c) {
  for (std::size_t i = 0; i < sizeof a / sizeof a[0]; ++i) {
    c[i] = sizeof a[0] == 4 ? __builtin_fmaf(a[i], b[i], c[i]) : __builtin_fma(a[i], b[i], c[i]);
  }
  return c;
}

}  // namespace stand_in
