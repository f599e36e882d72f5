#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "secateur/core/shape.hpp"

// How PyTorch spells the names of a layer's tensors.

namespace SECATEUR_NAMESPACE {

/// The shape of the model's tensor of that name, if it has one.
using shape_lookup = std::function<std::optional<shape>(std::string_view name)>;

/// A weight that its layer computes as gain * direction / |direction|.
struct normed_weight {
  std::string weight;  ///< As "conv.weight", which the model's file does not hold.
  std::string gain;
  std::string direction;
};

namespace detail {

/// What follows the last dot.
inline std::string_view last_part(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

/// All before `last_part`, with the dot.
inline std::string_view prefix_of(std::string_view name) {
  return name.substr(0, name.rfind('.') + 1);
}

/// The same without the dot.
inline std::string_view parent_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

/// Whether the last parts of the name are `parts`.
inline bool ends_with_parts(std::string_view name, std::string_view parts) {
  return name.ends_with(parts) &&
         (name.size() == parts.size() || name[name.size() - parts.size() - 1] == '.');
}

/// "a.weight" for "a.parametrizations.weight.original", and the like; else empty.
inline std::string parametrized_name(std::string_view name) {
  const std::string_view list = parent_of(parent_of(name));
  return last_part(list) == "parametrizations"
             ? std::string(prefix_of(list)).append(last_part(parent_of(name)))
             : "";
}

}  // namespace detail

/// What the parts of a weight such as "conv.weight" are called if it is normed, under each of
/// PyTorch's two spellings: "conv.weight_g", then "conv.parametrizations.weight.original0".
[[nodiscard]] inline std::array<normed_weight, 2> normed_spellings(const std::string& weight) {
  const std::string stem = detail::concat(detail::prefix_of(weight), "parametrizations.",
                                          detail::last_part(weight), ".original");
  return {normed_weight{weight, weight + "_g", weight + "_v"},
          normed_weight{weight, stem + '0', stem + '1'}};
}

/// The weight of which that tensor is the gain or the direction, under either of PyTorch's two
/// spellings. The model must have both, and the gain must be one value or lie along one axis.
[[nodiscard]] inline std::optional<normed_weight> find_normed_weight(std::string_view name,
                                                                     const shape_lookup& shape_of) {
  const bool plain = name.ends_with("_g") || name.ends_with("_v");
  if (!plain && !name.ends_with(".original0") && !name.ends_with(".original1")) {
    return {};
  }
  const std::string stem(name.substr(0, name.size() - 1));
  normed_weight found{plain ? stem.substr(0, stem.size() - 1) : detail::parametrized_name(name),
                      stem + (plain ? 'g' : '0'), stem + (plain ? 'v' : '1')};
  const std::optional<shape> gain = shape_of(found.gain);
  const std::optional<shape> direction = shape_of(found.direction);
  if (found.weight.empty() || !gain || !direction || shape_of(found.weight) ||
      (gain->rank() != 0 && gain->rank() != direction->rank())) {
    return {};
  }
  for (int axis = 0; axis < gain->rank(); ++axis) {
    const std::int64_t extent = (*gain)[axis];
    if (extent != 1 && (extent != (*direction)[axis] || extent != gain->size())) {
      return {};
    }
  }
  return found;
}

/// The name under which its layer knows a tensor: "a.weight" for the direction of a normed weight,
/// and for what spectral normalisation, a parametrization or `torch.nn.utils.prune` stores.
[[nodiscard]] inline std::string weight_name(std::string_view name, const shape_lookup& shape_of) {
  if (std::optional<normed_weight> normed = find_normed_weight(name, shape_of);
      normed && normed->direction == name) {
    return std::move(normed->weight);
  }
  if (name.ends_with("weight_orig")) {
    return std::string(name.substr(0, name.rfind('_')));
  }
  const std::string computed = name.ends_with(".original") ? detail::parametrized_name(name) : "";
  return computed.empty() ? std::string(name) : computed;
}

/// What the bias of a weight is called, if it has one: "a.bias" for "a.weight", and
/// "experts.down_proj_bias" for "experts.down_proj".
[[nodiscard]] inline std::string bias_name(std::string_view weight) {
  constexpr std::string_view ending = "weight";
  return weight.ends_with(ending)
             ? std::string(weight.substr(0, weight.size() - ending.size())) + "bias"
             : std::string(weight) + "_bias";
}

}  // namespace SECATEUR_NAMESPACE
