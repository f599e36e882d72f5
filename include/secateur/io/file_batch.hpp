#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "secateur/io/detail/files/folder_update.hpp"

namespace SECATEUR_NAMESPACE::io {

/// Files that replace their targets together, or not at all. Without `commit`, the destructor
/// removes every trace. If the process dies instead, the next reader or writer in the folder undoes
/// a commit that was under way, and the next writer clears away the rest.
///
/// A target that is a symbolic link is replaced, not written through, so pruning a download cache's
/// snapshot in place cannot damage the files that it links to.
class file_batch {
 public:
  /// One new file of the batch. Its target does not change until `commit`.
  class file {
   public:
    void write(std::uint64_t offset, std::span<const std::byte> bytes) {
      batch_->reopen(*this);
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

    /// Keeps the disk busy while we compute. It also keeps it within a few pieces of us, since no
    /// signal ends a process that waits in fsync.
    void start_writeback(std::size_t bytes) {
      unsent_ += bytes;
      if (unsent_ >= piece) {
        unsent_ = 0;
        send(++pieces_ % 4 == 0);
      }
    }

    /// Starts to write to the disk what is not there yet, perhaps after waiting for the rest.
    void send([[maybe_unused]] bool waits) const {
#ifdef __linux__
      const unsigned flags = SYNC_FILE_RANGE_WRITE | (waits ? SYNC_FILE_RANGE_WAIT_BEFORE : 0U);
      // An error that this reports does not come back from fsync.
      if (::sync_file_range(handle_.get(), 0, 0, flags) != 0 &&
          (errno == EIO || errno == ENOSPC || errno == EDQUOT)) {
        detail::fail_on_file("write", name_);
      }
#endif
    }

    file_batch* batch_ = nullptr;
    std::filesystem::path name_;  ///< As the caller gave it, for messages.
    std::filesystem::path target_;
    detail::folder_update* home_ = nullptr;
    std::size_t step_ = 0;
    detail::descriptor handle_;  ///< None while other files need the descriptors.
    std::optional<mode_t> old_mode_;
    std::size_t unsent_ = 0;
    std::size_t pieces_ = 0;
    bool is_named_ = false;
    bool removes_ = false;
    bool follows_removal_ = false;
  };

  file_batch() = default;
  file_batch(const file_batch&) = delete;
  file_batch& operator=(const file_batch&) = delete;
  ~file_batch() { cancel(); }

  /// Starts a file, and makes any missing folder above it. The reference lasts as long as the
  /// batch. Any number of files take at most a quarter of the process's descriptors.
  file& add(const std::filesystem::path& target) {
    const std::filesystem::path entry = detail::directory_entry_of(target);
    if (added_.contains(entry)) {
      detail::fail("cannot write ", target.string(), " twice: give each output its own name");
    }
    make_room();
    const std::unique_lock lock = unless_cancelled();
    file& one = start(target, entry, false);
    added_.insert(entry);
    one.follows_removal_ = removed_.contains(entry);
    one.handle_ = detail::open_unnamed(AT_FDCWD, entry.parent_path().c_str());
    if (one.handle_.get() < 0 || ::access(link_to(one).c_str(), F_OK) != 0) {
      has_only_unnamed_ = false;
      open_staged(one, O_CREAT | O_EXCL);
    }
    open_.push_back(&one);
    if (one.old_mode_) {
      ::fchmod(one.handle_.get(), *one.old_mode_ | 0600U);  // some file systems have no modes
    }
    return one;
  }

  /// Adds a file with all its content.
  void add(const std::filesystem::path& target, std::span<const std::byte> content) {
    add(target).write(0, content);
  }

  /// Removes a file, if it is there, before those that are added later are put in place. Removing
  /// an index first and adding it last keeps every loader from shards that are half replaced.
  void remove(const std::filesystem::path& target) {
    const std::filesystem::path entry = detail::directory_entry_of(target);
    if (detail::has_entry(AT_FDCWD, entry.c_str()) && !added_.contains(entry) &&
        !removed_.contains(entry)) {
      const std::unique_lock lock = unless_cancelled();
      start(target, entry, true);
      removed_.insert(entry);
    }
  }

  /// Whether `remove` was called for a file that is there.
  [[nodiscard]] bool removes(const std::filesystem::path& target) const {
    return removed_.contains(detail::directory_entry_of(target));
  }

  /// After a crash, the files of one folder are all old or all new. This extends that to the files
  /// that are added later in the folders below this one.
  void keep_together(const std::filesystem::path& folder) {
    roots_.push_back(detail::directory_entry_of(folder / "").parent_path());
  }

  /// Makes every file durable, then renames each over its target. If a rename fails, those before
  /// it are undone.
  void commit() {
    send_all();
    std::set<std::filesystem::path> folders;
    for (file& one : files_) {
      one.home_->record(one.step_, one.removes_ ? 0 : finish(one), one.follows_removal_);
      folders.insert(one.target_.parent_path());
    }
    open_.clear();
    for (const std::filesystem::path& folder : new_folders_.paths()) {
      folders.insert(folder.parent_path());
    }
    // One rename is atomic as it is. Journals begin in the order of their paths, so that two
    // batches cannot wait for each other.
    if (files_.size() > 1 || !removed_.empty()) {
      for (auto& [folder, home] : homes_) {
        begin(home);
      }
    }
    replace_targets(folders);
    held_.release();
  }

  /// Removes every trace now; later calls that would leave one fail. Another thread may call it at
  /// any time, as on a signal. False if the batch has committed, which it may first wait for.
  bool cancel() {
    const std::lock_guard lock(mutex_);
    if (!is_committed_ && !is_cancelled_) {
      discarding()(this);
    }
    is_cancelled_ = true;
    return !is_committed_;
  }

 private:
  struct discarding {
    void operator()(file_batch* batch) const {
      // A file system that needs a name for every open file, as NFS does, would keep the folder.
      if (batch->has_only_unnamed_ && batch->files_.size() > 1) {
        batch->held_.reserve(2 * batch->files_.size());
      }
      for (auto& [folder, home] : batch->homes_) {
        home.discard(&batch->held_);
      }
      batch->new_folders_.remove();
    }
  };

  /// To be held by whatever makes or moves a name.
  std::unique_lock<std::mutex> unless_cancelled() {
    std::unique_lock lock(mutex_);
    if (is_cancelled_) {
      detail::fail("the batch of files was cancelled");
    }
    return lock;
  }

  file& start(const std::filesystem::path& target, const std::filesystem::path& entry,
              bool removes) {
    struct stat old{};
    const bool exists = ::stat(entry.c_str(), &old) == 0;
    if (!entry.has_filename() || (exists && !S_ISREG(old.st_mode))) {
      detail::fail("cannot write ", target.string(), ": it is not a regular file");
    }
    if (!exists && errno == ENAMETOOLONG) {
      detail::fail_on_file("write", target);
    }
    new_folders_.make(entry.parent_path());
    const std::filesystem::path folder = home_of(entry);
    file one;
    one.batch_ = this;
    one.name_ = target;
    one.target_ = entry;
    one.old_mode_ = exists ? std::optional<mode_t>(old.st_mode & 0777U) : std::nullopt;
    one.removes_ = removes;
    one.home_ = &homes_.try_emplace(folder, folder, target).first->second;
    one.step_ = one.home_->add_step(entry, target, removes);
    return files_.emplace_back(std::move(one));
  }

  /// The folder whose journal covers a file.
  [[nodiscard]] std::filesystem::path home_of(const std::filesystem::path& entry) const {
    for (const std::filesystem::path& root : roots_) {
      struct stat outer{};
      struct stat inner{};
      if (detail::journal_step::may_name(entry.lexically_relative(root).native()) &&
          ::stat(root.c_str(), &outer) == 0 && ::stat(entry.parent_path().c_str(), &inner) == 0 &&
          outer.st_dev == inner.st_dev) {
        return root;
      }
    }
    return entry.parent_path();
  }

  static detail::numbered_name link_to(const file& one) {
    return {"/proc/self/fd/", static_cast<std::size_t>(one.handle_.get())};
  }

  static void open_staged(file& one, int flags) {
    const int folder = one.home_->staging();
    const int number = ::openat(folder, detail::new_file_name(one.step_).c_str(),
                                flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (number < 0) {
      detail::fail_on_file("write", one.name_);
    }
    one.handle_ = detail::descriptor(number);
    one.is_named_ = true;
  }

  void give_name(file& one) {
    const std::unique_lock lock = unless_cancelled();
    if (!one.is_named_ &&
        ::linkat(AT_FDCWD, link_to(one).c_str(), one.home_->staging(),
                 detail::new_file_name(one.step_).c_str(), AT_SYMLINK_FOLLOW) != 0) {
      detail::fail_on_file("write", one.name_);
    }
    one.is_named_ = true;
  }

  /// Closes a file, which needs a name from then on.
  void put_aside(file& one) {
    give_name(one);
    if (!one.handle_.close()) {
      detail::fail_on_file("write", one.name_);
    }
  }

  void make_room() {
    rlimit limit{};
    const rlim_t most = ::getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur / 4 : 0;
    for (; open_.size() >= std::clamp<rlim_t>(most, 1, 4096); open_.pop_front()) {
      put_aside(*open_.front());
    }
  }

  void open_again(file& one) {
    const std::unique_lock lock = unless_cancelled();
    open_staged(one, 0);
  }

  void reopen(file& one) {
    if (one.handle_.get() < 0) {
      make_room();
      open_again(one);
      open_.push_back(&one);
    }
  }

  /// Sends all files to the disk at once, so that their fsyncs find little left to do. The long
  /// wait comes while they have no names, and a kill during it leaves nothing.
  void send_all() {
    for (file& one : files_) {
      if (one.handle_.get() >= 0) {
        one.send(false);
      } else if (!one.removes_) {
        open_again(one);
        one.send(false);
        put_aside(one);
      }
    }
    for (const file* one : open_) {
      one->send(true);
    }
    for (file* one : open_) {
      if (files_.size() == 1 && !one->is_named_) {
        const std::unique_lock lock = unless_cancelled();
        one->is_named_ = one->home_->try_name_alone(one->handle_, link_to(*one).c_str());
      }
      give_name(*one);
    }
  }

  /// Makes a file durable and closes it. Returns its hash.
  std::uint64_t finish(file& one) {
    if (one.handle_.get() < 0) {
      open_again(one);
    }
    if (one.old_mode_ && (*one.old_mode_ & 0600U) != 0600U) {
      ::fchmod(one.handle_.get(), *one.old_mode_);
    }
    const std::optional<std::uint64_t> hash =
        ::fsync(one.handle_.get()) == 0 ? detail::sample_hash(one.handle_) : std::nullopt;
    if (!hash || !one.handle_.close()) {
      detail::fail_on_file("write", one.name_);
    }
    return *hash;
  }

  void replace_targets(const std::set<std::filesystem::path>& folders) {
    const std::unique_lock lock = unless_cancelled();
    // Whatever fails from here on, the old files are back before the caller hears of it.
    const std::unique_ptr<file_batch, discarding> at_the_end(this);
    for (auto& [folder, home] : homes_) {
      home.take_steps();
    }
    for (const std::filesystem::path& folder : folders) {
      detail::sync_folder(AT_FDCWD, folder.c_str());
    }
    // That of the first file last, since until then running the job again gives the same result.
    for (auto& [folder, home] : homes_) {
      if (&home != files_.front().home_) {
        home.close();
      }
    }
    if (!files_.empty()) {
      files_.front().home_->close();
    }
    new_folders_.keep();
    is_committed_ = true;
  }

  void begin(detail::folder_update& home) {
    const auto patience = std::chrono::steady_clock::now() + std::chrono::seconds(30);
    for (bool is_first = true;; is_first = false) {
      detail::raise_if(detail::settle_folder(home.path()));
      std::unique_lock lock = unless_cancelled();
      if (is_first) {
        home.write_list();
      }
      if (home.try_begin()) {
        return;
      }
      lock.unlock();
      if (std::chrono::steady_clock::now() > patience) {
        detail::fail_on_file("create", home.path() / detail::journal_name, EEXIST);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }

  std::mutex mutex_;
  std::map<std::filesystem::path, detail::folder_update> homes_;
  std::deque<file> files_;
  std::deque<file*> open_;  ///< Oldest first.
  std::set<std::filesystem::path> added_;
  std::set<std::filesystem::path> removed_;
  std::vector<std::filesystem::path> roots_;
  detail::new_folders new_folders_;
  detail::held_files held_;
  bool has_only_unnamed_ = true;
  bool is_cancelled_ = false;
  bool is_committed_ = false;
};

}  // namespace SECATEUR_NAMESPACE::io
