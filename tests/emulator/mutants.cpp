// Runs kernels into which CMakeLists.txt has planted faults. The argument turns one of them on.

#include <cstdio>
#include <string_view>

namespace {
std::string_view chosen;
}

bool planted(std::string_view fault) { return fault == chosen; }

#include <secateur/gpu.cuh>

#include "support/memory.hpp"

namespace sec = secateur;

int main(int /*argc*/, char** argv) {
  chosen = argv[1];
  const sec::shape extents{41, 99};
  test::shared_vector<float> values(extents.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(i * i % 4001);
  }
  sec::cpu cpu{{.threads = 1}};
  sec::gpu ex;
  sec::detail::gpu_access::state(ex).tuning.least_sampled = 256;
  const sec::tensor_view w{sec::device{}, values.data(), extents};
  const sec::mask bits = sec::allocate(ex, sec::level{w}, sec::sparsity{0.5}).to(cpu);
  static_cast<void>(sec::scores(ex, sec::fpgm{w}));

  std::vector<float> sorted(values.begin(), values.end());
  std::sort(sorted.begin(), sorted.end());
  const std::int64_t k = sec::sparsity{0.5}.count_of(w.size());
  bool right = sec::count_pruned(cpu, bits) == k;
  for (std::int64_t i = 0; i < w.size(); ++i) {
    right = right && (values[i] == sorted[k] || bits.view()[i] == (values[i] > sorted[k]));
  }
  std::puts(right ? "the mask is right" : "the mask is wrong");
}
