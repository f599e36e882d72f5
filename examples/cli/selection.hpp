#pragma once

#include <string>
#include <vector>

#include <secateur/io/safetensors_model.hpp>

#include "commands.hpp"

namespace cli {

using sec::io::safetensors_model;
using sec::io::stored_tensor;

/// Refuses a packed file, which the user gave as `path` or as a part of it.
void require_unpacked(const sec::io::safetensors_file& file, const std::string& path);

/// For the commands that need every value in its place.
safetensors_model open_unpacked(const std::string& path);

bool is_named_as_embedding(const std::string& name);

/// The floating tensors of rank 2 or more that --include and --exclude leave, in name order, and
/// any of lower rank that --include names in full. A glob that selects nothing is an error.
std::vector<const stored_tensor*> select_tensors(const safetensors_model& model,
                                                 const rewrite_options& options);

bool matches_any(const std::vector<std::string>& globs, const std::string& name);

/// Refuses an --include or --exclude that matches nothing.
void require_globs_match(const std::vector<stored_tensor>& all, const rewrite_options& options);

/// Whether it is floating, of rank 2 or more, and not the scales of weights that are quantized.
bool is_weight(const safetensors_model& model, const stored_tensor& tensor);

/// Axes beyond the eighth merge into it, which changes no element's row-major index.
sec::any_view<> view_of(stored_tensor tensor);

/// The "x.bias" of "x.weight", or null.
const stored_tensor* sibling_bias(const safetensors_model& model, const stored_tensor& weight);

/// Refuses an output that would replace an input other than its own.
void require_apart(const std::filesystem::path& input, const std::string& flag,
                   const std::string& output);
void require_apart(const safetensors_model& model, const std::string& flag,
                   const std::string& path);
void require_apart(const safetensors_model& model, const safetensors_model* gradients,
                   const pruning_files& options);

}  // namespace cli
