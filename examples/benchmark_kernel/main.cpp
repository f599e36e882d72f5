// Checks the kernel in my_kernel.hpp against secateur's, then times both beside the fastest read.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>
#include <string_view>
#include <vector>

#include <secateur/benchmark.hpp>

#include "my_kernel.hpp"

namespace {

namespace sec = secateur;

void run_mine(sec::cpu& ex, sec::tensor_view<const float> weights, sec::mask<>& out) {
  sec::bench::share(ex, weights.extent(0), [&](std::int64_t first, std::int64_t last) {
    my_kernel(weights, first, last, out.view().words());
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

void race(sec::cpu& ex) {
  const sec::shape shape{4096, 11008};
  const std::vector<float> values = draw(shape.size(), std::identity{});
  const sec::tensor_view weights{values.data(), shape};
  sec::mask out{ex, shape};
  const sec::bench::standings found =
      sec::bench::race(sec::bench::read(ex, {weights}),
                       {{"secateur", [&] { reference_kernel(ex, weights, out); }},
                        {"yours", [&] { run_mine(ex, weights, out); }}},
                       sec::bench::cold(ex));
  std::printf("\n%s fp32 on %d threads, %s\n%s", to_string(shape).c_str(), ex.threads(),
              to_string(ex.instructions()).c_str(), to_string(found).c_str());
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
