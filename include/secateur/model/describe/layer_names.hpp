#pragma once

#include <optional>
#include <string_view>

#include "secateur/model/describe/kind_finder.hpp"

namespace SECATEUR_NAMESPACE {

/// The kind of a floating tensor, by its name and shape and those of the tensors beside it.
/// `family` is the `model_type` of a transformers model, or empty.
[[nodiscard]] inline kind_guess guess_kinds(std::string_view name, const shape& extents,
                                            std::string_view family, const shape_lookup& shape_of) {
  const std::optional<normed_weight> normed = find_normed_weight(name, shape_of);
  if (normed ? normed->gain == name : detail::last_part(name) == "weight_g") {
    return {layer_kind::gain};
  }
  if (extents.rank() < 2) {
    return {name.ends_with("bias") ? layer_kind::bias : layer_kind::other};
  }
  return detail::kind_finder(weight_name(name, shape_of), extents, family, shape_of).find();
}

}  // namespace SECATEUR_NAMESPACE
