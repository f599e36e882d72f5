#include <thrust/device_vector.h>

#include <secateur/gpu.cuh>

#include "kernels.hpp"

sec::mask<> prune_on_the_cpu(sec::cpu& ex, sec::tensor_view<float> weight) {
  return sec::allocate(ex, sec::level{weight}, sec::n_of_m{2, 4});
}

// It calls each kernel whose loads are checked.
sec::mask<sec::device> prune_on_a_gpu(sec::tensor_view<float> weight) {
  sec::gpu ex;
  thrust::device_vector<float> values(weight.data(), weight.data() + weight.size());
  const sec::tensor_view w{sec::device{}, values.data().get(), weight.shape()};
  sec::mask bits = sec::allocate(ex, sec::level{w}, sec::n_of_m{2, 4});
  sec::tighten(ex, sec::level{w}, sec::sparsity{0.5}, bits);
  sec::tighten(ex, sec::level{w}, sec::per_row{0.5}, bits);
  sec::apply(ex, bits, w);
  static_cast<void>(sec::scores(ex, sec::l1{w}));
  const auto q = sec::choose_params(ex, w, sec::int_grid{}, sec::channels{0}, sec::percentile{});
  sec::fake_quantize(ex, w, q);
  static_cast<void>(sec::convert(ex, w, q));
  ex.wait();
  return bits;
}
