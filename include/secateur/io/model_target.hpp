#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "secateur/io/file_batch.hpp"
#include "secateur/io/safetensors_model.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// Whether a file beside a model holds its weights in another form, which a loader might prefer.
/// Checkpoints in subfolders are parts of a larger model, but exports are not.
inline bool holds_other_weights(const std::filesystem::path& relative) {
  const auto ends_with_any = [name =
                                  relative.string()](std::initializer_list<const char*> endings) {
    return std::any_of(endings.begin(), endings.end(), [&](const char* ending) {
      return name.ends_with(ending) || name.ends_with(ending + std::string(".index.json"));
    });
  };
  return ends_with_any({".onnx", ".onnx_data", ".gguf", ".tflite"}) ||
         (!relative.has_parent_path() &&
          ends_with_any(
              {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".npz", ".ot"}));
}

inline bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b) {
  std::error_code missing;
  return std::filesystem::equivalent(a, b, missing);
}

/// Where the files of a model go when it is written again. It checks that the target is the same
/// kind of thing as the source, and copies a folder's other files. The source must outlive it.
class model_target {
 public:
  /// `written` names the other files of the folder that the caller writes itself.
  model_target(io::file_batch& batch, const io::safetensors_model& source,
               const std::filesystem::path& target, std::vector<std::filesystem::path> written = {})
      : source_(&source) {
    const std::filesystem::path from = directory_entry_of(source.entry());
    entry_ = source.is_folder() ? target / from.filename() : target;
    in_place_ = is_same_file(from.parent_path(), directory_entry_of(entry_).parent_path());
    require_same_kind(source, target, entry_, in_place_);
    const model_bounds inside(entry_);
    for (const io::safetensors_file& file : source.files()) {
      inside.require_writable(written.emplace_back(shard_name(source, file)));
    }
    if (source.is_folder()) {
      written.push_back(from.filename());
      for (const std::filesystem::path& relative : companions(from, target, written)) {
        inside.require_writable(relative);
        batch.add(target / relative, mapped_file(from.parent_path() / relative).bytes());
      }
    }
  }

  /// As the index has it.
  static std::filesystem::path shard_name(const io::safetensors_model& source,
                                          const io::safetensors_file& file) {
    return file.path().lexically_relative(source.entry().parent_path());
  }

  [[nodiscard]] std::filesystem::path path_of(const io::safetensors_file& file) const {
    return source_->is_sharded() ? entry_.parent_path() / shard_name(*source_, file) : entry_;
  }
  /// The index, or else the only file.
  [[nodiscard]] const std::filesystem::path& entry() const { return entry_; }
  [[nodiscard]] bool is_in_source_folder() const { return in_place_; }
  [[nodiscard]] const std::vector<std::filesystem::path>& other_weights() const {
    return other_weights_;
  }
  [[nodiscard]] const std::vector<std::filesystem::path>& skipped_links() const {
    return skipped_links_;
  }

 private:
  static void require_same_kind(const io::safetensors_model& source,
                                const std::filesystem::path& target,
                                const std::filesystem::path& entry, bool same_folder) {
    std::error_code missing;
    const std::filesystem::file_status status = std::filesystem::status(target, missing);
    const bool is_folder = std::filesystem::is_directory(status) || !target.has_filename();
    const bool named_as_file = target.extension() == ".safetensors" || is_index_name(target);
    const bool fits = source.is_folder()
                          ? is_folder || (!std::filesystem::exists(status) && !named_as_file)
                          : !is_folder && is_index_name(target) == source.is_sharded();
    if (!fits) {
      fail("cannot write ", target.string(), ": like the input, the output must be ",
           source.is_folder()    ? "a folder"
           : source.is_sharded() ? "a shard index (.json)"
                                 : "a safetensors file");
    }
    if (source.is_sharded() && same_folder && entry.filename() != source.entry().filename()) {
      fail("cannot write ", target.string(),
           ": its shards would replace those of the input; choose another folder");
    }
    for (const char* usual : usual_model_names) {
      if (!source.is_folder() || entry.filename() == usual) {
        break;
      }
      if (std::filesystem::exists(target / usual, missing)) {
        fail("cannot write ", target.string(), ": it holds another model's ", usual,
             ", which loaders would read instead");
      }
    }
  }

  /// The files to copy from the folder of a model's index or only file. It notes those it leaves.
  std::vector<std::filesystem::path> companions(const std::filesystem::path& model,
                                                const std::filesystem::path& to,
                                                const std::vector<std::filesystem::path>& written) {
    const std::filesystem::path from = model.parent_path();
    const model_bounds bounds(model);
    std::error_code code;
    std::vector<std::filesystem::path> found;
    for (std::filesystem::recursive_directory_iterator entry(from, code), end;
         !code && entry != end; entry.increment(code)) {
      const std::filesystem::path relative = entry->path().lexically_relative(from);
      std::error_code dangling;
      const bool is_file = entry->is_regular_file(dangling);
      if (relative.filename().string().starts_with('.') || is_same_file(*entry, to)) {
        entry.disable_recursion_pending();
        continue;
      }
      if (std::find(written.begin(), written.end(), relative) != written.end()) {
        continue;
      }
      if (is_file && holds_other_weights(relative)) {
        other_weights_.push_back(relative);
      } else if (!in_place_ && is_file && bounds.may_read(relative)) {
        found.push_back(relative);
      } else if (!in_place_ && entry->is_symlink(dangling)) {
        skipped_links_.push_back(relative);
      }
    }
    if (code) {
      fail_on_file("read", from, code.value());
    }
    std::sort(other_weights_.begin(), other_weights_.end());
    return found;
  }

  const io::safetensors_model* source_;
  std::filesystem::path entry_;
  bool in_place_ = false;
  std::vector<std::filesystem::path> other_weights_;
  std::vector<std::filesystem::path> skipped_links_;
};

}  // namespace SECATEUR_NAMESPACE::detail
