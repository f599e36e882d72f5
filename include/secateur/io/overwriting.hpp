#pragma once

#include <algorithm>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "secateur/io/detail/model_folder/overwrite_guard.hpp"
#include "secateur/io/model_writer.hpp"

// A `model_writer` replaces whatever is at its target. These calls ask first what that would cost.

namespace SECATEUR_NAMESPACE::io {

struct overwrite_options {
  /// Lets anything go but the source's own files.
  bool force = false;
  /// How the user asks for that, for messages.
  std::string force_name = "force = true";
};

/// Call it before a `model_writer` with the same first four arguments. It is an error if the target
/// holds anything but an earlier result for the same model, as docs/command.md defines that, so
/// running a job again needs no `force`.
///
/// With `force`, the batch removes those files of another model that a loader would read among the
/// new ones. Returns their paths.
inline std::vector<std::filesystem::path> make_way(file_batch& batch,
                                                   const safetensors_model& source,
                                                   const std::filesystem::path& target,
                                                   const model_writer_options& writing = {},
                                                   const overwrite_options& options = {}) {
  const detail::model_target to(source, target, writing.own_files);
  to.require_same_kind();
  const bool is_one_file = !source.is_folder() && !source.is_sharded();
  if (!is_one_file && to.is_in_source_folder()) {
    return {};
  }
  detail::raise_if(
      detail::settle_folder(to.folder(), is_one_file ? to.entry().filename().string() : ""));
  std::vector<std::filesystem::path> stale;
  if (!is_one_file) {
    stale = detail::stale_files(source, to);
  }
  if (!options.force) {
    const detail::overwrite_guard guard(source, to, options.force_name);
    guard.require_earlier_result(target);
    if (!stale.empty()) {
      detail::fail("cannot write ", target.string(), ": ", source.is_folder() ? "it" : "its folder",
                   " holds another model's ", stale[0].string(),
                   ", which would be left among the new files; choose another folder, or give ",
                   options.force_name, " to remove that model");
    }
    is_one_file ? guard.require_no_index_beside(writing.changes_tensors)
                : guard.require_own_side_files(writing.own_files);
  }
  if (stale.empty()) {
    return {};
  }
  const detail::model_bounds inside(to.entry());
  std::set<std::filesystem::path> inputs;
  for (const safetensors_file& file : source.files()) {
    std::error_code gone;
    inputs.insert(std::filesystem::canonical(file.path(), gone));
  }
  for (std::filesystem::path& one : stale) {
    inside.require_writable(one);
    one = to.folder() / one;
    if (inputs.contains(detail::directory_entry_of(one))) {
      detail::fail("cannot write ", target.string(), ": ", one.string(),
                   " is in the way, but the input needs it");
    }
  }
  if (!writing.dry_run) {
    batch.keep_together(to.folder());
    for (const std::filesystem::path& one : stale) {
      batch.remove(one);
    }
  }
  return stale;
}

/// Whether writing `source` at `target` would replace a file of `other`, such as its gradients, or
/// one that a link of `other` leads to.
[[nodiscard]] inline bool would_replace(const safetensors_model& source,
                                        const std::filesystem::path& target,
                                        const safetensors_model& other) {
  std::set<std::filesystem::path> needed;
  for (const safetensors_file& file : other.files()) {
    std::error_code gone;
    needed.insert(
        {detail::directory_entry_of(file.path()), std::filesystem::canonical(file.path(), gone)});
  }
  const detail::model_target to(source, target);
  return std::ranges::any_of(source.files(), [&](const safetensors_file& file) {
    return needed.contains(detail::directory_entry_of(to.path_of(file)));
  });
}

}  // namespace SECATEUR_NAMESPACE::io
