#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <climits>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "secateur/io/detail/files/staging.hpp"
#include "secateur/io/detail/safetensors/checksum.hpp"
#include "secateur/io/limits.hpp"

// While several files of a folder are replaced, a journal there keeps the old ones and a list of
// the steps. Whoever finds the list of a dead writer undoes the steps. Finishing them instead would
// make a second run of the same job change the weights twice. docs/formats.md gives the layout.

namespace SECATEUR_NAMESPACE::detail {

inline constexpr const char* journal_name = ".secateur-journal";
inline constexpr const char* journal_list_name = "list";

inline numbered_name new_file_name(std::size_t step) { return {"new.", step}; }
inline numbered_name old_file_name(std::size_t step) { return {"old.", step}; }

/// Tells a file from one that was put in its place, also after its folder was copied. It hashes
/// the size and 16 pages. Nothing if the file is not regular or cannot be read.
inline std::optional<std::uint64_t> sample_hash(const descriptor& file) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    return {};
  }
  std::array<std::byte, 4096> page{};
  auto hash = static_cast<std::uint64_t>(status.st_size);
  const off_t stride = std::max<off_t>(std::ssize(page), (status.st_size - std::ssize(page)) / 15);
  for (off_t at = 0; at < status.st_size; at += stride) {
    const ssize_t got = ::pread(file.get(), page.data(), page.size(), at);
    if (got < 0) {
      return {};
    }
    hash = xxh64(std::span(page).first(static_cast<std::size_t>(got)), hash);
  }
  return hash;
}

struct journal_step {
  enum class action : char { add = 'a', replace = 'r', remove = 'd' };

  action does = action::add;
  std::uint64_t hash = 0;  ///< The `sample_hash` of the new file.
  std::string_view path;   ///< From the journal's folder.

  [[nodiscard]] std::string record() const {
    return concat(std::string(1, static_cast<char>(does)), " ", hash, " ", path) + '\0';
  }

  /// Whether the path stays inside the folder, and out of hidden ones such as .git.
  static bool may_name(std::string_view path) {
    for (std::size_t end = path.find('/'); end != std::string_view::npos; end = path.find('/')) {
      if (end == 0 || end > NAME_MAX || path.starts_with('.')) {
        return false;
      }
      path.remove_prefix(end + 1);
    }
    return !path.empty() && path != "." && path != ".." && path.size() <= NAME_MAX;
  }

  /// From a record without its final zero.
  static std::optional<journal_step> parse(std::string_view text) {
    if (!text.starts_with("a ") && !text.starts_with("r ") && !text.starts_with("d ")) {
      return {};
    }
    journal_step step{static_cast<action>(text[0]), 0, {}};
    const char* const end = text.data() + text.size();
    const auto [next, fault] = std::from_chars(text.data() + 2, end, step.hash);
    if (fault != std::errc() || next == end || *next != ' ') {
      return {};
    }
    step.path = {next + 1, end};
    return may_name(step.path) ? std::optional(step) : std::nullopt;
  }
};

/// Calls `take(number, step)` from the last step to the first, while it returns true. False if it
/// does not, or if the list is malformed.
template <class Take>
bool for_each_step_back(std::string_view list, const Take& take) {
  auto number = static_cast<std::size_t>(std::count(list.begin(), list.end(), '\0'));
  while (list.ends_with('\0')) {
    list.remove_suffix(1);
    const std::size_t first = list.rfind('\0') + 1;
    const std::optional<journal_step> step = journal_step::parse(list.substr(first));
    if (!step || !take(--number, *step)) {
      return false;
    }
    list = list.substr(0, first);
  }
  return list.empty();
}

/// Takes one step back, whether it was taken or not, and however often this is interrupted. A file
/// that is not the step's own was put there since, and stays. False, with `errno`, if it fails.
inline bool undo_step(int folder, int journal, std::size_t number, const journal_step& step) {
  using enum journal_step::action;
  descriptor inner;
  std::array<char, NAME_MAX + 1> name{};
  for (std::string_view rest = step.path;; rest.remove_prefix(rest.find('/') + 1)) {
    name[rest.substr(0, rest.find('/')).copy(name.data(), NAME_MAX)] = '\0';
    if (rest.find('/') == std::string_view::npos) {
      break;
    }
    inner = reach_folder(folder, name.data(), O_NOFOLLOW);
    folder = inner.get();
    if (folder < 0) {
      return errno == ENOENT;
    }
  }
  const numbered_name fresh = new_file_name(number);
  const numbered_name old = old_file_name(number);
  const bool was_taken = step.does != remove && !has_entry(journal, fresh.c_str());
  const bool is_there = has_entry(folder, name.data());
  bool is_ours = false;
  if (was_taken && is_there) {
    const descriptor file(
        ::openat(folder, name.data(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    if (file.get() < 0 && errno != ELOOP) {
      return false;
    }
    is_ours = sample_hash(file) == step.hash;
  }
  struct stat kept{};
  bool done = true;
  if (step.does == add && was_taken) {
    // Either way the step counts as not taken from here on, so an old file that comes back to this
    // path with the same content is safe.
    done = (is_ours ? ::renameat(folder, name.data(), journal, fresh.c_str())
                    : descriptor(::openat(journal, fresh.c_str(),
                                          O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666))
                          .get()) >= 0;
  } else if ((is_ours || !is_there) &&
             ::fstatat(journal, old.c_str(), &kept, AT_SYMLINK_NOFOLLOW) == 0 &&
             !S_ISDIR(kept.st_mode)) {
    done = ::renameat(journal, old.c_str(), folder, name.data()) == 0;
  }
  if (done && inner.get() >= 0) {
    sync_folder(folder);
  }
  return done;
}

/// Makes the steps stand as they are now, durably. False, with `errno`, if it fails.
inline bool close_journal(int folder, int journal) {
  sync_folder(folder);
  if (::unlinkat(journal, journal_list_name, 0) != 0) {
    return false;
  }
  ::fsync(journal);
  return true;
}

/// It allocates nothing. False, with `errno`, if it fails; the list then stays.
inline bool undo_steps(int folder, int journal, std::string_view list) {
  return for_each_step_back(list,
                            [&](std::size_t number, const journal_step& step) {
                              return undo_step(folder, journal, number, step);
                            }) &&
         close_journal(folder, journal);
}

/// Sees that no files in the folder are half replaced: it waits for a live writer, and undoes the
/// steps of a dead one. With a `name`, it acts only if that file is among them. It raises nothing.
inline problem settle_folder(const std::filesystem::path& given, std::string_view name = {}) {
  using enum locked_folder::claim;
  const std::filesystem::path folder = given.empty() ? "." : given;
  const std::filesystem::path path = folder / journal_name;
  const auto unfinished = [&](const std::string& cause) {
    return refusal("the files in ", folder.string(), " may be half replaced, and ", path.string(),
                   ", which keeps the old ones, ", cause);
  };
  const auto unusable = [&](int code) {
    return unfinished("cannot be undone: " + std::generic_category().message(code));
  };
  const auto patience = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  for (; has_entry(AT_FDCWD, path.c_str());
       std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
    locked_folder journal(AT_FDCWD, path.c_str());
    if (journal.get() < 0) {
      const bool is_none = errno == ENOENT || errno == ENOTDIR || errno == ELOOP;
      return is_none || !name.empty() ? problem() : unusable(errno);
    }
    const descriptor outer = reach_folder(AT_FDCWD, folder.c_str());
    const bool is_ours = !is_planted(outer.get(), journal.get());
    const locked_folder::claim claim = is_ours ? journal.try_lock() : failed;
    const int lock_error = is_ours ? errno : EPERM;
    struct stat status{};
    if (::fstatat(journal.get(), journal_list_name, &status, AT_SYMLINK_NOFOLLOW) != 0) {
      if (claim == held) {
        journal.remove(outer.get(), journal_name);
      }
      return {};
    }
    const result<mapped_file> list = mapped_file::try_open(path / journal_list_name);
    if (!list && claim != held && claim != failed) {
      continue;  // its writer has just finished
    }
    bool concerns = name.empty();
    const bool is_sound = list && S_ISREG(status.st_mode) &&
                          list->text().size() <= io::max_header_bytes &&
                          for_each_step_back(list->text(), [&](std::size_t, const auto& step) {
                            concerns = concerns || step.path == name;
                            return true;
                          });
    if (!concerns) {
      return {};
    }
    if (!is_sound) {
      return unfinished(
          "is damaged or names a file outside the folder; remove it to use the files as they are");
    }
    // Without locks, only time tells that a writer is dead.
    const bool is_late = std::chrono::steady_clock::now() > patience;
    if (claim == held || (claim == no_locks && is_late)) {
      if (!undo_steps(outer.get(), journal.get(), list->text())) {
        return unusable(errno);
      }
      journal.remove(outer.get(), journal_name);
      return {};
    }
    if (claim == failed) {
      return unusable(lock_error);
    }
    if (is_late) {
      return unfinished("is in use by another process");
    }
  }
  return {};
}

}  // namespace SECATEUR_NAMESPACE::detail
