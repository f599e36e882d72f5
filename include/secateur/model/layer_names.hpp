#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "secateur/core/shape.hpp"
#include "secateur/model/glob.hpp"
#include "secateur/model/layer.hpp"

namespace SECATEUR_NAMESPACE {

/// The shape of the model's tensor of that name, if it has one.
using shape_lookup = std::function<std::optional<shape>(std::string_view name)>;

/// The kind of a floating tensor, by its name and shape and those of the tensors beside it.
/// `family` is the `model_type` of a transformers model, or empty.
[[nodiscard]] inline layer_kind guess_kind(std::string_view name, const shape& extents,
                                           std::string_view /*family*/,
                                           const shape_lookup& /*shape_of*/) {
  const auto is_called = [&](std::initializer_list<std::string_view> globs) {
    return std::ranges::any_of(globs, [&](auto glob) { return detail::matches_glob(glob, name); });
  };
  if (extents.rank() != 2) {
    return extents.rank() > 2 && extents.rank() <= 5 ? layer_kind::convolution : layer_kind::other;
  }
  return is_called({"*embed*.weight", "*wte.weight", "*wpe.weight"}) ? layer_kind::embedding
                                                                     : layer_kind::linear;
}

}  // namespace SECATEUR_NAMESPACE
