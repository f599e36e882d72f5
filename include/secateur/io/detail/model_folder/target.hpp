#pragma once

#include <algorithm>
#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "secateur/io/file_batch.hpp"
#include "secateur/io/safetensors_model.hpp"

namespace SECATEUR_NAMESPACE::detail {

inline bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b) {
  std::error_code missing;
  return std::filesystem::equivalent(a, b, missing);
}

/// What becomes of the other files in a model's folder. Each list is in order, and relative to it.
struct side_files {
  std::vector<std::filesystem::path> copied;
  /// The model's weights in another form, which a loader might prefer. They are not copied.
  std::vector<std::filesystem::path> other_weights;
  /// Those of other models, or of other parts of a larger one. They stay as they are.
  std::vector<std::filesystem::path> weights_in_subfolders;
  std::vector<std::filesystem::path> skipped_links;
};

/// Where the files of a model go when it is written again. The source must outlive it.
class model_target {
 public:
  /// It writes nothing. `written` names the other files of the folder that the caller writes
  /// itself.
  model_target(const io::safetensors_model& source, const std::filesystem::path& target,
               const std::vector<std::filesystem::path>& written = {})
      : source_(&source), target_(target), from_(directory_entry_of(source.entry())) {
    entry_ = source.is_folder() ? target / from_.filename() : target;
    in_place_ = is_same_file(from_.parent_path(), directory_entry_of(entry_).parent_path());
    if (source.is_folder()) {
      std::set<std::filesystem::path> own(written.begin(), written.end());
      own.insert(from_.filename());
      for (const io::safetensors_file& file : source.files()) {
        own.insert(shard_name(source, file));
      }
      find_side_files(own);
    }
  }

  /// An error unless the target is the same kind of thing as the source.
  void require_same_kind() const {
    std::error_code missing;
    const std::filesystem::file_status status = std::filesystem::status(target_, missing);
    const bool is_folder = std::filesystem::is_directory(status) || !target_.has_filename();
    const bool named_as_file = target_.extension() == ".safetensors" || is_index_name(target_);
    const bool fits = source_->is_folder()
                          ? is_folder || (!std::filesystem::exists(status) && !named_as_file)
                          : !is_folder && is_index_name(target_) == source_->is_sharded();
    if (!fits) {
      fail("cannot write ", target_.string(), ": like the input, the output must be ",
           source_->is_folder()    ? "a folder"
           : source_->is_sharded() ? "a shard index (.json)"
                                   : "a safetensors file");
    }
    if (source_->is_sharded() && in_place_ && entry_.filename() != from_.filename()) {
      fail("cannot write ", target_.string(),
           ": its shards would replace those of the input; choose another folder");
    }
  }

  /// Checks the target, and copies the side files. The caller adds the shards, and then the index.
  void begin(io::file_batch& batch) const {
    require_same_kind();
    if (source_->is_folder() || source_->is_sharded()) {
      raise_if(settle_folder(folder()));
      batch.keep_together(folder());
    }
    for (const char* usual : usual_model_names) {
      if (!source_->is_folder() || entry_.filename() == usual) {
        break;
      }
      if (std::error_code missing;
          std::filesystem::exists(target_ / usual, missing) && !batch.removes(target_ / usual)) {
        fail("cannot write ", target_.string(), ": it holds another model's ", usual,
             ", which loaders would read instead");
      }
    }
    const model_bounds inside(entry_);
    for (const io::safetensors_file& file : source_->files()) {
      inside.require_writable(shard_name(*source_, file));
    }
    if (source_->is_sharded()) {
      batch.remove(entry_);
    }
    for (const std::filesystem::path& relative : sides_.copied) {
      inside.require_writable(relative);
      batch.add(target_ / relative, mapped_file(from_.parent_path() / relative).bytes());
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
  [[nodiscard]] std::filesystem::path folder() const {
    return entry_.has_parent_path() ? entry_.parent_path() : ".";
  }
  [[nodiscard]] bool is_in_source_folder() const { return in_place_; }
  [[nodiscard]] const side_files& sides() const { return sides_; }

 private:
  void find_side_files(const std::set<std::filesystem::path>& own) {
    const std::filesystem::path from = from_.parent_path();
    const model_bounds bounds(from_);
    std::error_code code;
    for (std::filesystem::recursive_directory_iterator entry(from, code), end;
         !code && entry != end; entry.increment(code)) {
      const std::filesystem::path relative = entry->path().lexically_relative(from);
      std::error_code dangling;
      const bool is_file = entry->is_regular_file(dangling);
      if (relative.filename().string().starts_with('.') ||
          (!is_file && is_same_file(*entry, target_))) {
        entry.disable_recursion_pending();
        continue;
      }
      if (entry->is_directory(dangling) && !entry->is_symlink(dangling)) {
        raise_if(settle_folder(*entry));
      }
      if (own.contains(relative)) {
        continue;
      }
      const bool has_weights = is_file && is_named_as_weights(relative);
      if ((is_file && is_named_as_export(relative)) ||
          (has_weights && !relative.has_parent_path())) {
        sides_.other_weights.push_back(relative);
      } else if (is_file && (in_place_ || bounds.may_read(relative))) {
        if (!in_place_) {
          sides_.copied.push_back(relative);
        }
        if (has_weights && !is_index_name(relative)) {
          sides_.weights_in_subfolders.push_back(relative);
        }
      } else if (!in_place_ && entry->is_symlink(dangling)) {
        sides_.skipped_links.push_back(relative);
      }
    }
    if (code) {
      fail_on_file("read", from, code.value());
    }
    for (auto* list : {&sides_.copied, &sides_.other_weights, &sides_.weights_in_subfolders,
                       &sides_.skipped_links}) {
      std::sort(list->begin(), list->end());
    }
  }

  const io::safetensors_model* source_;
  std::filesystem::path target_;
  std::filesystem::path from_;
  std::filesystem::path entry_;
  bool in_place_ = false;
  side_files sides_;
};

}  // namespace SECATEUR_NAMESPACE::detail
