#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <secateur/io/detail/model_folder/target.hpp>

#include "commands.hpp"

// What the command refuses to replace. Running a command again needs no --force.

namespace cli {

/// An error for one of the library's checkpoints or mask files, which a change would ruin.
void require_no_checkpoint(const sec::io::safetensors_model& model);

/// Unless --force is given, an error if writing the model would cost a file that is no earlier
/// result. Returns the files of an earlier model that must then go, lest a loader read them.
/// `renames` says that tensors may get other names; `written` is as for `model_target`.
std::vector<std::filesystem::path> require_replaceable(
    const sec::io::safetensors_model& model, const sec::detail::model_target& target,
    const rewrite_options& options, bool renames,
    const std::vector<std::filesystem::path>& written);

/// Likewise for --masks. Also an error if the model would be written over its gradients.
void require_replaceable(const sec::io::safetensors_model& model,
                         const sec::detail::model_target& target, const pruning_files& options);

/// Likewise for --plot.
void require_replaceable(const inspect_options& options);

}  // namespace cli
