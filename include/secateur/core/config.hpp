#pragma once

#include <bit>

/// Marks a function, such as the call operator of a score functor, that runs on host and device.
#ifdef __CUDACC__
#define SECATEUR_HD __host__ __device__
#else
#define SECATEUR_HD
#endif

// A kernel body takes on the instruction set of its caller only if it is inlined there.
#ifdef __GNUC__
#define SECATEUR_INLINE [[gnu::always_inline]] inline
#define SECATEUR_INLINE_LAMBDA __attribute__((always_inline))
#else
#define SECATEUR_INLINE inline
#define SECATEUR_INLINE_LAMBDA
#endif

// SECATEUR_UNROLL: an array of vectors stays in registers only if the loops over it are unrolled.
// SECATEUR_INDEPENDENT: no iteration reads what another writes. At -O2 g++ will not test that
// itself.
#ifdef __GNUC__
#define SECATEUR_UNROLL _Pragma("GCC unroll 16")
#else
#define SECATEUR_UNROLL
#endif
#if defined(__GNUC__) && !defined(__clang__)
#define SECATEUR_INDEPENDENT _Pragma("GCC ivdep") SECATEUR_UNROLL
#else
#define SECATEUR_INDEPENDENT
#endif

// nvcc hands both pragmas on to the host compiler, but first warns that it does not know them.
#ifdef __NVCC__
#pragma nv_diag_suppress 1675
#endif

// The linker keeps one copy of each inline function. These two namespaces stop it from handing a
// copy that throws to code built without exceptions, or a kernel built with -mavx512f to code that
// must run anywhere. Public types stay outside the second, so such files can still share them.
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
#define SECATEUR_NAMESPACE secateur
#else
#define SECATEUR_NAMESPACE secateur::inline no_exceptions
#endif

#if defined(__AVX512VBMI2__)
#define SECATEUR_FOR_CPU for_avx512_vbmi2
#elif defined(__AVX512BW__)
#define SECATEUR_FOR_CPU for_avx512_bw
#elif defined(__AVX512F__)
#define SECATEUR_FOR_CPU for_avx512
#elif defined(__AVX2__)
#define SECATEUR_FOR_CPU for_avx2
#elif defined(__AVX__)
#define SECATEUR_FOR_CPU for_avx
#elif defined(__SSE4_1__)
#define SECATEUR_FOR_CPU for_sse4
#elif defined(__ARM_FEATURE_SVE)
#define SECATEUR_FOR_CPU for_sve
#else
#define SECATEUR_FOR_CPU for_any_cpu
#endif

// Likewise, a file must launch the GPU kernels that were built for its own architectures, and
// secateur::compiled must not be handed the functions that stand in for its own.
#ifdef SECATEUR_COMPILED
#define SECATEUR_LINKAGE _calling
#else
#define SECATEUR_LINKAGE
#endif
#define SECATEUR_PASTE(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, ...) \
  a##b##c##d##e##f##g##h##i##j##k##l##m##n##o
#define SECATEUR_JOIN(...) SECATEUR_PASTE(__VA_ARGS__, , , , , , , , , , , , , , )
#ifdef __CUDA_ARCH_LIST__
#define SECATEUR_BASELINE SECATEUR_JOIN(SECATEUR_FOR_CPU, SECATEUR_LINKAGE, _sm, __CUDA_ARCH_LIST__)
#else
#define SECATEUR_BASELINE SECATEUR_JOIN(SECATEUR_FOR_CPU, SECATEUR_LINKAGE)
#endif

static_assert(std::endian::native == std::endian::little, "secateur needs a little-endian target");
