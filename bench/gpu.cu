#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include <secateur/gpu.cuh>

#include "gpu_cub.hpp"
#include "measure.hpp"
#include "own_process.hpp"

namespace bench {
namespace {

namespace sec = secateur;
using sec::detail::check_cuda;
using view = sec::any_view<sec::device>;

constexpr int side = 1 << 14;
constexpr unsigned seconds_a_row = 30;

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

kit::conditions by_events() {
  kit::conditions under;
  under.stopwatch = event_seconds;
  return under;
}

__global__ void draw_gaussian(std::byte* data, sec::dtype type, std::int64_t count) {
  for (std::int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    const std::uint64_t bits = sec::detail::scramble(i + (std::uint64_t{1} << 50U));
    const float radius = sqrtf(-2 * logf(static_cast<float>((bits >> 40U) + 1) * 0x1p-24F));
    const float value = 0.02F * radius * cospif(static_cast<float>(bits & 0xffffffU) * 0x1p-23F);
    sec::detail::store_as(type, data + i * sec::size_of(type), value);
  }
}

__global__ void read_all(uint4* words, std::int64_t count) {
  unsigned seen = 0;
  const std::int64_t step = std::int64_t{gridDim.x} * blockDim.x;
#pragma unroll 4
  for (std::int64_t i = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    const uint4 word = words[i];
    seen ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (seen == 1) {  // a use that the compiler cannot remove
    words[0].x = 0;
  }
}

/// One row of the table, in its own process.
class row {
 public:
  row(benchmark::State& state, sec::dtype type) : state_(state), type_(type) {}

  /// Matrices of Gaussian weights, one after the other in memory, which lasts as long as the
  /// process.
  std::vector<view> matrices(int count, const sec::shape& extents = {side, side}) const {
    const std::int64_t bytes = extents.size() * sec::size_of(type_);
    std::byte* data = nullptr;
    check_cuda(cudaMalloc(&data, count * bytes), "allocate the weights");
    draw_gaussian<<<4096, 256>>>(data, type_, count * extents.size());
    std::vector<view> made;
    for (int i = 0; i < count; ++i) {
      made.emplace_back(data + i * bytes, type_, extents);
    }
    return made;
  }
  view matrix(const sec::shape& extents = {side, side}) const { return matrices(1, extents)[0]; }

  /// Against the fastest way to read that many matrices from `first` on.
  void time_reading(const view& first, int count, const work& run) {
    const std::int64_t words = count * first.size() * sec::size_of(type_) / 16;
    kit::limit read{"read", {kit::contender{"CUB", cub_read(first.data(), 4 * words)}}};
    for (const int words_per_thread : {1, 8, 64}) {
      const work form = [=] {
        read_all<<<static_cast<unsigned>(words / 256 / words_per_thread), 256>>>(
            reinterpret_cast<uint4*>(first.writable_data()), words);
        check_cuda(cudaGetLastError(), "read");
      };
      read.forms.push_back(kit::contender{std::to_string(words_per_thread) + " words", form});
    }
    time(read, run);
  }

  void time_copying(const view& from, const view& to, const work& run) {
    const work copy = [=, this] {
      check_cuda(cudaMemcpyAsync(to.writable_data(), from.data(), from.size() * sec::size_of(type_),
                                 cudaMemcpyDeviceToDevice),
                 "copy");
    };
    time(kit::limit{"copy", {kit::contender{"cudaMemcpy", copy}}}, run);
  }

  void time(const kit::limit& against, const work& run) {
    measure(state_, against, run, by_events());
    ex.wait();
    state_.counters["scratch_bytes"] = static_cast<double>(ex.scratch_held());
    label = against.name;
  }

  void time_cub(const view& w, double share) {
    for (const cub_peer& peer : cub_selections(w, share)) {
      state_.counters["peer:" + peer.name] = median_ms(peer.run, by_events());
    }
  }

  sec::gpu ex;
  std::string label;

 private:
  benchmark::State& state_;
  sec::dtype type_;
};

int failures = 0;

void add(const std::string& name, const std::function<void(row&)>& body) {
  for (const sec::dtype type : {sec::dtype::float32, sec::dtype::bfloat16}) {
    register_benchmark(name + "/" + to_string(type) + "/gpu", [=](benchmark::State& state) {
      const bool is_done = measure_apart(state, seconds_a_row, [&] {
        row own(state, type);
        body(own);
        return own.label;
      });
      failures += is_done ? 0 : 1;
    });
  }
}

template <class Criterion, class Budget>
void time_selection(row& on, const view& first, int inputs, const Criterion& by, Budget budget) {
  sec::mask bits{on.ex, by.shape()};
  on.time_reading(first, inputs, [&] { sec::allocate(on.ex, by, budget, bits); });
}

template <class Budget>
void add_level(const std::string& name, const sec::shape& extents, Budget budget,
               double share = 0) {
  add(name, [=](row& on) {
    const view w = on.matrix(extents);
    time_selection(on, w, 1, sec::level{w}, budget);
    if (share > 0) {
      on.time_cub(w, share);
    }
  });
}

void add_pruning() {
  add_level("level_50", {side, side}, sec::sparsity{0.5}, 0.5);
  add_level("level_90", {side, side}, sec::sparsity{0.9}, 0.9);
  add_level("level_1024x1024", {1024, 1024}, sec::sparsity{0.5}, 0.5);
  add_level("per_row_50", {side, side}, sec::per_row{0.5});
  add_level("per_row_50_of_4096", {4 * side, side / 4}, sec::per_row{0.5});
  add_level("2_of_4", {side, side}, sec::n_of_m{2, 4});
  add("l1_channels", [](row& on) {
    const view w = on.matrix();
    time_selection(on, w, 1, sec::l1{w}, sec::sparsity{0.5});
  });
  add("l2_channels", [](row& on) {
    const view w = on.matrix();
    time_selection(on, w, 1, sec::l2{w}, sec::sparsity{0.5});
  });
  add("taylor_channels", [](row& on) {
    const std::vector<view> w = on.matrices(2);
    time_selection(on, w[0], 2, sec::taylor_fo{w[0], w[1], sec::channels{0}}, sec::sparsity{0.5});
  });
  add("apply", [](row& on) {
    const std::vector<view> w = on.matrices(2);
    const sec::mask bits = sec::allocate(on.ex, sec::level{w[0]}, sec::sparsity{0.5});
    on.time_copying(w[0], w[1], [&] { sec::apply(on.ex, bits, w[0], w[1]); });
  });
  add("global_7_billion", [](row& on) {
    constexpr int tensors = 156;
    const std::vector<view> w = on.matrices(tensors, {4096, 11008});
    std::vector<sec::level<view>> criteria;
    std::vector<sec::mask<sec::device>> masks;
    for (const view& one : w) {
      criteria.emplace_back(one);
      masks.emplace_back(on.ex, one.shape());
    }
    on.time_reading(w[0], tensors,
                    [&] { sec::allocate(on.ex, criteria, sec::global{0.5}, masks); });
  });
  add("fpgm_2048x4608", [](row& on) {
    const view w = on.matrix({2048, 4608});
    sec::mask bits{on.ex, w.shape()};
    on.time(kit::limit{"peer", {}},
            [&] { sec::allocate(on.ex, sec::fpgm{w}, sec::sparsity{0.5}, bits); });
  });
}

template <class Policy>
void add_observer(const std::string& name, Policy policy, const sec::unit& by) {
  add(name, [=](row& on) {
    const view w = on.matrix();
    sec::observer watcher{on.ex, policy, sec::int_grid{}, by, w.shape()};
    on.time_reading(w, 1, [&] { watcher.update(on.ex, w); });
  });
}

void add_quantization(const std::string& name, const sec::any_grid& grid, const sec::unit& by) {
  add_observer("min_max_" + name, sec::min_max{}, by);
  add("fake_" + to_string(grid) + "_" + name, [=](row& on) {
    const std::vector<view> w = on.matrices(2);
    const auto params = sec::choose_params(on.ex, w[0], grid, by);
    on.time_copying(w[0], w[1], [&] { sec::fake_quantize(on.ex, w[0], params, w[1]); });
  });
}

void add_others() {
  add_observer("histogram", sec::percentile{}, sec::whole_tensor{});
  add("backward_int8_channels", [](row& on) {
    const std::vector<view> w = on.matrices(3);
    const auto params = sec::choose_params(on.ex, w[0], sec::int_grid{}, sec::channels{0});
    on.time_copying(w[0], w[2],
                    [&] { sec::fake_quantize_backward(on.ex, w[0], w[1], params, w[2]); });
  });
  add("convert_int4_groups_128", [](row& on) {
    const std::vector<view> w = on.matrices(2);
    const auto params = sec::choose_params(on.ex, w[0], sec::int_grid{.bits = 4}, sec::groups{128});
    const sec::tensor_view<std::byte, sec::device> codes{w[1].writable_data(), {w[0].size() / 2}};
    on.time_reading(w[0], 1, [&] { sec::convert(on.ex, w[0], params, codes); });
  });
  add("multiply_50", [](row& on) {
    const view w = on.matrix();
    const sec::mask bits = sec::allocate(on.ex, sec::level{w}, sec::sparsity{0.5});
    const sec::bitmask_tensor<sec::device> packed = sec::pack_bitmask(on.ex, sec::masked{w, bits});
    auto* const floats = reinterpret_cast<float*>(on.matrix({4, side}).writable_data());
    const sec::tensor_view<float, sec::device> x{floats, {side}};
    const sec::tensor_view<float, sec::device> y{floats + side, {side}};
    on.time_reading(w, 1, [&] { sec::multiply(on.ex, packed, x, y); });
  });
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 1;
  }
  const bench::child_result card = bench::in_own_process(bench::seconds_a_row, [] {
    cudaDeviceProp found{};
    bench::check_cuda(cudaGetDeviceProperties(&found, secateur::gpu{}.space().ordinal),
                      "name the GPU");
    return std::string(found.name);
  });
  if (!card.is_done) {
    std::printf("skipped: %s\n", card.text.c_str());
    return 77;
  }
  benchmark::AddCustomContext("gpu", card.text);
  bench::add_pruning();
  bench::add_quantization("tensor", secateur::int_grid{}, secateur::whole_tensor{});
  bench::add_quantization("channels", secateur::int_grid{}, secateur::channels{0});
  bench::add_quantization("groups_128", secateur::int_grid{.bits = 4}, secateur::groups{128});
  bench::add_others();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return bench::failures == 0 ? 0 : 1;
}
