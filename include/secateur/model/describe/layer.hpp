#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "secateur/core/config.hpp"

// What a tensor is, and where its axes lie. Everything that needs either asks here.

namespace SECATEUR_NAMESPACE {

/// The role of a tensor in its model. The layouts are PyTorch's.
enum class layer_kind : std::uint8_t {
  other,                      ///< Outputs on axis 0.
  linear,                     ///< [out, in]
  convolution,                ///< [out, in / groups, kernel...]
  transposed_convolution,     ///< [in, out / groups, kernel...]
  embedding,                  ///< [entries, out]
  transposed_linear,          ///< [in, out], as in GPT-2
  head,                       ///< [entries, in]: a linear layer with a row for each token or class
  stacked_linear,             ///< [experts, out, in]
  stacked_transposed_linear,  ///< [experts, in, out]
  bias,                       ///< Added to the outputs of a layer, or of a stack of them.
  gain,                       ///< The length of each filter, under weight normalisation.
  auxiliary,                  ///< Any other tensor that multiplies no input, such as a class token.
};

inline std::string to_string(layer_kind kind) {
  constexpr const char* names[] = {"other",
                                   "linear",
                                   "convolution",
                                   "transposed_convolution",
                                   "embedding",
                                   "transposed_linear",
                                   "head",
                                   "stacked_linear",
                                   "stacked_transposed_linear",
                                   "bias",
                                   "gain",
                                   "auxiliary"};
  return names[static_cast<std::size_t>(kind)];
}

/// Whether it is one of the kinds that a rule for `linear` selects.
constexpr bool is_linear(layer_kind kind) {
  return kind == layer_kind::linear ||
         (kind >= layer_kind::transposed_linear && kind <= layer_kind::stacked_transposed_linear);
}

/// Whether rules select tensors of this kind without being given their full names.
constexpr bool is_weight(layer_kind kind) { return kind < layer_kind::bias; }

/// Where a weight has its outputs and inputs. Each index of `batch` is a layer of its own.
struct layer_axes {
  int output = 0;
  int input = 1;
  std::optional<int> batch = {};

  friend bool operator==(const layer_axes&, const layer_axes&) = default;
};

/// The axes of a tensor of that kind and rank. The inputs of an embedding are its entries.
constexpr layer_axes axes_of(layer_kind kind, int rank) {
  if (rank < 2) {
    return {0, 0};
  }
  switch (kind) {
    case layer_kind::transposed_convolution:
    case layer_kind::transposed_linear:
    case layer_kind::embedding:
      return {1, 0};
    case layer_kind::stacked_linear:
      return {1, 2, 0};
    case layer_kind::stacked_transposed_linear:
      return {2, 1, 0};
    default:
      return {0, 1};
  }
}

}  // namespace SECATEUR_NAMESPACE
