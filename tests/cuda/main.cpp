#include <cstdint>
#include <cstdio>
#include <vector>

#include "kernels.hpp"

namespace {

template <class Work>
std::vector<std::uint8_t> codes_from(const Work& work) {
  std::vector<float> weights(1024);
  for (int i = 0; i < 1024; ++i) {
    weights[i] = static_cast<float>(i * 389 % 1009 - 504);
  }
  const sec::quantized_tensor<> packed = work(sec::tensor_view{weights.data(), {8, 128}});
  return {packed.codes().data(), packed.codes().data() + packed.codes().size()};
}

}  // namespace

int main() {
  try {
    sec::cpu ex;
    const auto expected = codes_from([&](auto w) { return prune_and_quantize(ex, w); });
    if (codes_from([&](auto w) { return on_the_cpu(ex, w); }) == expected &&
        codes_from([&](auto w) { return on_a_gpu(w).to(ex); }) == expected) {
      return 0;
    }
    std::puts("nvcc's result differs from g++'s");
  } catch (const sec::error& failure) {
    if (failure.cause().find("no GPU") != std::string_view::npos) {
      std::printf("skipped the GPU's half: %s\n", failure.what());
      return 0;
    }
    std::puts(failure.what());
  }
  return 1;
}
