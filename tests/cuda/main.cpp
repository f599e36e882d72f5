#include <cstdio>

#include "kernels.hpp"

int main() {
  float weights[] = {9, -1, 4, 0, -7, 2, 1, 6};
  const sec::tensor_view w{weights, {2, 4}};
  sec::cpu ex;
  const sec::mask expected = sec::allocate(ex, sec::level{w}, sec::n_of_m{2, 4});
  if (prune_on_the_cpu(ex, w) != expected) {
    return 1;
  }
  try {
    return prune_on_a_gpu(w).to(ex) == expected ? 0 : 1;
  } catch (const sec::error& failure) {
    std::printf("skipped the GPU's half: %s\n", failure.what());
    return failure.cause().find("no GPU") == std::string_view::npos ? 1 : 0;
  }
}
