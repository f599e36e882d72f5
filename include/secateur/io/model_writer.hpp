#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "secateur/io/file_batch.hpp"
#include "secateur/io/safetensors_model.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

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

}  // namespace detail

namespace io {

/// Writes a model again with new values: the same files, headers and offsets, byte for byte.
///
/// The target is the same kind of thing as the source was opened as (a file, an index or a folder),
/// and may be the source itself. A folder's other files are copied, except hidden ones and weights
/// in other formats. The source and the batch must outlive the writer.
class model_writer {
 public:
  model_writer(file_batch& batch, const safetensors_model& source,
               const std::filesystem::path& target) {
    const std::filesystem::path from = detail::directory_entry_of(source.entry());
    const std::filesystem::path to = source.is_folder() ? target / from.filename() : target;
    const bool same_folder =
        detail::is_same_file(from.parent_path(), detail::directory_entry_of(to).parent_path());
    require_same_kind(source, target, to, same_folder);

    std::vector<std::filesystem::path> written{from.filename()};
    for (const safetensors_file& file : source.files()) {
      const auto relative = file.path().lexically_relative(source.entry().parent_path());
      written.push_back(relative);
      file_batch::file& out = batch.add(source.is_sharded() ? to.parent_path() / relative : to);
      out.write(0, file.header_bytes());
      for (const stored_tensor& tensor : file.tensors()) {
        const auto offset = static_cast<std::uint64_t>(tensor.bytes.data() - file.bytes().data());
        places_[tensor.name] = {&out, offset, tensor.bytes};
      }
    }
    if (source.is_sharded() && !same_folder) {
      batch.add(to, detail::mapped_file(from).bytes());
    }
    if (source.is_folder()) {
      copy_companions(batch, from.parent_path(), target, written, same_folder);
    }
  }

  /// Gives the next bytes of a tensor. Each tensor gets all its bytes, in order, or none.
  void append(std::string_view name, std::span<const std::byte> bytes) {
    const auto found = places_.find(name);
    if (found == places_.end() || bytes.size() > found->second.old.size() - found->second.done) {
      detail::fail("the model has no tensor \"", name, "\" with room for ", bytes.size(),
                   " more bytes");
    }
    place& at = found->second;
    at.file->write(at.offset + at.done, bytes);
    at.done += bytes.size();
  }

  /// Copies each tensor that was given no bytes. Call it before the batch commits.
  void finish() {
    for (auto& [name, at] : places_) {
      if (at.done == 0) {
        append(name, at.old);
      } else if (at.done < at.old.size()) {
        detail::fail("tensor \"", name, "\" was given ", at.done, " of its ", at.old.size(),
                     " bytes");
      }
    }
  }

  /// The files of a folder, relative to it, that hold the old weights in another form. They are
  /// neither copied nor changed.
  [[nodiscard]] const std::vector<std::filesystem::path>& other_weights() const {
    return other_weights_;
  }

  /// Likewise, the symbolic links that were not copied because they lead to no file.
  [[nodiscard]] const std::vector<std::filesystem::path>& skipped_links() const {
    return skipped_links_;
  }

 private:
  struct place {
    file_batch::file* file = nullptr;
    std::uint64_t offset = 0;
    std::span<const std::byte> old;
    std::size_t done = 0;
  };

  static void require_same_kind(const safetensors_model& source,
                                const std::filesystem::path& target,
                                const std::filesystem::path& entry, bool same_folder) {
    std::error_code missing;
    const std::filesystem::file_status status = std::filesystem::status(target, missing);
    const bool is_folder = std::filesystem::is_directory(status) || !target.has_filename();
    const bool named_as_file =
        target.extension() == ".safetensors" || detail::is_index_name(target);
    const bool fits = source.is_folder()
                          ? is_folder || (!std::filesystem::exists(status) && !named_as_file)
                          : !is_folder && detail::is_index_name(target) == source.is_sharded();
    if (!fits) {
      detail::fail("cannot write ", target.string(), ": like the input, the output must be ",
                   source.is_folder()    ? "a folder"
                   : source.is_sharded() ? "a shard index (.json)"
                                         : "a safetensors file");
    }
    if (source.is_sharded() && same_folder && entry.filename() != source.entry().filename()) {
      detail::fail("cannot write ", target.string(),
                   ": its shards would replace those of the input; choose another folder");
    }
    for (const char* usual : detail::usual_model_names) {
      if (!source.is_folder() || entry.filename() == usual) {
        break;
      }
      if (std::filesystem::exists(target / usual, missing)) {
        detail::fail("cannot write ", target.string(), ": it holds another model's ", usual,
                     ", which loaders would read instead");
      }
    }
  }

  void copy_companions(file_batch& batch, const std::filesystem::path& from,
                       const std::filesystem::path& to,
                       const std::vector<std::filesystem::path>& written, bool in_place) {
    std::error_code code;
    std::vector<std::filesystem::path> companions;
    for (std::filesystem::recursive_directory_iterator entry(from, code), end;
         !code && entry != end; entry.increment(code)) {
      const std::filesystem::path relative = entry->path().lexically_relative(from);
      std::error_code dangling;
      if (relative.filename().string().starts_with('.') || detail::is_same_file(*entry, to)) {
        entry.disable_recursion_pending();
      } else if (entry->is_symlink(dangling) && !entry->is_regular_file(dangling) && !in_place) {
        skipped_links_.push_back(relative);
      } else if (entry->is_regular_file(dangling) &&
                 std::find(written.begin(), written.end(), relative) == written.end()) {
        (detail::holds_other_weights(relative) ? other_weights_ : companions).push_back(relative);
      }
    }
    if (code) {
      detail::fail_on_file("read", from, code.value());
    }
    std::sort(other_weights_.begin(), other_weights_.end());
    for (const std::filesystem::path& relative : companions) {
      if (!in_place) {
        batch.add(to / relative, detail::mapped_file(from / relative).bytes());
      }
    }
  }

  std::map<std::string, place, std::less<>> places_;
  std::vector<std::filesystem::path> other_weights_;
  std::vector<std::filesystem::path> skipped_links_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
