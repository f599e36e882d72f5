#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "secateur/io/file_batch.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// Holds bytes on the disk of a target until their place in it is known. The file has no name, so
/// nothing is left of it however the program ends.
class spool_file {
 public:
  /// The target's folder must exist.
  explicit spool_file(const std::filesystem::path& target) : target_(target) {
    const std::filesystem::path folder = directory_entry_of(target).parent_path();
    handle_ = open_unnamed(AT_FDCWD, folder.c_str());
    if (handle_.get() < 0) {
      const descriptor outer = reach_folder(AT_FDCWD, folder.c_str());
      staging_folder brief;
      if (brief.make_in(outer.get())) {
        handle_ = descriptor(::openat(brief.get(), "spool", O_RDWR | O_CREAT | O_CLOEXEC, 0600));
      }
      if (handle_.get() < 0) {
        fail_on_file("write", target);
      }
    }
  }

  /// Returns the offset of the bytes.
  std::uint64_t append(std::span<const std::byte> bytes) {
    const std::uint64_t first = size_;
    while (!bytes.empty()) {
      const std::size_t done = write_some(handle_, size_, bytes, target_);
      size_ += done;
      bytes = bytes.subspan(done);
    }
    return first;
  }

  /// Calls `take(bytes)` for one piece after another.
  template <class Take>
  void read(std::uint64_t offset, std::uint64_t count, const Take& take) const {
    std::vector<std::byte> piece(std::min<std::uint64_t>(count, 1U << 20U));
    while (count > 0) {
      const ssize_t got =
          ::pread(handle_.get(), piece.data(), std::min<std::uint64_t>(count, piece.size()),
                  static_cast<off_t>(offset));
      if (got == 0 || (got < 0 && errno != EINTR)) {
        fail_on_file("write", target_, got == 0 ? EIO : errno);
      }
      const auto done = static_cast<std::size_t>(std::max<ssize_t>(got, 0));
      take(std::span(piece).first(done));
      offset += done;
      count -= done;
    }
  }

 private:
  std::filesystem::path target_;
  descriptor handle_;
  std::uint64_t size_ = 0;
};

}  // namespace SECATEUR_NAMESPACE::detail
