#pragma once

#include <string>
#include <vector>

#include <secateur/io/safetensors_model.hpp>

#include "commands.hpp"

namespace cli {

using sec::io::safetensors_model;
using sec::io::stored_tensor;

/// The floating tensors of rank 2 or more that --include and --exclude leave, in name order, and
/// any of lower rank that --include names in full. A glob that selects nothing is an error.
std::vector<const stored_tensor*> select_tensors(const safetensors_model& model,
                                                 const rewrite_options& options);

bool matches_any(const std::vector<std::string>& globs, const std::string& name);

/// Refuses an extra output, such as --masks, that would replace a file of the model.
void require_not_part_of(const safetensors_model& model, const std::string& flag,
                         const std::string& path);

}  // namespace cli
