#include <thrust/device_vector.h>
#include <thrust/random.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include <cstdio>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>
#include <string>

#include <secateur/gpu.cuh>

#include "measure.hpp"

namespace bench {
namespace {

namespace sec = secateur;
using sec::detail::check_cuda;

constexpr int side = 1 << 14;
constexpr int size = side * side;

/// Everything runs on the default stream.
double event_seconds(const work& run) {
  cudaEvent_t ends[2];
  for (cudaEvent_t& event : ends) {
    check_cuda(cudaEventCreate(&event), "create an event");
  }
  check_cuda(cudaEventRecord(ends[0]), "record an event");
  run();
  check_cuda(cudaEventRecord(ends[1]), "record an event");
  check_cuda(cudaEventSynchronize(ends[1]), "finish the work");
  float ms = 0;
  check_cuda(cudaEventElapsedTime(&ms, ends[0], ends[1]), "time the work");
  for (cudaEvent_t event : ends) {
    cudaEventDestroy(event);
  }
  return ms / 1e3;
}

struct gaussian {
  __device__ float operator()(int index) const {
    thrust::default_random_engine engine(sec::detail::scramble(index + 1) >> 33U);
    return thrust::normal_distribution<float>(0, 0.02F)(engine);
  }
};

struct magnitude {
  __device__ float operator()(float value) const { return fabsf(value); }
};

__global__ void read_all(const uint4* words, int count, float* out) {
  unsigned seen = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const uint4 word = words[i];
    seen ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (seen == 1) {  // a use that the compiler cannot remove
    *out = 0;
  }
}

struct data {
  data() {
    thrust::tabulate(weights.begin(), weights.end(), gaussian{});
    std::size_t bytes = 0;
    check_cuda(radix_sort(nullptr, bytes), "plan a sort");
    room.resize(bytes);
  }

  cudaError_t radix_sort(void* scratch, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortKeys(scratch, bytes, keys.data().get(), out.data(), size);
  }

  limit read() {
    limit result{"read", {[this] {
                   std::size_t bytes = room.size();
                   check_cuda(
                       cub::DeviceReduce::Sum(room.data().get(), bytes, w.data(), out.data(), size),
                       "sum");
                 }}};
    for (const int words_per_thread : {1, 8, 64}) {
      result.forms.emplace_back([this, words_per_thread] {
        read_all<<<size / 4 / 256 / words_per_thread, 256>>>(reinterpret_cast<uint4*>(w.data()),
                                                             size / 4, out.data());
        check_cuda(cudaGetLastError(), "read");
      });
    }
    return result;
  }

  limit copy() {
    return {"copy", {[this] {
              check_cuda(cudaMemcpyAsync(out.data(), w.data(), size * sizeof(float),
                                         cudaMemcpyDeviceToDevice),
                         "copy");
            }}};
  }

  /// The sorts get their magnitudes off the clock, and make no mask.
  void time_sorts(benchmark::State& state) {
    const work fill = [this] {
      thrust::transform(weights.begin(), weights.end(), keys.begin(), magnitude{});
    };
    const work by_cub = [this] {
      std::size_t bytes = room.size();
      check_cuda(radix_sort(room.data().get(), bytes), "sort");
    };
    const work by_thrust = [this] { thrust::sort(keys.begin(), keys.end()); };
    state.counters["peer:CUB radix sort"] = seconds_for(event_seconds, by_cub, fill) * 1e3;
    state.counters["peer:thrust::sort"] = seconds_for(event_seconds, by_thrust, fill) * 1e3;
  }

  thrust::device_vector<float> weights = thrust::device_vector<float>(size);
  thrust::device_vector<float> outputs = weights;
  thrust::device_vector<float> keys = weights;
  thrust::device_vector<char> room;
  sec::tensor_view<float, sec::device> w{weights.data().get(), {side, side}};
  sec::tensor_view<float, sec::device> out{outputs.data().get(), {side, side}};
};

/// `body(executor, time)` sets up and calls `time(trial)`.
template <class Body>
void add(data& on, const std::string& name, const Body& body) {
  register_benchmark(name + "/float32/gpu", [&on, name, body](benchmark::State& state) {
    sec::gpu ex;
    body(ex, [&](const trial& what) { measure(state, event_seconds, what); });
    ex.wait();
    state.counters["scratch_bytes"] = static_cast<double>(ex.scratch_held());
    if (name == "level_50") {
      on.time_sorts(state);
    }
  });
}

template <class Criterion, class Budget>
void add_pruning(data& on, const std::string& name, const Criterion& by, Budget budget) {
  add(on, name, [=, &on](sec::gpu& ex, const auto& time) {
    sec::mask bits{ex, by.shape()};
    time({on.read(), [&] { sec::allocate(ex, by, budget, bits); }});
  });
}

void add_quantization(data& on, const std::string& name, const sec::any_grid& grid,
                      const sec::unit& by) {
  add(on, "min_max_" + name, [=, &on](sec::gpu& ex, const auto& time) {
    sec::observer watcher{ex, sec::min_max{}, grid, by, on.w.shape()};
    time({on.read(), [&] { watcher.update(ex, on.w); }});
  });
  add(on, "fake_" + to_string(grid) + "_" + name, [=, &on](sec::gpu& ex, const auto& time) {
    const auto params = sec::choose_params(ex, on.w, grid, by);
    time({on.copy(), [&] { sec::fake_quantize(ex, on.w, params, on.out); }});
  });
}

void add_all(data& on) {
  add_pruning(on, "level_50", sec::level{on.w}, sec::sparsity{0.5});
  add_pruning(on, "level_90", sec::level{on.w}, sec::sparsity{0.9});
  add_pruning(on, "per_row_50", sec::level{on.w}, sec::per_row{0.5});
  add_pruning(on, "2_of_4", sec::level{on.w}, sec::n_of_m{2, 4});
  add_pruning(on, "l1_channels", sec::l1{on.w}, sec::sparsity{0.5});
  add_pruning(on, "l2_channels", sec::l2{on.w}, sec::sparsity{0.5});
  add_quantization(on, "tensor", sec::int_grid{}, sec::whole_tensor{});
  add_quantization(on, "channels", sec::int_grid{}, sec::channels{0});
  add_quantization(on, "groups_128", sec::int_grid{.bits = 4}, sec::groups{128});
  add(on, "multiply_50", [&on](sec::gpu& ex, const auto& time) {
    const sec::mask bits = sec::allocate(ex, sec::level{on.w}, sec::sparsity{0.5});
    const sec::bitmask_tensor<sec::device> packed = sec::pack_bitmask(ex, sec::masked{on.w, bits});
    const sec::tensor_view<float, sec::device> x{on.w.data(), {side}};
    const sec::tensor_view<float, sec::device> y{on.out.data(), {side}};
    time({on.read(), [&] { sec::multiply(ex, packed, x, y); }});
  });
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 1;
  }
  cudaDeviceProp card{};
  try {
    bench::check_cuda(cudaGetDeviceProperties(&card, secateur::gpu{}.space().ordinal),
                      "name the GPU");
  } catch (const secateur::error& failure) {
    std::printf("skipped: %s\n", failure.what());
    return 77;
  }
  benchmark::AddCustomContext("gpu", card.name);
  bench::data on;
  bench::add_all(on);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
