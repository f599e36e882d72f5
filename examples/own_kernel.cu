// A matrix-vector product that reads pruned, quantized weights without ever storing them.

#include <thrust/device_vector.h>
#include <thrust/host_vector.h>
#include <thrust/tabulate.h>

#include <cmath>
#include <cstdio>

#include <secateur/gpu.cuh>

namespace sec = secateur;

constexpr int rows = 256;
constexpr int columns = 1024;

/// One warp for each row.
__global__ void multiply(sec::tensor_view<const float, sec::device> w,
                         sec::mask_view<sec::device> kept,
                         sec::quant_params_view<sec::device> params, const float* x, float* y) {
  const int row = blockIdx.x;
  const sec::quantizer quantize = params.of_unit(row);
  float sum = 0;
  for (int column = threadIdx.x; column < columns; column += warpSize) {
    if (kept[row * columns + column]) {
      sum += quantize(w(row, column)) * x[column];
    }
  }
  atomicAdd(y + row, sum);
}

struct sawtooth {
  __host__ __device__ float operator()(int i) const {
    return static_cast<float>(i * 389 % 1009) / 504 - 1;
  }
};

int main() {
  try {
    sec::gpu ex;  // the default stream, which Thrust uses too
    thrust::device_vector<float> weights(rows * columns);
    thrust::device_vector<float> x(columns);
    thrust::device_vector<float> y(rows);
    thrust::tabulate(weights.begin(), weights.end(), sawtooth{});
    thrust::tabulate(x.begin(), x.end(), sawtooth{});

    const sec::tensor_view w{sec::device{}, weights.data().get(), {rows, columns}};
    const sec::mask m = sec::allocate(ex, sec::level{w}, sec::n_of_m{2, 4});
    const auto q =
        sec::choose_params(ex, sec::masked{w, m}, sec::int_grid{.bits = 4}, sec::channels{0});
    multiply<<<rows, 32>>>(w, m.view(), q.view(), x.data().get(), y.data().get());

    // The library's own pass gives the same weights, so the products must agree.
    sec::fake_quantize(ex, sec::masked{w, m}, q);
    ex.wait();
    const thrust::host_vector<float> dense = weights;
    const thrust::host_vector<float> input = x;
    const thrust::host_vector<float> found = y;
    int wrong = 0;
    for (int row = 0; row < rows; ++row) {
      double sum = 0;
      for (int column = 0; column < columns; ++column) {
        sum += double{dense[row * columns + column]} * input[column];
      }
      wrong += std::abs(found[row] - sum) < 1e-2 ? 0 : 1;
    }
    std::printf("%d of %d rows agree with fake_quantize\n", rows - wrong, rows);
    return wrong == 0 ? 0 : 1;
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
  }
}
