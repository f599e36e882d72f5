#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <secateur/model/describe/layer_names.hpp>

#include "arrays.hpp"

namespace native {

/// For each name and family that is asked about, the likelier kind and whether another could be.
inline std::vector<std::pair<sec::layer_kind, bool>> guess_kinds(
    const std::map<std::string, std::vector<std::int64_t>, std::less<>>& shapes,
    const std::vector<std::pair<std::string, std::string>>& asked) {
  const sec::shape_lookup shape_of = [&](std::string_view name) -> std::optional<sec::shape> {
    const auto found = shapes.find(name);
    return found != shapes.end() ? std::optional(sec::shape(found->second)) : std::nullopt;
  };
  std::vector<std::pair<sec::layer_kind, bool>> kinds;
  for (const auto& one : asked) {
    const sec::kind_guess guess =
        sec::guess_kinds(one.first, shape_of(one.first).value(), one.second, shape_of);
    kinds.emplace_back(guess.kind, guess.or_else.has_value());
  }
  return kinds;
}

inline void bind_kinds(nb::module_& scope) {
  nb::enum_<sec::layer_kind> kinds(scope, "Kind");
  for (int i = 0; i <= static_cast<int>(sec::layer_kind::auxiliary); ++i) {
    const auto kind = static_cast<sec::layer_kind>(i);
    kinds.value(to_string(kind).c_str(), kind);
  }
  scope.def("guess_kinds", guess_kinds);
}

}  // namespace native
