#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "secateur/core/any_view.hpp"

namespace SECATEUR_NAMESPACE {

/// How a prepared layer holds its weights, and so which loop multiplies by them.
enum class product_kernel : std::uint8_t {
  automatic,    ///< Whichever of the others should be fastest.
  dense,        ///< Every weight, as a number.
  codes,        ///< Every weight, as a code of 4 or 8 bits, with its scales.
  bitmask,      ///< A bit for every weight, and the numbers that are not zero.
  two_of_four,  ///< Two numbers for every four neighbours in a row, and their places.
  indexed,      ///< The numbers that are not zero, and their columns. It alone skips arithmetic.
};

inline std::string to_string(product_kernel kernel) {
  constexpr const char* names[] = {"automatic", "dense",       "codes",
                                   "bitmask",   "two_of_four", "indexed"};
  return names[static_cast<std::size_t>(kernel)];
}

/// For `prepare`.
struct prepare_options {
  /// One number for each row. It is copied.
  std::optional<any_view<host>> bias = {};
  /// The vectors that a call will usually have. The layer runs any number, but this one best.
  std::int64_t batch = 1;
  /// Lets the `codes` kernel round each run of 32 inputs (16 if the weights' scales need it) to
  /// int8, with a scale of its own, and multiply integers. Other kernels keep floats.
  bool int8_activations = false;
  /// An error if that kernel cannot hold these weights.
  product_kernel kernel = product_kernel::automatic;
};

}  // namespace SECATEUR_NAMESPACE
