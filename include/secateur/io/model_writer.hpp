#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "secateur/io/detail/model_folder/target.hpp"

namespace SECATEUR_NAMESPACE {
namespace io {

/// Writes a model again with new values: the same files, headers and offsets, byte for byte.
///
/// The target is the same kind of thing as the source was opened as (a file, an index or a folder),
/// and may be the source itself. A folder's other files are copied, except hidden ones and weights
/// in other formats. The source and the batch must outlive the writer.
class model_writer {
 public:
  model_writer(file_batch& batch, const safetensors_model& source,
               const std::filesystem::path& target)
      : target_(source, target) {
    target_.begin(batch);
    for (const safetensors_file& file : source.files()) {
      file_batch::file& out = batch.add(target_.path_of(file));
      out.write(0, file.header_bytes());
      for (const stored_tensor& tensor : file.tensors()) {
        const auto offset = static_cast<std::uint64_t>(tensor.bytes.data() - file.bytes().data());
        places_[tensor.name] = {&out, offset, tensor.bytes};
      }
    }
    if (source.is_sharded()) {
      batch.add(target_.entry(), detail::mapped_file(source.entry()).bytes());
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
    return target_.sides().other_weights;
  }

  /// Likewise, the weights in subfolders. They are copied as they are.
  [[nodiscard]] const std::vector<std::filesystem::path>& weights_in_subfolders() const {
    return target_.sides().weights_in_subfolders;
  }

  /// Likewise, the symbolic links that were not copied because they lead to no file, or out of the
  /// model's folder.
  [[nodiscard]] const std::vector<std::filesystem::path>& skipped_links() const {
    return target_.sides().skipped_links;
  }

 private:
  struct place {
    file_batch::file* file = nullptr;
    std::uint64_t offset = 0;
    std::span<const std::byte> old;
    std::size_t done = 0;
  };

  detail::model_target target_;
  std::map<std::string, place, std::less<>> places_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
