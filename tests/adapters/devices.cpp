// Run-time devices, on the emulator's three GPUs.

#include <cmath>
#include <thread>

#include <secateur/adapters/any_state.hpp>
#include <secateur/adapters/dlpack.hpp>
#include <secateur/adapters/executor_set.cuh>
#include <secateur/adapters/libtorch.hpp>
#include <secateur/gpu.cuh>

#include "adapters/torch_fixtures.hpp"
#include "emulator/machine.hpp"
#include "support/gpu_executors.hpp"

namespace {

using all_executors = sec::executor_set<sec::cpu, sec::gpu>;

/// A copy of eight floats in the memory of one GPU.
class gpu_floats {
 public:
  gpu_floats(int ordinal, const test::floats& values) : ordinal_(ordinal) {
    const sec::detail::device_guard guard(ordinal);
    REQUIRE(cudaMalloc(&data_, bytes) == cudaSuccess);
    REQUIRE(cudaMemcpy(data_, values.data(), bytes, cudaMemcpyDefault) == cudaSuccess);
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
  }
  gpu_floats(const gpu_floats&) = delete;
  gpu_floats& operator=(const gpu_floats&) = delete;
  ~gpu_floats() { cudaFree(data_); }

  [[nodiscard]] sec::any_tensor tensor() const {
    return {sec::device{ordinal_}, data_, sec::storage_type::float32, {2, 4}};
  }
  [[nodiscard]] test::floats read() const {
    const sec::detail::device_guard guard(ordinal_);
    test::floats values(8);
    REQUIRE(cudaMemcpy(values.data(), data_, bytes, cudaMemcpyDefault) == cudaSuccess);
    return values;
  }

 private:
  static constexpr std::size_t bytes = 8 * sizeof(float);

  int ordinal_;
  void* data_ = nullptr;
};

TEST_CASE("a mask follows the weights from GPU to GPU and to the host") {
  const all_executors executors;
  const gpu_floats first(1, test::weights());
  const gpu_floats second(2, test::weights());
  test::dynamic_tensor<> on_host{test::weights()};

  sec::any_state bits = executors.run(first.tensor(), [&](auto& ex) -> sec::any_state<sec::mask<>> {
    return sec::allocate(ex, sec::level{first.tensor()}, sec::sparsity{0.5});
  });
  CHECK(bits.location() == sec::device{1});
  for (const sec::any_tensor& w :
       {first.tensor(), second.tensor(), sec::view_of(on_host), first.tensor()}) {
    executors.run(w, [&](auto& ex) {
      sec::apply(ex, bits.on(ex), w);
      ex.wait();
    });
    CHECK(bits.location() == w.location());
  }
  CHECK(first.read() == test::pruned_weights());
  CHECK(second.read() == test::pruned_weights());
  CHECK(on_host.values == test::pruned_weights());

  const std::int64_t allocations = emulator::counted().allocations;
  executors.run(first.tensor(), [&](auto& ex) { sec::apply(ex, bits.on(ex), first.tensor()); });
  CHECK(emulator::counted().allocations == allocations);
}

TEST_CASE("tensors on different GPUs give an error that names both") {
  const gpu_floats first(1, test::weights());
  const gpu_floats second(2, test::weights());
  sec::gpu ex{sec::device{1}};
  const sec::mask bits{ex, {2, 4}};
  CHECK_ERROR("the data is on cuda:2 but the executor is on cuda:1",
              sec::apply(ex, bits, first.tensor(), second.tensor()));
  CHECK_ERROR("the data is on cpu but the executor is on cuda:1",
              sec::to_mask(ex, test::dynamic_tensor<>{test::weights()}));
  CHECK_ERROR("the weight is on cuda:1 but its gradient or other input is on cuda:2",
              sec::taylor_fo{first.tensor(), second.tensor()});
  CHECK_ERROR("the tensor is on cuda:2 but the mask is on cuda:1",
              sec::masked{second.tensor(), bits});
  CHECK_ERROR("the data is on cuda:1 but this executor_set runs only on cpu",
              sec::executor_set<sec::cpu>{}.run(first.tensor(), [](sec::cpu& /*ex*/) {}));
  CHECK_ERROR("there is no GPU 3", all_executors{}.run(sec::device{3}, [](auto& /*ex*/) {}));
}

TEST_CASE("a GPU's tensor from libtorch or DLPack reaches that GPU") {
  const gpu_floats memory(1, test::weights());
  const at::Device where(at::kCUDA, 1);
  const at::Tensor w = at::for_blob(memory.tensor().writable_data(), {2, 4})
                           .target_device(where)
                           .options(at::device(where))
                           .make_tensor();
  const sec::dlpack_ptr<> exported = sec::to_dlpack(w);
  sec::gpu ex{sec::device{1}};
  const sec::mask bits = sec::allocate(ex, sec::level{w}, sec::sparsity{0.5});
  sec::apply(ex, bits, exported);
  ex.wait();
  CHECK(memory.read() == test::pruned_weights());
  CHECK_ERROR("the data is on cuda:1 but the executor is on cpu", test::prune_half(w));
}

TEST_CASE("state that cannot move stays where it was") {
  sec::cpu host;
  sec::gpu ex;
  sec::any_state state = sec::qat_state{host, sec::min_max{}, sec::int_grid{}};
  state.on(host).set_quantizing(false);
  emulator::machine().failing_call = 2;
  CHECK_ERROR("CUDA could not", state.on(ex));
  CHECK(state.location().is_host());
  CHECK(!state.on(ex).is_quantizing());
  CHECK(state.location() == sec::device{0});
}

TEST_CASE("an executor set follows the current stream, and keeps a fault for the next call") {
  const test::own_stream side(0);
  cudaStream_t current = nullptr;
  const all_executors executors{{}, [&](sec::device /*which*/) { return current; }};
  const auto stream = [&] {
    return executors.run(sec::device{}, [](auto& ex) -> cudaStream_t {
      if constexpr (requires { ex.stream(); }) {
        return ex.stream();
      } else {
        return nullptr;
      }
    });
  };
  CHECK(stream() == nullptr);
  current = side;
  CHECK(stream() == side);

  const gpu_floats broken(0, test::floats(8, std::nanf("")));
  sec::any_state<sec::mask<>> bits;
  executors.run(broken.tensor(), [&](auto& ex) {
    bits = sec::allocate(ex, sec::level{broken.tensor()}, sec::sparsity{0.5});
  });
  CHECK_ERROR("is NaN", executors.run(broken.tensor(), [](auto& ex) { ex.wait(); }));
}

TEST_CASE("calls at the same time get an executor each, and later calls reuse them") {
  const sec::executor_set<sec::cpu> executors{{.threads = 1}};
  const auto address = [](sec::cpu& ex) { return &ex; };
  const sec::cpu* inner = nullptr;
  const sec::cpu* const outer = executors.run(sec::host{}, [&](sec::cpu& ex) {
    std::thread([&] { inner = executors.run(sec::host{}, address); }).join();
    return &ex;
  });
  CHECK(inner != outer);
  CHECK_THROWS(executors.run(sec::host{}, [](sec::cpu& /*ex*/) { throw sec::error("stop"); }));
  CHECK(sec::executor_set<sec::cpu>(executors).run(sec::host{}, address) == outer);
}

}  // namespace
