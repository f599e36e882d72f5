#include <doctest/doctest.h>

#include <cstdlib>

#include <secateur/cpu/executor.hpp>
#include <secateur/cpu/threads/usable_cores.hpp>

#include "support/files.hpp"

namespace test {
namespace {

constexpr int any_cores = secateur::detail::no_core_limit;

TEST_CASE("the default thread count follows OMP_NUM_THREADS, and ignores nonsense") {
  const char* const given = std::getenv("OMP_NUM_THREADS");
  const std::string before = given != nullptr ? given : "";
  const auto threads_under = [](const char* value) {
    ::setenv("OMP_NUM_THREADS", value, 1);
    return secateur::cpu().threads();
  };
  const int all = threads_under("");
  for (const char* one : {"1", " 1 ", "1,8", "+1"}) {
    CHECK(threads_under(one) == 1);
  }
  CHECK(secateur::cpu({.threads = 3}).threads() == 3);
  for (const char* none : {"0", "-1", "1x", "1.5", "all", ",1", "4096", "99999999999999999999"}) {
    CHECK(threads_under(none) == all);
  }
  threads_under(before.c_str());
}

TEST_CASE("a CPU quota is the least of a control group's and those above it") {
  const folder root;
  const auto quota = [&] { return secateur::detail::cgroup_quota((root / "").string()); };
  CHECK(quota() == any_cores);

  root.write("proc/self/cgroup", "0::/pods/a:b\n");
  root.write("proc/self/mountinfo",
             "22 1 8:1 / / rw - ext4 /dev/vda rw\n"
             "30 22 0:26 / /c\\040g rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");
  root.write("c g/pods/a:b/cpu.max", "max 100000\n");
  CHECK(quota() == any_cores);
  root.write("c g/pods/cpu.max", "250000 100000\n");
  CHECK(quota() == 3);
  root.write("c g/pods/a:b/cpu.max", "100000 50000\n");
  CHECK(quota() == 2);
  root.write("c g/cpu.max", "1000 100000\n");
  CHECK(quota() == 1);

  // Version 1, mounted from the container's group down.
  root.write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1/job\n0::/\n");
  root.write("proc/self/mountinfo",
             "31 22 0:27 /docker/1 /set ro - cgroup cgroup rw,cpuset\n"
             "32 22 0:28 /docker/1 /cpu ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
             "33 22 0:28 /docker/12 /set ro - cgroup cgroup rw,cpu,cpuacct\n");
  for (const auto& [group, limit] : std::map<std::string, std::string>{
           {"set", "100000\n"}, {"cpu", "600000\n"}, {"cpu/job", "-1\n"}}) {
    root.write(group + "/cpu.cfs_quota_us", limit);
    root.write(group + "/cpu.cfs_period_us", "100000\n");
  }
  CHECK(quota() == 6);
  root.write("cpu/job/cpu.cfs_quota_us", "400000\n");
  CHECK(quota() == 4);
}

}  // namespace
}  // namespace test
