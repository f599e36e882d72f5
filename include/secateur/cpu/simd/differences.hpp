#pragma once

#include "secateur/cpu/dispatch.hpp"

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// `out = a - b`, where a set can as `a - b * one`, which has the same bits. Zen has two ports that
/// add and two that multiply, so a loop with more sums than products gains by moving some over.
template <class Isa, class Vector>
SECATEUR_INLINE void subtract_as_product(Isa /*isa*/, const Vector& a, const Vector& b,
                                         float /*one*/, Vector& out) {
  out = a - b;
}

#if defined(__GNUC__) && defined(__x86_64__) && !defined(SECATEUR_COMPILED)

[[SECATEUR_AVX2]] inline void subtract_as_product(avx2 /*isa*/, const avx2::floats& a,
                                                  const avx2::floats& b, float one,
                                                  avx2::floats& out) {
  out = _mm256_fnmadd_ps(b, _mm256_set1_ps(one), a);
}

[[SECATEUR_AVX512]] inline void subtract_as_product(avx512 /*isa*/, const avx512::floats& a,
                                                    const avx512::floats& b, float one,
                                                    avx512::floats& out) {
  out = _mm512_fnmadd_ps(b, _mm512_set1_ps(one), a);
}

#endif

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
