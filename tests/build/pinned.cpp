// Prints the cores of the calling thread, the default count of threads, and the cores of a helper.
// tests/build/consumers runs it with and without OpenMP's binding.

#include <omp.h>

#include <cstdio>
#include <filesystem>

#include <secateur/cpu/executor.hpp>

namespace {

int cores_of(pid_t thread) {
  cpu_set_t cores;
  return ::sched_getaffinity(thread, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 0;
}

}  // namespace

int main() {
  omp_get_num_places();  // some runtimes bind only once they are used
  const int threads = secateur::cpu().threads();
  const secateur::cpu two({.threads = 2});
  int helper = 0;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    helper = std::max(helper, cores_of(std::stoi(thread.path().filename().string())));
  }
  std::printf("%d %d %d\n", cores_of(0), threads, helper);
}
