#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <filesystem>
#include <random>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "secateur/io/mapped_file.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The path with its folder made absolute and free of links. A link in last place is not followed.
inline std::filesystem::path directory_entry_of(const std::filesystem::path& path) {
  std::error_code code;
  const std::filesystem::path whole = std::filesystem::absolute(path, code);
  const std::filesystem::path folder =
      code ? whole : std::filesystem::weakly_canonical(whole.parent_path(), code);
  if (code) {
    fail_on_file("write", path, code.value());
  }
  return folder / whole.filename();
}

inline std::filesystem::path temporary_name(const std::filesystem::path& target) {
  std::random_device random;
  return target.parent_path() / concat(".secateur-", random(), "-", random(), ".tmp");
}

/// Writes the first of the bytes, and says how many. `name` is for the message.
inline std::size_t write_some(const descriptor& file, std::uint64_t offset,
                              std::span<const std::byte> bytes, const std::filesystem::path& name) {
  const ssize_t written =
      ::pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
  if (written < 0 && errno != EINTR) {
    fail_on_file("write", name);
  }
  return static_cast<std::size_t>(std::max<ssize_t>(written, 0));
}

}  // namespace detail

namespace io {

/// Files that replace their targets together, or not at all. Each is written beside its target
/// under a temporary name. Without `commit`, the destructor removes every trace.
///
/// A target that is a symbolic link is replaced, not written through, so pruning a download cache's
/// snapshot in place cannot damage the files that it links to.
class file_batch {
 public:
  class file {
   public:
    void write(std::uint64_t offset, std::span<const std::byte> bytes) {
      while (!bytes.empty()) {
        const std::size_t done =
            detail::write_some(handle_, offset, bytes.first(std::min(bytes.size(), piece)), name_);
        offset += done;
        bytes = bytes.subspan(done);
        start_writeback(done);
      }
    }

   private:
    friend class file_batch;
    static constexpr std::size_t piece = std::size_t{16} << 20U;

    /// Keeps the disk busy while we compute. Any error comes back from fsync.
    void start_writeback(std::size_t bytes) {
      unsent_ += bytes;
      if (unsent_ >= piece) {
        unsent_ = 0;
#ifdef __linux__
        ::sync_file_range(handle_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
      }
    }

    std::filesystem::path name_;  ///< As the caller gave it, for messages.
    std::filesystem::path target_;
    std::filesystem::path staged_;
    std::filesystem::path backup_;
    detail::descriptor handle_;
    std::size_t unsent_ = 0;
    bool replaces_ = false;
  };

  file_batch() = default;
  file_batch(const file_batch&) = delete;
  file_batch& operator=(const file_batch&) = delete;
  ~file_batch() {
    for (const file& one : files_) {
      ::unlink(one.staged_.c_str());
      ::unlink(one.backup_.c_str());
    }
    std::for_each(new_folders_.rbegin(), new_folders_.rend(),
                  [](const std::filesystem::path& folder) { ::rmdir(folder.c_str()); });
  }

  /// Starts a file, and makes any missing folder above it. The reference lasts as long as the
  /// batch.
  file& add(const std::filesystem::path& target) {
    const std::filesystem::path entry = detail::directory_entry_of(target);
    struct stat old{};
    const bool exists = ::stat(entry.c_str(), &old) == 0;
    if (!entry.has_filename() || (exists && !S_ISREG(old.st_mode))) {
      detail::fail("cannot write ", target.string(), ": it is not a regular file");
    }
    if (!targets_.insert(entry).second) {
      detail::fail("cannot write ", target.string(), " twice: give each output its own name");
    }
    make_folder(entry.parent_path());
    file& one = files_.emplace_back();
    one.name_ = target;
    one.target_ = entry;
    one.replaces_ = exists;
    std::filesystem::path staged = detail::temporary_name(entry);
    one.handle_ =
        detail::descriptor(::open(staged.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (one.handle_.get() < 0) {
      detail::fail_on_file("write", target);
    }
    one.staged_ = std::move(staged);
    if (exists) {
      ::fchmod(one.handle_.get(), old.st_mode & 0777U);  // some file systems have no modes
    }
    return one;
  }

  /// Adds a file with all its content.
  void add(const std::filesystem::path& target, std::span<const std::byte> content) {
    file& one = add(target);
    one.write(0, content);
    finish(one);
  }

  /// Makes every file durable, then renames each over its target. If a rename fails, those before
  /// it are undone. Each file is replaced atomically; a power cut can fall between two of them.
  void commit() {
    std::set<std::filesystem::path> folders;
    for (file& one : files_) {
      finish(one);
      folders.insert(one.target_.parent_path());
      if (one.replaces_ && files_.size() > 1) {
        one.backup_ = detail::temporary_name(one.target_);
        ::linkat(AT_FDCWD, one.target_.c_str(), AT_FDCWD, one.backup_.c_str(), 0);
      }
    }
    for (const std::filesystem::path& folder : new_folders_) {
      folders.insert(folder.parent_path());
    }
    for (auto one = files_.begin(); one != files_.end(); ++one) {
      if (std::rename(one->staged_.c_str(), one->target_.c_str()) != 0) {
        const int code = errno;
        std::for_each(files_.begin(), one, undo);
        detail::fail_on_file("replace", one->name_, code);
      }
    }
    new_folders_.clear();
    for (const std::filesystem::path& folder : folders) {
      // The files are in place by now, so a folder that cannot be synced is no failure.
      const detail::descriptor handle(::open(folder.c_str(), O_RDONLY | O_CLOEXEC));
      if (handle.get() >= 0) {
        ::fsync(handle.get());
      }
    }
  }

 private:
  static void finish(file& one) {
    if (one.handle_.get() >= 0 && ::fsync(one.handle_.get()) != 0) {
      detail::fail_on_file("write", one.name_);
    }
    one.handle_ = detail::descriptor();
  }

  static void undo(const file& one) {
    if (one.replaces_) {
      std::rename(one.backup_.c_str(), one.target_.c_str());
    } else {
      ::unlink(one.target_.c_str());
    }
  }

  void make_folder(const std::filesystem::path& folder) {
    std::filesystem::path so_far;
    for (const std::filesystem::path& part : folder) {
      so_far /= part;
      if (::access(so_far.c_str(), F_OK) != 0) {
        new_folders_.push_back(so_far);  // first, so that no failure leaves the folder unlisted
        if (::mkdir(so_far.c_str(), 0777) != 0) {
          const int code = errno;
          new_folders_.pop_back();
          detail::fail_on_file("create", so_far, code);
        }
      }
    }
  }

  std::deque<file> files_;
  std::set<std::filesystem::path> targets_;
  std::vector<std::filesystem::path> new_folders_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
