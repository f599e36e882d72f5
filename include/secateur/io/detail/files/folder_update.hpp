#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "secateur/io/detail/files/journal.hpp"

namespace SECATEUR_NAMESPACE::detail {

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

/// The folders that a batch had to make.
class new_folders {
 public:
  /// Makes a folder, and any missing one above it.
  void make(const std::filesystem::path& folder) {
    std::filesystem::path so_far;
    for (const std::filesystem::path& part : folder) {
      so_far /= part;
      if (::access(so_far.c_str(), F_OK) != 0) {
        made_.push_back(so_far);  // first, so that no failure leaves the folder unlisted
        if (::mkdir(so_far.c_str(), 0777) != 0) {
          const int code = errno;
          made_.pop_back();
          if (code != EEXIST) {  // as when another rank is a moment ahead
            fail_on_file("create", so_far, code);
          }
        }
      }
    }
  }

  [[nodiscard]] const std::vector<std::filesystem::path>& paths() const { return made_; }
  void keep() { made_.clear(); }

  /// Those that are empty.
  void remove() {
    for (; !made_.empty(); made_.pop_back()) {
      ::rmdir(made_.back().c_str());
    }
  }

 private:
  std::vector<std::filesystem::path> made_;
};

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

/// The steps that one batch takes in one folder and those below it, under one journal. Unless it
/// is closed, its destructor undoes them.
class folder_update {
 public:
  /// It first undoes and clears away what dead writers left there. `name` is for messages.
  folder_update(std::filesystem::path folder, std::filesystem::path name)
      : path_(std::move(folder)),
        name_(std::move(name)),
        folder_(reach_folder(AT_FDCWD, path_.c_str())) {
    if (folder_.get() < 0) {
      fail_on_file("write", name_);
    }
    // A journal that stays matters only to a batch that needs its own, and `begin` reports it.
    static_cast<void>(settle_folder(path_, name_.filename().native()));
    clear_dead_staging(folder_.get());
  }
  folder_update(const folder_update&) = delete;
  folder_update& operator=(const folder_update&) = delete;
  ~folder_update() { discard(); }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Returns the number of the step. Steps are taken in this order.
  std::size_t add_step(const std::filesystem::path& target, const std::filesystem::path& name,
                       bool removes) {
    steps_.push_back({target.lexically_relative(path_).string(), name, removes});
    return steps_.size() - 1;
  }

  /// The folder in which the new file of each step must be before `begin`.
  int staging() {
    if (staging_.get() < 0 && !staging_.make_in(folder_.get())) {
      fail_on_file("write", name_);
    }
    return staging_.get();
  }

  /// Names the unnamed file of a batch's only step without that folder. False if it cannot now.
  bool try_name_alone(const descriptor& file, const char* link) {
    lone_name_ = lone_file_name();
    descriptor lock(::fcntl(file.get(), F_DUPFD_CLOEXEC, 0));
    if (::flock(lock.get(), LOCK_EX | LOCK_NB) == 0 &&
        ::linkat(AT_FDCWD, link, folder_.get(), lone_name_.c_str(), AT_SYMLINK_FOLLOW) == 0) {
      lone_ = std::move(lock);
    }
    return lone_.get() >= 0;
  }

  /// Notes what a step does, once its new file is whole. Call it for each in order.
  void record(std::size_t number, std::uint64_t hash, bool follows_removal) {
    using enum journal_step::action;
    step& one = steps_[number];
    one.keeps_old = !follows_removal && has_entry(folder_.get(), one.path.c_str());
    const auto does = one.removes ? remove : one.keeps_old ? replace : add;
    list_ += journal_step{does, hash, one.path}.record();
  }

  /// Writes the list durably, so that the steps can be undone from here on.
  void write_list() {
    const descriptor file(
        ::openat(staging(), journal_list_name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (file.get() < 0) {
      fail_on_file("write", name_);
    }
    for (std::size_t done = 0; done < list_.size();) {
      done += write_some(file, done, std::as_bytes(std::span(list_)).subspan(done), name_);
    }
    if (::fsync(file.get()) != 0) {
      fail_on_file("write", name_);
    }
  }

  /// Makes the staging folder the journal. False while another writer has one.
  bool try_begin() {
    is_open_ = staging_.rename(journal_name);
    if (!is_open_ && errno != EEXIST && errno != ENOTEMPTY) {
      fail_on_file("create", path_ / journal_name);
    }
    return is_open_;
  }

  void take_steps() {
    if (lone_.get() >= 0) {
      if (::renameat(folder_.get(), lone_name_.c_str(), folder_.get(), steps_[0].path.c_str()) !=
          0) {
        fail_on_file("replace", steps_[0].name);
      }
      lone_ = descriptor();
      return;
    }
    const int journal = staging_.get();
    // A second name keeps an old file while the new one replaces it atomically.
    for (std::size_t number = 0; is_open_ && number < steps_.size(); ++number) {
      step& one = steps_[number];
      one.is_linked =
          one.keeps_old && !one.removes &&
          ::linkat(folder_.get(), one.path.c_str(), journal, old_file_name(number).c_str(), 0) == 0;
    }
    if (is_open_) {
      ::fsync(journal);
      sync_folder(folder_.get());
    }
    for (std::size_t number = 0; number < steps_.size(); ++number) {
      const step& one = steps_[number];
      const char* const target = one.path.c_str();
      if (is_open_ && one.keeps_old && !one.is_linked) {
        struct stat old{};
        if (::fstatat(folder_.get(), target, &old, AT_SYMLINK_NOFOLLOW) == 0 &&
            S_ISDIR(old.st_mode)) {
          fail_on_file("replace", one.name, EISDIR);
        }
        if (::renameat(folder_.get(), target, journal, old_file_name(number).c_str()) != 0) {
          fail_on_file("replace", one.name);
        }
      }
      if (!one.removes &&
          ::renameat(journal, new_file_name(number).c_str(), folder_.get(), target) != 0) {
        fail_on_file("replace", one.name);
      }
    }
  }

  /// From here on the steps stand.
  void close() {
    if (is_open_ && !close_journal(folder_.get(), staging_.get())) {
      fail_on_file("write", name_);
    }
    is_open_ = false;
  }

  /// Undoes the steps unless they stand, and removes the hidden files. It allocates nothing.
  void discard(held_files* held = nullptr) {
    if (lone_.get() >= 0) {
      ::unlinkat(folder_.get(), lone_name_.c_str(), 0);
      lone_ = descriptor();
    }
    if (std::exchange(is_open_, false) && !undo_steps(folder_.get(), staging_.get(), list_)) {
      staging_.abandon();  // with the only copies of old files
    }
    staging_.remove(held);
  }

 private:
  struct step {
    std::string path;
    std::filesystem::path name;
    bool removes = false;
    bool keeps_old = false;
    bool is_linked = false;
  };

  std::filesystem::path path_;
  std::filesystem::path name_;
  descriptor folder_;
  staging_folder staging_;
  std::vector<step> steps_;
  std::string list_;
  std::string lone_name_;
  descriptor lone_;  ///< Holds the lock while the file has that name.
  bool is_open_ = false;
};

}  // namespace SECATEUR_NAMESPACE::detail
