#pragma once

#include <algorithm>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "secateur/io/detail/model_folder/overwrite_guard.hpp"
#include "secateur/io/gguf_writer.hpp"
#include "secateur/io/model_writer.hpp"
#include "secateur/io/spellings.hpp"

// A writer replaces whatever is at its target. These calls ask first what that would cost.

namespace SECATEUR_NAMESPACE::io {

/// What `make_way` lets a writer replace.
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

/// The same before a `gguf_writer`. `inputs` are what its tensors are made from, under their names
/// in the GGUF file and in name order; the bytes of some may be left out. The target may hold those
/// tensors in any dtype that this library would make of them.
inline void make_way(const std::vector<stored_tensor>& inputs, const std::filesystem::path& target,
                     const overwrite_options& options = {}) {
  const auto refuse = [&](const std::string& cause) {
    detail::refuse_to_replace(target, cause, options.force_name);
  };
  // Opening comes first, since it brings back a file that a killed run took away.
  const result<gguf_file> old = gguf_file::try_open(target);
  if (options.force || !detail::has_content(target)) {
    return;
  }
  if (!old) {
    refuse("it is there already, and does not open as a GGUF file");
  }
  if (old->tensors().empty() && !inputs.empty()) {
    refuse("it holds none of the input's tensors");
  }
  detail::lineage values;
  for (const stored_tensor& theirs : old->tensors()) {
    const stored_tensor* const ours = detail::find_by_name(inputs, theirs.name);
    // Nothing turns blocks into floats, so those would be the input's original.
    if (ours == nullptr || ours->shape != theirs.shape ||
        !(ours->dtype == theirs.dtype || parse_ggml_format(theirs.dtype) ||
          (ours->floating_dtype() && theirs.floating_dtype()))) {
      refuse(detail::concat("it holds other tensors than the input, such as ",
                            detail::in_quotes(theirs.name), " as ", theirs.dtype, " ",
                            theirs.shape_text()));
    }
    values.compare(ours, theirs);
  }
  detail::require_same_run(values, target, options.force_name);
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
