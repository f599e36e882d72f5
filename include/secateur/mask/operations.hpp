#pragma once

#include <cstdint>
#include <type_traits>

#include "secateur/mask/mask.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

struct both_bits {
  SECATEUR_HD constexpr std::uint64_t operator()(std::uint64_t a, std::uint64_t b) const {
    return a & b;
  }
};

struct either_bit {
  SECATEUR_HD constexpr std::uint64_t operator()(std::uint64_t a, std::uint64_t b) const {
    return a | b;
  }
};

struct flipped_bits {
  SECATEUR_HD constexpr std::uint64_t operator()(std::uint64_t bits) const { return ~bits; }
};

struct set_bit_count {
  SECATEUR_HD std::uint64_t operator()(std::int64_t /*index*/, std::uint64_t bits) const {
#ifdef __CUDA_ARCH__
    return __popcll(bits);
#else
    return static_cast<std::uint64_t>(std::popcount(bits));
#endif
  }
};

struct words_differ {
  SECATEUR_HD constexpr std::uint64_t operator()(std::int64_t /*index*/, std::uint64_t a,
                                                 std::uint64_t b) const {
    return a != b ? 1 : 0;
  }
};

/// The output function of SplitMix64: a bijection that spreads every input bit.
SECATEUR_HD constexpr std::uint64_t scramble(std::uint64_t bits) {
  bits = (bits ^ bits >> 30U) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ bits >> 27U) * 0x94d049bb133111ebU;
  return bits ^ bits >> 31U;
}

/// These terms are added, so any order of evaluation gives the same hash.
struct word_hash {
  SECATEUR_HD constexpr std::uint64_t operator()(std::int64_t index, std::uint64_t bits) const {
    return scramble(bits ^ scramble(static_cast<std::uint64_t>(index) + 1));
  }
};

inline namespace SECATEUR_BASELINE {

template <class Executor, class Combine, class Out, class... Masks>
void combine_masks(Executor& ex, Combine combine, Out& out, const Masks&... inputs) {
  if constexpr (require_same_space<Executor, Out, Masks...>()) {
    (require_same_shape("one mask", inputs.shape(), "another", out.shape()), ...);
    backend<Executor>::map_words(ex, combine, write_bits(out), read_bits(inputs)...);
  }
}

template <class Executor, class Combine, class First, class... Rest>
auto combined_mask(Executor& ex, Combine combine, const First& first, const Rest&... rest) {
  mask<typename Executor::space_type> result(ex, first.shape(), uninitialized{});
  combine_masks(ex, combine, result, first, rest...);
  return result;
}

template <class Executor, class Term, class... Masks>
std::uint64_t sum_over_masks(Executor& ex, Term term, const Masks&... inputs) {
  if constexpr (require_same_space<Executor, Masks...>()) {
    return backend<Executor>::sum_words(ex, term, read_bits(inputs)...);
  } else {
    return 0;
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// The number of elements that the mask keeps.
template <executor Executor, readable_mask Mask>
[[nodiscard]] std::int64_t count_kept(Executor& ex, const Mask& bits) {
  return static_cast<std::int64_t>(detail::sum_over_masks(ex, detail::set_bit_count{}, bits));
}

/// The number of elements that the mask prunes.
template <executor Executor, readable_mask Mask>
[[nodiscard]] std::int64_t count_pruned(Executor& ex, const Mask& bits) {
  return bits.size() - secateur::count_kept(ex, bits);
}

/// Whether two masks have the same shape and the same bits.
template <executor Executor, readable_mask A, readable_mask B>
[[nodiscard]] bool equal(Executor& ex, const A& a, const B& b) {
  return a.shape() == b.shape() && detail::sum_over_masks(ex, detail::words_differ{}, a, b) == 0;
}

/// A fingerprint of shape and bits that is the same on every executor. It is not cryptographic.
template <executor Executor, readable_mask Mask>
[[nodiscard]] std::uint64_t hash(Executor& ex, const Mask& bits) {
  std::uint64_t result = detail::sum_over_masks(ex, detail::word_hash{}, bits);
  for (const std::int64_t extent : bits.shape()) {
    result = detail::scramble(result + static_cast<std::uint64_t>(extent) + 1);
  }
  return result;
}

/// Keeps what both masks keep. `out` may be one of the inputs.
template <executor Executor, readable_mask A, readable_mask B, writable_mask Out>
void mask_and(Executor& ex, const A& a, const B& b, Out&& out) {
  detail::combine_masks(ex, detail::both_bits{}, out, a, b);
}
template <executor Executor, readable_mask A, readable_mask B>
[[nodiscard]] auto mask_and(Executor& ex, const A& a, const B& b) {
  return detail::combined_mask(ex, detail::both_bits{}, a, b);
}

/// Keeps what either mask keeps. `out` may be one of the inputs.
template <executor Executor, readable_mask A, readable_mask B, writable_mask Out>
void mask_or(Executor& ex, const A& a, const B& b, Out&& out) {
  detail::combine_masks(ex, detail::either_bit{}, out, a, b);
}
template <executor Executor, readable_mask A, readable_mask B>
[[nodiscard]] auto mask_or(Executor& ex, const A& a, const B& b) {
  return detail::combined_mask(ex, detail::either_bit{}, a, b);
}

/// Keeps what the mask prunes. `out` may be the input.
template <executor Executor, readable_mask Mask, writable_mask Out>
void mask_not(Executor& ex, const Mask& bits, Out&& out) {
  detail::combine_masks(ex, detail::flipped_bits{}, out, bits);
}
template <executor Executor, readable_mask Mask>
[[nodiscard]] auto mask_not(Executor& ex, const Mask& bits) {
  return detail::combined_mask(ex, detail::flipped_bits{}, bits);
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
