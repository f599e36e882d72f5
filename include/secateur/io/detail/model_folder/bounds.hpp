#pragma once

#include <algorithm>
#include <filesystem>
#include <system_error>
#include <vector>

#include "secateur/io/detail/files/mapped_file.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// Whether a name from an index is that of something in the folder, and not hidden there. The path
/// is normal, so any ".." comes first.
inline bool is_plain_relative(const std::filesystem::path& path) {
  const auto is_hidden = [](const std::filesystem::path& part) {
    return part.native().starts_with('.');
  };
  return !path.empty() && path.is_relative() && std::none_of(path.begin(), path.end(), is_hidden);
}

/// Where the files of a model may be. Links can lead out of its folder only as those of a download
/// cache do: each for one file, and to where the model's own link leads or into a "blobs" folder
/// beside or above it. Paths are relative to the folder, and have no "..".
class model_bounds {
 public:
  /// `entry` is the model's index, or its only file. It need not exist.
  explicit model_bounds(const std::filesystem::path& entry)
      : folder_(resolved(entry.has_parent_path() ? entry.parent_path() : ".")),
        stores_{folder_, resolved(folder_ / entry.filename()).parent_path()} {
    for (auto above = folder_; above.has_relative_path();) {
      above = above.parent_path();
      stores_.push_back(above / "blobs");
    }
  }

  [[nodiscard]] bool may_read(const std::filesystem::path& relative) const {
    const std::filesystem::path real = resolved(folder_ / relative);
    const auto holds = [&](const std::filesystem::path& store) { return is_within(store, real); };
    return has_parent_inside(relative) && std::any_of(stores_.begin(), stores_.end(), holds);
  }

  void require_readable(const std::filesystem::path& relative) const {
    if (!may_read(relative)) {
      fail("cannot read ", (folder_ / relative).string(),
           ": it must be a file inside the model's folder, but a link leads out of it; if you "
           "trust the link, copy the folder with cp -rL");
    }
  }

  /// A link in last place does not matter, since writing replaces it.
  void require_writable(const std::filesystem::path& relative) const {
    if (!has_parent_inside(relative)) {
      fail("cannot write ", (folder_ / relative).string(), ": a link leads out of the folder");
    }
  }

 private:
  [[nodiscard]] bool has_parent_inside(const std::filesystem::path& relative) const {
    return is_within(folder_, resolved((folder_ / relative).parent_path()));
  }

  static bool is_within(const std::filesystem::path& folder, const std::filesystem::path& path) {
    return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
           folder.end();
  }

  static std::filesystem::path resolved(const std::filesystem::path& path) {
    std::error_code code;
    std::filesystem::path real = std::filesystem::absolute(path, code);
    if (!code) {
      real = std::filesystem::weakly_canonical(real, code);
    }
    if (code) {
      fail_on_file("reach", path, code.value());
    }
    return real.has_filename() ? real : real.parent_path();
  }

  std::filesystem::path folder_;
  std::vector<std::filesystem::path> stores_;
};

}  // namespace SECATEUR_NAMESPACE::detail
