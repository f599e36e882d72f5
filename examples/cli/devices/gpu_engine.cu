#include <cstddef>
#include <stdexcept>
#include <string>

#include <secateur/gpu.cuh>

#include "devices/engine.hpp"

namespace cli {
namespace {

void check(cudaError_t result, const std::string& action) {
  if (result != cudaSuccess) {
    throw std::runtime_error("CUDA could not " + action + ": " + cudaGetErrorString(result));
  }
}

std::size_t bytes_of(const sec::any_view<>& view) {
  return static_cast<std::size_t>(view.size() * size_of(view.dtype()));
}

/// Owns copies of contiguous tensors on the current GPU.
class device_copies {
 public:
  sec::any_view<sec::device> add(const sec::any_view<>& view) {
    void* data = nullptr;
    const std::size_t bytes = bytes_of(view);
    owned_.emplace_back();
    check(cudaMalloc(&data, bytes), "allocate " + std::to_string(bytes) + " bytes for a tensor");
    owned_.back().reset(data);
    check(cudaMemcpy(data, view.data(), bytes, cudaMemcpyDefault), "copy a tensor to the GPU");
    return {sec::device{}, data, view.dtype(), view.shape()};
  }

 private:
  struct release {
    void operator()(void* data) const {
      cudaDeviceSynchronize();
      cudaFree(data);
    }
  };

  std::vector<std::unique_ptr<void, release>> owned_;
};

/// Copies and kernels share the default stream, which orders them.
class gpu_engine final : public engine {
 public:
  gpu_engine(sec::cpu& host, sec::device which) : host_(host), ex_(which) {}

  sec::model_masks<> prune(const sec::recipe& recipe, const sec::model& tensors) override {
    device_copies copies;
    sec::model on_gpu = tensors;
    for (const sec::tensor_plan& planned : sec::plan_for(tensors, recipe)) {
      if (!planned.pruned_in) {
        continue;
      }
      sec::model_tensor& one = on_gpu.at(planned.name);
      // The names of a shared weight must keep one view.
      if (const sec::model_tensor& owner = on_gpu.tensors()[planned.owner]; &owner != &one) {
        one.values = owner.values;
        one.gradient = owner.gradient;
        continue;
      }
      one.values = copies.add(one.values.view());
      if (one.gradient) {
        one.gradient = copies.add(one.gradient->view());
      }
    }
    const sec::model_masks<sec::device> there = sec::masks_for(ex_, on_gpu, recipe);
    sec::model_masks<> here{{}, there.report};
    for (const auto& one : there.masks) {
      here.masks.emplace(one.first, one.second.to(host_));
    }
    return here;
  }

  sec::quant_params<> quantize(const sec::quantization& given, const sec::unit& per,
                               const sec::any_view<>& in, const sec::any_view<>& out) override {
    device_copies copies;
    const sec::any_view<sec::device> values = copies.add(in);
    const sec::params_options options{sec::layer_kind::other, per, /*ignores_zeros=*/true};
    const auto params = sec::params_for(ex_, values, given, options);
    sec::fake_quantize(ex_, values, params, values);
    ex_.wait();
    check(cudaMemcpy(out.writable_data(), values.data(), bytes_of(out), cudaMemcpyDefault),
          "copy a tensor from the GPU");
    return params.to(host_);
  }

  [[nodiscard]] slab_limits slab() const override { return {64 << 20, 8192}; }

 private:
  sec::cpu& host_;
  sec::gpu ex_;
};

}  // namespace

std::unique_ptr<engine> make_gpu_engine(sec::cpu& host, sec::device which) {
  // This comes first, or the executor would switch back to GPU 0 and so make a context there. If
  // there is no such GPU, the executor has the better message.
  const cudaError_t switched = cudaSetDevice(which.ordinal);
  auto made = std::make_unique<gpu_engine>(host, which);
  check(switched, "switch GPUs");
  return made;
}

}  // namespace cli
