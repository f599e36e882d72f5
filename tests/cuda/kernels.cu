#include <thrust/device_vector.h>

#include <secateur/gpu.cuh>

#include "kernels.hpp"

sec::quantized_tensor<> on_the_cpu(sec::cpu& ex, sec::tensor_view<float> weight) {
  return prune_and_quantize(ex, weight);
}

sec::quantized_tensor<sec::device> on_a_gpu(sec::tensor_view<float> weight) {
  sec::gpu ex;
  thrust::device_vector<float> values(weight.data(), weight.data() + weight.size());
  return prune_and_quantize(ex,
                            sec::tensor_view{sec::device{}, values.data().get(), weight.shape()});
}
