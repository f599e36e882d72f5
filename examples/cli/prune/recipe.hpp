#pragma once

#include <string>
#include <vector>

#include "input/roles.hpp"

namespace cli {

/// The kind and axes of each layer once the "layers" of that recipe file have had their say. Those
/// that it states are no longer in doubt.
std::vector<sec::tensor_plan> stated_by(const std::string& recipe, std::vector<layer>& layers);

}  // namespace cli
