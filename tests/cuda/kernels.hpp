#pragma once

#include <secateur/secateur.hpp>

namespace sec = secateur;

/// Calls each kernel whose loads are checked. nvcc rewrites host code too, so its result on the CPU
/// is compared with g++'s.
template <class Executor, class View>
static auto prune_and_quantize(Executor& ex, const View& w) {
  sec::mask bits = sec::allocate(ex, sec::level{w}, sec::n_of_m{3, 4});
  sec::tighten(ex, sec::l1{w}, sec::prune_count{1}, bits);
  sec::tighten(ex, sec::level{w}, sec::per_row{0.5}, bits);
  sec::tighten(ex, sec::level{w}, sec::sparsity{0.7}, bits);
  sec::apply(ex, bits, w);
  const auto q = sec::choose_params(ex, w, sec::int_grid{}, sec::channels{0}, sec::percentile{});
  sec::fake_quantize(ex, w, q);
  return sec::convert(ex, w, q);
}

// nvcc compiles these, and g++ their caller.
sec::quantized_tensor<> on_the_cpu(sec::cpu& ex, sec::tensor_view<float> weight);
sec::quantized_tensor<sec::device> on_a_gpu(sec::tensor_view<float> weight);
