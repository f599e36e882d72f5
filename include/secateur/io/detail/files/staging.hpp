#pragma once

#include <dirent.h>
#include <sys/file.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <random>
#include <string>
#include <string_view>
#include <utility>

#include "secateur/io/detail/files/mapped_file.hpp"

// Where files wait that are to replace others. A writer has a hidden folder of its own, and locks a
// file in it. The lock ends with the process, which tells what a dead writer left from what a live
// one is writing.

namespace SECATEUR_NAMESPACE::detail {

inline std::string temporary_name() {
  std::random_device random;
  return concat(".secateur-", random(), "-", random(), ".tmp");
}

/// Never through a link.
inline descriptor open_folder(int above, const char* name) {
  return descriptor(::openat(above, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

/// A folder to name files in, which need not be readable.
inline descriptor reach_folder(int above, const char* name, int flags = 0) {
#ifdef O_PATH
  flags |= O_PATH;
#endif
  return descriptor(::openat(above, name, flags | O_DIRECTORY | O_CLOEXEC));
}

/// Some file systems cannot, and that is no failure.
inline void sync_folder(int above, const char* name = ".") {
  if (const descriptor folder = open_folder(above, name); folder.get() >= 0) {
    ::fsync(folder.get());
  }
}

/// A new file that vanishes with its descriptor. None where the system has no such files.
inline descriptor open_unnamed([[maybe_unused]] int above, [[maybe_unused]] const char* folder) {
#ifdef O_TMPFILE
  return descriptor(::openat(above, folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0666));
#else
  return descriptor();
#endif
}

inline bool has_entry(int folder, const char* name) {
  struct stat status{};
  return ::fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0;
}

/// Whether a stranger made the entry in a folder like /tmp. In any other, whoever can make an entry
/// can also replace the files beside it.
inline bool is_planted(int folder, int entry) {
  struct stat above{};
  struct stat own{};
  return ::fstat(folder, &above) != 0 || ::fstat(entry, &own) != 0 ||
         ((above.st_mode & S_ISVTX) != 0 && own.st_uid != ::geteuid());
}

/// Calls `take(name)` for each entry.
template <class Take>
void for_each_entry(int folder, const Take& take) {
  const int copy = ::openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const auto close = [](DIR* open) { ::closedir(open); };
  const std::unique_ptr<DIR, decltype(close)> list(::fdopendir(copy), close);
  if (!list) {
    const descriptor unused(copy);
    return;
  }
  while (const dirent* const entry = ::readdir(list.get())) {
    if (const std::string_view name = entry->d_name; name != "." && name != "..") {
      take(entry->d_name);
    }
  }
}

/// A text with a number in it. It allocates nothing, so that clearing up cannot fail for memory.
class numbered_name {
 public:
  numbered_name(const char* prefix, std::size_t number) {
    std::snprintf(text_.data(), text_.size(), "%s%zu", prefix, number);
  }
  [[nodiscard]] const char* c_str() const { return text_.data(); }

 private:
  std::array<char, 40> text_{};
};

/// Keeps files alive while they lose their names. Freeing a file can take the disk far longer than
/// removing its name, and this lets that wait. Mappings need no descriptors, and nothing allocates.
class held_files {
 public:
  held_files() = default;
  held_files(const held_files&) = delete;
  held_files& operator=(const held_files&) = delete;
  ~held_files() { release(); }

  /// Until this is called, and beyond this many, files are not held.
  void reserve(std::size_t count) {
    if (room_ == 0) {
      void* const pages =
          ::mmap(nullptr, count * page(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      pages_ = static_cast<std::byte*>(pages);
      room_ = pages != MAP_FAILED ? count : 0;
    }
  }

  void hold(int folder, const char* name) {
    if (used_ < room_) {
      const descriptor file(::openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
      if (file.get() < 0) {
        return;
      }
      const bool is_held = ::mmap(pages_ + used_ * page(), page(), PROT_NONE,
                                  MAP_PRIVATE | MAP_FIXED, file.get(), 0) != MAP_FAILED;
      if (is_held) {
        ++used_;
      } else {
        room_ = used_;  // the page may no longer be ours to unmap
      }
    }
  }

  /// One at a time, so that a signal can end the process in between.
  void release() {
    if (room_ > used_) {
      ::munmap(pages_ + used_ * page(), (room_ - used_) * page());
    }
    for (room_ = 0; used_ > 0; --used_) {
      ::munmap(pages_ + (used_ - 1) * page(), page());
    }
  }

 private:
  static std::size_t page() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

  std::byte* pages_ = nullptr;
  std::size_t room_ = 0;
  std::size_t used_ = 0;
};

/// The folder of one writer, who may be this one, a live one or a dead one.
class locked_folder {
 public:
  enum class claim : std::uint8_t { held, taken, no_locks, failed };

  locked_folder() = default;
  locked_folder(int above, const char* name) : folder_(open_folder(above, name)) {}

  /// Negative if there is no such folder.
  [[nodiscard]] int get() const { return folder_.get(); }

  claim try_lock() {
    lock_ = descriptor(
        ::openat(get(), lock_name, O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666));
    if (lock_.get() < 0) {
      return errno == ENOENT ? claim::taken : claim::failed;
    }
    if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
      return errno == EWOULDBLOCK ? claim::taken : claim::no_locks;
    }
    // Whoever held it until now may have removed it.
    struct stat status{};
    const bool is_gone = ::fstat(lock_.get(), &status) != 0 || status.st_nlink == 0;
    return is_gone || !has_entry(get(), lock_name) ? claim::taken : claim::held;
  }

  /// Removes the files in it, and then the folder, which has this name by now.
  void remove(int above, const char* name, held_files* held = nullptr) {
    for_each_entry(get(), [&](const char* entry) {
      if (std::string_view(entry) != lock_name) {
        if (held != nullptr) {
          held->hold(get(), entry);
        }
        ::unlinkat(get(), entry, 0);
      }
    });
    ::unlinkat(get(), lock_name, 0);
    lock_ = descriptor();  // first, since NFS keeps a name for a file that is open
    folder_ = descriptor();
    ::unlinkat(above, name, AT_REMOVEDIR);
  }

 private:
  static constexpr const char* lock_name = "lock";

  descriptor folder_;
  descriptor lock_;
};

/// That of the folder in which a user's writers have theirs. It is fixed, so that finding what the
/// dead left does not take a listing of every file beside the target.
inline std::string staging_area_name() { return concat(".secateur-", ::geteuid(), ".tmp"); }

/// That of a file which needs no journal, for the moment before it is renamed. Its writer locks the
/// file itself, and so saves making a folder.
inline std::string lone_file_name() { return concat(".secateur-", ::geteuid(), ".new"); }

inline void clear_dead_lone_file(int folder) {
  const std::string name = lone_file_name();
  const descriptor file(
      ::openat(folder, name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat locked{};
  struct stat named{};
  if (file.get() >= 0 && ::flock(file.get(), LOCK_EX | LOCK_NB) == 0 &&
      ::fstat(file.get(), &locked) == 0 &&
      ::fstatat(folder, name.c_str(), &named, AT_SYMLINK_NOFOLLOW) == 0 &&
      locked.st_ino == named.st_ino) {
    ::unlinkat(folder, name.c_str(), 0);
  }
}

inline void clear_dead_staging(int folder) {
  clear_dead_lone_file(folder);
  const std::string name = staging_area_name();
  const descriptor area = open_folder(folder, name.c_str());
  if (area.get() < 0 || is_planted(folder, area.get())) {
    return;
  }
  for_each_entry(area.get(), [&](const char* entry) {
    locked_folder other(area.get(), entry);
    if (other.get() >= 0 && other.try_lock() == locked_folder::claim::held) {
      other.remove(area.get(), entry);
    }
  });
  ::unlinkat(folder, name.c_str(), AT_REMOVEDIR);
}

/// This writer's folder inside another, whose descriptor must outlive it.
class staging_folder {
 public:
  staging_folder() = default;
  staging_folder(const staging_folder&) = delete;
  staging_folder& operator=(const staging_folder&) = delete;
  ~staging_folder() { remove(); }

  /// Negative until it is made.
  [[nodiscard]] int get() const { return own_.get(); }

  /// False, with `errno`, if it cannot be made.
  bool make_in(int folder) {
    folder_ = folder;
    area_ = staging_area_name();
    // Another writer may take a folder that is not locked yet for a dead one's, and remove it.
    for (int attempt = 0; get() < 0 && attempt < 100; ++attempt) {
      path_ = concat(area_, "/", temporary_name());
      if (::mkdirat(folder, area_.c_str(), 0777) != 0 && errno != EEXIST) {
        return false;
      }
      const descriptor area = open_folder(folder, area_.c_str());
      if (area.get() < 0 ? errno != ENOENT : is_planted(folder, area.get())) {
        ::unlinkat(folder, area_.c_str(), AT_REMOVEDIR);
        area_ = temporary_name();
      } else if (!try_make() && errno != ENOENT) {
        return false;
      }
    }
    return get() >= 0;
  }

  /// Gives it another name in the outer folder. False, with `errno`, if that is taken.
  bool rename(const char* name) {
    std::string path = name;
    if (::renameat(folder_, path_.c_str(), folder_, name) != 0) {
      return false;
    }
    path_ = std::move(path);
    ::unlinkat(folder_, area_.c_str(), AT_REMOVEDIR);
    return true;
  }

  void remove(held_files* held = nullptr) {
    if (get() >= 0) {
      own_.remove(folder_, path_.c_str(), held);
      ::unlinkat(folder_, area_.c_str(), AT_REMOVEDIR);
    }
  }

  /// Leaves it to a later writer or reader.
  void abandon() { own_ = locked_folder(); }

 private:
  /// `errno` is ENOENT if another writer came between.
  bool try_make() {
    using enum locked_folder::claim;
    const bool is_made = ::mkdirat(folder_, path_.c_str(), 0777) == 0;
    locked_folder made = is_made ? locked_folder(folder_, path_.c_str()) : locked_folder();
    const locked_folder::claim claim = made.get() >= 0 ? made.try_lock() : failed;
    if (claim == held || claim == no_locks) {
      own_ = std::move(made);
      return true;
    }
    const int code = claim == taken ? ENOENT : errno;
    ::unlinkat(folder_, path_.c_str(), AT_REMOVEDIR);
    ::unlinkat(folder_, area_.c_str(), AT_REMOVEDIR);
    errno = code;
    return false;
  }

  int folder_ = -1;
  std::string area_;
  std::string path_;
  locked_folder own_;
};

}  // namespace SECATEUR_NAMESPACE::detail
