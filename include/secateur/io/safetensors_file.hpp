#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/io/detail/files/journal.hpp"
#include "secateur/io/detail/files/mapped_file.hpp"
#include "secateur/io/detail/safetensors/header.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The tensor with this name in a range sorted by name, or null.
inline const io::stored_tensor* find_by_name(const std::vector<io::stored_tensor>& tensors,
                                             std::string_view name) {
  const auto found =
      std::partition_point(tensors.begin(), tensors.end(),
                           [&](const io::stored_tensor& one) { return one.name < name; });
  return found != tensors.end() && found->name == name ? &*found : nullptr;
}

}  // namespace detail

namespace io {

/// One safetensors file, checked and memory-mapped. Its tensors' bytes stay valid while it, or a
/// copy of it, lives. If it is one of several that a killed `file_batch` was replacing, opening it
/// first puts the old ones back.
class safetensors_file {
 public:
  explicit safetensors_file(const std::filesystem::path& path)
      : safetensors_file(try_open(path).value()) {}

  /// The content of a file, from memory. Messages call it `name`.
  static safetensors_file from_bytes(std::string content, const std::string& name = "the data") {
    return try_from_bytes(std::move(content), name).value();
  }

  /// As the constructor, but a bad or missing file gives its error back and raises nothing.
  static result<safetensors_file> try_open(const std::filesystem::path& path) {
    if (const detail::problem found =
            detail::settle_folder(path.parent_path(), path.filename().native())) {
      return *found;
    }
    detail::header_totals totals;
    return read(path, detail::mapped_file::try_open(path), totals);
  }

  /// Likewise for `from_bytes`.
  static result<safetensors_file> try_from_bytes(std::string content,
                                                 const std::string& name = "the data") {
    detail::header_totals totals;
    return read(name, detail::mapped_file(std::make_shared<std::string>(std::move(content))),
                totals);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// In name order.
  [[nodiscard]] const std::vector<stored_tensor>& tensors() const { return content_.tensors; }
  /// Null if there is none of that name.
  [[nodiscard]] const stored_tensor* find(std::string_view name) const {
    return detail::find_by_name(tensors(), name);
  }
  [[nodiscard]] const io::metadata& metadata() const { return content_.metadata; }
  /// The whole file.
  [[nodiscard]] std::span<const std::byte> bytes() const { return file_.bytes(); }
  /// All that comes before the data: the length of the header, and the header.
  [[nodiscard]] std::span<const std::byte> header_bytes() const {
    return bytes().first(content_.data_start);
  }

 private:
  friend class safetensors_model;

  safetensors_file(std::filesystem::path path, detail::mapped_file file,
                   detail::safetensors_content content)
      : path_(std::move(path)), file_(std::move(file)), content_(std::move(content)) {}

  static result<safetensors_file> read(const std::filesystem::path& path,
                                       result<detail::mapped_file> file,
                                       detail::header_totals& totals) {
    if (!file) {
      return file.error();
    }
    auto content = detail::header_reader::read(path.string(), file->text(), totals);
    if (!content) {
      return content.error();
    }
    return safetensors_file(path, std::move(file).value(), std::move(content).value());
  }

  std::filesystem::path path_;
  detail::mapped_file file_;
  detail::safetensors_content content_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
