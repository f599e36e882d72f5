#pragma once

#include <optional>

#include "secateur/core/any_view.hpp"
#include "secateur/mask/mask_view.hpp"

namespace SECATEUR_NAMESPACE {

/// How a convolution reads its images, with one value for each of 1 to 3 axes. Padding is of zeros,
/// on both sides. What is left empty has PyTorch's default.
struct convolution_window {
  shape kernel;
  shape stride = {};
  shape padding = {};
  shape dilation = {};
};

/// What a layer is given for some tokens. A token is one index of all axes but that of the
/// features: a word, a sample, or a patch of an image.
template <memory_space Space = host>
struct input_batch {
  /// In the model as it has been compressed so far.
  any_view<Space> inputs;
  /// For the same tokens in the dense model. Without them the two are taken to be equal.
  std::optional<any_view<Space>> dense_inputs = {};
  /// One bit for each token, in row-major order and any shape. A token whose bit is clear is never
  /// read, so padding may hold anything.
  std::optional<mask_view<Space>> tokens = {};
  /// That of the features.
  int axis = -1;
  /// Makes the inputs images, [batch, channels, positions...], whatever `axis` is. A token is then
  /// a position of the output, and its features are those of a weight [out, channels, kernel...].
  std::optional<convolution_window> window = {};
};

}  // namespace SECATEUR_NAMESPACE
