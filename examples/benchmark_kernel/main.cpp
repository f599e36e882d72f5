// Checks the kernel in my_kernel.hpp against secateur's, then times both against a plain read.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <random>
#include <string_view>
#include <thread>
#include <vector>

#include "my_kernel.hpp"

namespace {

namespace sec = secateur;

/// Calls `work(first, last)` on as many threads as the executor has.
void share_rows(const sec::cpu& ex, std::int64_t rows,
                const std::function<void(std::int64_t, std::int64_t)>& work) {
  std::vector<std::jthread> helpers;
  for (int i = 1; i < ex.threads(); ++i) {
    helpers.emplace_back(work, rows * i / ex.threads(), rows * (i + 1) / ex.threads());
  }
  work(0, rows / ex.threads());
}

void run_mine(const sec::cpu& ex, sec::tensor_view<const float> weights, sec::mask<>& out) {
  share_rows(ex, weights.extent(0), [&](std::int64_t first, std::int64_t last) {
    my_kernel(weights, first, last, out.view().words());
  });
}

/// The limit: no kernel can do less than load each byte once. One load brings a whole cache line,
/// and several streams keep more lines in flight.
void read_once(const sec::cpu& ex, sec::tensor_view<const float> weights) {
  share_rows(ex, weights.extent(0), [&](std::int64_t first, std::int64_t last) {
    const volatile float* const data = weights.data() + first * weights.extent(1);
    const std::int64_t quarter = (last - first) * weights.extent(1) / 4;
    for (std::int64_t i = 0; i < quarter; i += 16) {
      for (int stream = 0; stream < 4; ++stream) {
        [[maybe_unused]] const float loaded = data[stream * quarter + i];
      }
    }
  });
}

std::vector<float> draw(std::int64_t size, const std::function<float(float)>& shaped) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> values(size);
  std::generate(values.begin(), values.end(), [&] { return shaped(normal(random)); });
  return values;
}

bool agrees(sec::cpu& ex, const char* name, const std::function<float(float)>& shaped) {
  const sec::shape shape{37, 1024};
  const std::vector<float> values = draw(shape.size(), shaped);
  const sec::tensor_view weights{values.data(), shape};
  sec::mask mine{ex, shape};
  sec::mask reference{ex, shape};
  run_mine(ex, weights, mine);
  reference_kernel(ex, weights, reference);
  for (std::int64_t i = 0; i < shape.size(); ++i) {
    if (mine.view()[i] != reference.view()[i]) {
      std::printf("%s: yours %s weight %lld, which is %g, and secateur does not\n", name,
                  mine.view()[i] ? "keeps" : "prunes", static_cast<long long>(i), values[i]);
      return false;
    }
  }
  std::printf("%s: the masks are equal\n", name);
  return true;
}

/// The contenders take turns, so that a machine whose speed drifts moves them all.
void race(sec::cpu& ex) {
  const sec::shape shape{4096, 11008};  // far larger than the caches
  const std::vector<float> values = draw(shape.size(), std::identity{});
  const sec::tensor_view weights{values.data(), shape};
  sec::mask out{ex, shape};
  struct contender {
    const char* name;
    std::function<void()> run;
    std::vector<double> ms = {};
  };
  contender all[] = {{"plain read", [&] { read_once(ex, weights); }},
                     {"secateur", [&] { reference_kernel(ex, weights, out); }},
                     {"yours", [&] { run_mine(ex, weights, out); }}};
  constexpr int rounds = 21;
  for (int round = 0; round < rounds; ++round) {
    for (contender& one : all) {
      const auto start = std::chrono::steady_clock::now();
      one.run();
      const std::chrono::duration<double, std::milli> taken =
          std::chrono::steady_clock::now() - start;
      one.ms.push_back(taken.count());
    }
  }
  std::printf("\n%s fp32 on %d threads, %s; the median of %d runs\n", to_string(shape).c_str(),
              ex.threads(), to_string(ex.instructions()).c_str(), rounds);
  for (contender& one : all) {
    std::sort(one.ms.begin(), one.ms.end());
    std::printf("%-10s %8.2f ms %6.2f reads\n", one.name, one.ms[rounds / 2],
                one.ms[rounds / 2] / all[0].ms[rounds / 2]);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const bool only_check = argc == 2 && std::string_view(argv[1]) == "--check";
  if (argc > 1 && !only_check) {
    std::fprintf(stderr, "usage: benchmark_kernel [--check]\n");
    return 2;
  }
  sec::cpu ex;
  const bool right = agrees(ex, "Gaussian", std::identity{}) &&
                     agrees(ex, "many ties", [](float x) { return std::round(x); }) &&
                     agrees(ex, "zeros of both signs", [](float x) { return x * 0.0F; }) &&
                     agrees(ex, "subnormal", [](float x) { return x * 1e-42F; }) &&
                     agrees(ex, "infinite", [](float x) { return x * 3e38F; });
  if (right && !only_check) {
    race(ex);
  }
  return right ? 0 : 1;
}
