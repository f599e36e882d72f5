#pragma once

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "secateur/core/config.hpp"

#if defined(__linux__) && !defined(__ANDROID__)
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#endif

// How many threads a process should run, and where.

namespace SECATEUR_NAMESPACE::detail {

inline constexpr int no_core_limit = INT_MAX;

/// Takes the text before the first separator, and the separator, off `rest`.
inline std::string_view take_field(std::string_view& rest, char separator) {
  const std::string_view field = rest.substr(0, rest.find(separator));
  rest.remove_prefix(std::min(rest.size(), field.size() + 1));
  return field;
}

/// 0 unless the text is a whole number above 0, with blanks around it at most.
inline std::int64_t positive_number_in(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\n+")));
  text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  std::int64_t number = 0;
  const auto [end, fault] = std::from_chars(text.data(), text.data() + text.size(), number);
  return fault == std::errc() && end == text.data() + text.size() && number > 0 ? number : 0;
}

/// From the value of OMP_NUM_THREADS, which may be null. A list has one count for each level of
/// nesting, and the first is that of a process.
inline int threads_asked_for(const char* value) {
  std::string_view list = value != nullptr ? value : "";
  const std::int64_t count = positive_number_in(take_field(list, ','));
  return count > 0 && count < no_core_limit ? static_cast<int>(count) : no_core_limit;
}

/// Empty if it cannot be read.
inline std::string system_file(const std::string& path) {
  const auto close = [](std::FILE* open) { std::fclose(open); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "re"), close);
  std::string text;
  char piece[4096];
  for (std::size_t got = sizeof piece; file && got == sizeof piece;) {
    got = std::fread(piece, 1, sizeof piece, file.get());
    text.append(piece, got);
  }
  return text;
}

/// The CPU time that one control group may use, in cores, rounded up.
inline int quota_of_group(const std::string& folder, bool is_version_2) {
  const std::string text = is_version_2 ? system_file(folder + "/cpu.max")
                                        : system_file(folder + "/cpu.cfs_quota_us") + " " +
                                              system_file(folder + "/cpu.cfs_period_us");
  std::string_view rest = text;
  const std::int64_t quota = positive_number_in(take_field(rest, ' '));
  const std::int64_t period = positive_number_in(rest);
  return quota > 0 && period > 0
             ? static_cast<int>(std::min<std::int64_t>((quota - 1) / period + 1, no_core_limit))
             : no_core_limit;
}

/// A path from mountinfo, which spells a blank as "\040".
inline std::string unescaped_path(std::string_view text) {
  std::string path(take_field(text, '\\'));
  while (text.size() >= 3) {
    path += static_cast<char>((text[0] - '0') * 64 + (text[1] - '0') * 8 + (text[2] - '0'));
    text.remove_prefix(3);
    path += take_field(text, '\\');
  }
  return path;
}

/// The least quota of the process's control groups and those above them, in either version. `root`
/// goes before every path.
inline int cgroup_quota(const std::string& root = "") {
  const auto lists_cpu = [](std::string_view list) {
    return std::string(",").append(list).append(",").find(",cpu,") != std::string::npos;
  };
  const std::string groups = system_file(root + "/proc/self/cgroup");
  std::string_view own[2];  // in versions 1 and 2
  for (std::string_view lines = groups; !lines.empty();) {
    std::string_view line = take_field(lines, '\n');
    take_field(line, ':');
    if (const std::string_view list = take_field(line, ':'); list.empty() || lists_cpu(list)) {
      own[list.empty() ? 1 : 0] = line;
    }
  }
  int least = no_core_limit;
  const std::string mounts = system_file(root + "/proc/self/mountinfo");
  for (std::string_view lines = mounts; !lines.empty();) {
    std::string_view line = take_field(lines, '\n');
    const bool is_version_2 = line.find(" - cgroup2 ") != std::string_view::npos;
    if (!is_version_2 && (line.find(" - cgroup ") == std::string_view::npos ||
                          !lists_cpu(line.substr(line.rfind(' ') + 1)))) {
      continue;
    }
    for (int skipped = 0; skipped < 3; ++skipped) {
      take_field(line, ' ');
    }
    // A container's mount shows only the groups from its own down.
    const std::string top = unescaped_path(take_field(line, ' '));
    const std::string folder = root + unescaped_path(take_field(line, ' '));
    std::string group(own[is_version_2 ? 1 : 0]);
    if (group.empty() || group.starts_with("/..") ||
        (top != "/" && !(group + "/").starts_with(top + "/"))) {
      continue;
    }
    for (group.erase(0, top == "/" ? 0 : top.size());; group.erase(group.rfind('/'))) {
      least = std::min(least, quota_of_group(folder + group, is_version_2));
      if (group.find('/') == std::string::npos) {
        break;
      }
    }
  }
  return least;
}

#if defined(__linux__) && !defined(__ANDROID__)

// Weak, so that no program has to link libdl. One without it has loaded no OpenMP to ask.
static void* find_in_library(void*, const char*) __attribute__((weakref("dlsym")));
static int close_library(void*) __attribute__((weakref("dlclose")));

/// The cores that the process may run on. An OpenMP runtime that is told to bind threads pins the
/// calling one to one of its places, which it has made from the cores that the process had.
class process_cores {
 public:
  process_cores() {
    if (::sched_getaffinity(0, sizeof cores_, &cores_) != 0) {
      CPU_ZERO(&cores_);
      return;
    }
    for (const char* name : {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}) {
      if (std::getenv(name) != nullptr) {
        ask_openmp();
        break;
      }
    }
  }

  /// 0 if it is not known.
  [[nodiscard]] int count() const { return CPU_COUNT(&cores_); }

  /// Lets a new thread run on them all, though it has inherited the pin.
  void release(std::thread& thread) const {
    if (is_caller_pinned_) {
      ::pthread_setaffinity_np(thread.native_handle(), sizeof cores_, &cores_);
    }
  }

 private:
  void ask_openmp() {
    // Python's packages bring their own copies, under names like libgomp-a34b3233.so.1.
    struct names {
      char text[4][PATH_MAX];
      int count;
    } loaded{};
    ::dl_iterate_phdr(
        [](dl_phdr_info* library, std::size_t /*size*/, void* erased) {
          names& found = *static_cast<names*>(erased);
          const std::string_view path = library->dlpi_name != nullptr ? library->dlpi_name : "";
          const std::string_view name = path.substr(path.rfind('/') + 1);
          if (name.starts_with("libgomp") || name.starts_with("libomp") ||
              name.starts_with("libiomp")) {
            path.copy(found.text[found.count++], PATH_MAX - 1);
          }
          return found.count == 4 ? 1 : 0;
        },
        &loaded);
    // By name, since a static program that mentions dlopen gets a warning from the linker.
    const auto open_library = reinterpret_cast<void* (*)(const char*, int)>(
        find_in_library != nullptr ? find_in_library(RTLD_DEFAULT, "dlopen") : nullptr);
    // A second runtime has only the place to which the first had pinned it, so each is asked.
    const cpu_set_t own = cores_;
    for (int i = 0; i < loaded.count && open_library != nullptr; ++i) {
      if (void* const runtime = open_library(loaded.text[i], RTLD_LAZY | RTLD_NOLOAD)) {
        add_places(runtime, own);
        close_library(runtime);
      }
    }
  }

  void add_places(void* runtime, const cpu_set_t& own) {
    const auto places = reinterpret_cast<int (*)()>(find_in_library(runtime, "omp_get_num_places"));
    const auto size =
        reinterpret_cast<int (*)(int)>(find_in_library(runtime, "omp_get_place_num_procs"));
    const auto members =
        reinterpret_cast<void (*)(int, int*)>(find_in_library(runtime, "omp_get_place_proc_ids"));
    if (places == nullptr || size == nullptr || members == nullptr) {
      return;
    }
    cpu_set_t all = cores_;
    bool is_on_a_place = false;
    int ids[CPU_SETSIZE];
    for (int place = places() - 1; place >= 0 && size(place) <= CPU_SETSIZE; --place) {
      members(place, ids);
      cpu_set_t one;
      CPU_ZERO(&one);
      for (int i = size(place) - 1; i >= 0; --i) {
        CPU_SET(ids[i], &one);
      }
      is_on_a_place = is_on_a_place || CPU_EQUAL(&one, &own);
      CPU_OR(&all, &all, &one);
    }
    if (is_on_a_place) {
      cores_ = all;
      is_caller_pinned_ = true;
    }
  }

  cpu_set_t cores_{};
  bool is_caller_pinned_ = false;
};

#else

struct process_cores {
  [[nodiscard]] static int count() { return 0; }
  static void release(std::thread& /*thread*/) {}
};

#endif

/// The least of the process's cores, its quota and OMP_NUM_THREADS.
inline int default_threads() {
  static const int quota = cgroup_quota();
  const int own = process_cores().count();
  const int cores = own > 0 ? own : static_cast<int>(std::thread::hardware_concurrency());
  return std::min({std::max(cores, 1), quota, threads_asked_for(std::getenv("OMP_NUM_THREADS"))});
}

}  // namespace SECATEUR_NAMESPACE::detail
