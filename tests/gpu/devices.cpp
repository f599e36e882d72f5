#include <cmath>
#include <optional>

#include "gpu/fixtures.hpp"

namespace test {
namespace {

int current_gpu() {
  int ordinal = -1;
  REQUIRE(cudaGetDevice(&ordinal) == cudaSuccess);
  return ordinal;
}

bool has_one_gpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) != cudaSuccess || count < 2;
}

TEST_CASE("a GPU that is not there, and a view that the GPU cannot read, are refused") {
  CHECK_ERROR("there is no GPU 99; this machine has", sec::gpu{sec::device{99}});
  sec::gpu ex;
  sec::mask bits{ex, {4}};
  tensor w = gaussian(1, {5});
  CHECK_ERROR(
      "must be aligned to 4 bytes",
      sec::apply(ex, bits, sec::any_view<space>{w.view().writable_data() + 2, w.dtype(), {4}}));
  float on_stack[4] = {};
  if (sec::detail::gpu_access::state(ex).reads_any_memory == 0) {
    CHECK_ERROR("a device view points to host memory",
                sec::apply(ex, bits, sec::tensor_view{sec::device{}, on_stack, {4}}));
  }
}

TEST_CASE("data on another GPU is an error that names both" * doctest::skip(has_one_gpu())) {
  constexpr auto message = "the data is on GPU 1 but the executor is on GPU 0";
  sec::gpu zero{sec::device{0}};
  sec::gpu one{sec::device{1}};
  tensor w = gaussian(1, {4, 4});
  const device_bytes there(1, 64);
  sec::mask bits{zero, w.shape()};
  for (const sec::device claimed : {sec::device{1}, sec::device{}, sec::device{0}}) {
    const sec::any_view far{claimed, there.data(), sec::dtype::float32, w.shape()};
    CHECK_ERROR(message, sec::allocate(zero, sec::level{far}, sec::sparsity{0.5}));
    CHECK_ERROR(message, sec::apply(zero, bits, far));
    CHECK_ERROR(message, sec::choose_params(zero, far, sec::int_grid{}, sec::channels{0}));
  }

  sec::mask far_bits{one, w.shape()};
  CHECK_ERROR(message, sec::count_kept(zero, far_bits));
  CHECK_ERROR(message, sec::apply(zero, far_bits, w.view()));
  CHECK_ERROR(message, sec::allocate(zero, sec::level{w.view()}, sec::n_of_m{2, 4}, far_bits));
  CHECK_ERROR(message, sec::tighten(zero, sec::level{w.view()}, sec::sparsity{0.5}, far_bits));
  sec::observer watcher{one, sec::min_max{}, sec::int_grid{}};
  CHECK_ERROR(message, watcher.update(zero, w.view()));
  sec::taylor_accumulator sums{one, w.shape()};
  CHECK_ERROR(message, sums.update(zero, w.view(), w.view()));
  const sec::quant_params params{one, sec::int_grid{}, 0.5};
  CHECK_ERROR(message, sec::fake_quantize(zero, w.view(), params));
  CHECK_ERROR(message, sec::convert(zero, w.view(), params));
  zero.wait();

  const own_stream stream(1);
  CHECK(sec::gpu{stream}.space() == sec::device{1});
  CHECK_ERROR("the stream is on GPU 1 but the executor is on GPU 0",
              sec::gpu{sec::device{0}, stream});
}

TEST_CASE("state moves through every GPU and back, and outlives its executor") {
  sec::cpu& cpu = host_executor();
  tensor w = gaussian(1, {6, 50});
  const sec::mask bits = sec::allocate(cpu, sec::level{host_view(w)}, sec::sparsity{0.5});
  sec::taylor_accumulator sums{cpu, w.shape()};
  sec::qat_state state{cpu, sec::mse{64}, sec::int_grid{.bits = 4}, sec::channels{0}, w.shape()};
  tensor expected = w;
  tensor out = w;

  std::optional<sec::gpu> ex(std::in_place);
  auto moved_bits = bits.to(*ex);
  auto moved_sums = sums.to(*ex);
  auto moved_state = state.to(*ex);
  for (int ordinal = gpu_count() - 1; ordinal >= 0; --ordinal) {
    const own_stream stream(ordinal);
    ex.emplace(stream);
    moved_bits = moved_bits.to(*ex);
    moved_sums = moved_sums.to(*ex);
    moved_state = moved_state.to(*ex);
    CHECK(moved_bits.space() == sec::device{ordinal});
    moved_sums.update(*ex, w.view(), w.view());
    moved_state.forward(*ex, sec::masked{w.view(), moved_bits}, out.view());
    ex.reset();
    CHECK(current_gpu() == 0);
    sums.update(cpu, host_view(w), host_view(w));
    state.forward(cpu, sec::masked{host_view(w), bits}, host_view(expected));
  }
  CHECK(on_host(sec::mask(moved_bits)) == bits);
  CHECK(same_bits(out.values(), expected.values()));
  CHECK(moved_state.observer().batches() == gpu_count());
  const auto back = on_host(moved_sums);
  CHECK(sec::scores(cpu, sec::taylor_fo{back}) == sec::scores(cpu, sec::taylor_fo{sums}));

  ex.emplace();
  const auto packed = sec::convert(cpu, sec::masked{host_view(w), bits}, state.params()).to(*ex);
  sec::dequantize(*ex, packed, w.view());
  ex->wait();
  CHECK(same_bits(w.values(), expected.values()));
}

TEST_CASE("parameters made from the caller's scales are on the device, and checked there") {
  sec::gpu ex;
  tensor scales({0.5, 2}, {2});
  tensor zero_points({1, 3}, {2});
  const sec::int_grid affine{.symmetric = false};
  sec::quant_params params{ex, affine, sec::channels{0}, {2, 3}, scales.view(), zero_points.view()};
  const sec::quant_params symmetric{ex, sec::int_grid{}, sec::channels{0}, {2, 3}, scales.view()};
  CHECK(symmetric.space() == ex.space());
  scales.set(1, std::nan(""));
  CHECK_ERROR("scale 1 is nan",
              sec::quant_params{ex, affine, sec::channels{0}, {2, 3}, scales.view()});
  scales.set(0, 7);
  params.set_learned(ex, scales.view());
  CHECK_ERROR("scale 1 is nan", ex.wait());
  CHECK(on_host(params).scales()[0] == 0.5);
  CHECK(on_host(params).zero_points()[1] == 3);
}

template <class Policy>
void check_same_choice(Policy policy, const sec::unit& by) {
  tensor w = gaussian(1, {4, 640}, sec::dtype::bfloat16);
  const sec::int_grid grid{.bits = 4, .symmetric = false};
  const auto found = on_host(sec::choose_params(executors()[0].ex, w.view(), grid, by, policy));
  const auto expected = sec::choose_params(host_executor(), host_view(w), grid, by, policy);
  for (std::int64_t i = 0; i < expected.scales().size(); ++i) {
    CHECK(found.scales()[i] == expected.scales()[i]);
    CHECK(found.zero_points()[i] == expected.zero_points()[i]);
  }
}

TEST_CASE("searching observers choose what they choose on the CPU") {
  check_same_choice(sec::mse{256}, sec::channels{0});
  check_same_choice(sec::mse{}, sec::groups{32});
  check_same_choice(sec::entropy{256}, sec::whole_tensor{});
}

TEST_CASE_TEMPLATE("typed views give the CPU's masks", T, sec::half, double) {
  sec::gpu ex;
  tensor w = gaussian(1, {30, 70}, sec::dtype_of<T>);
  const sec::mask bits = sec::allocate(ex, sec::level{w.view().as<const T>()}, sec::sparsity{0.5});
  ex.wait();
  CHECK(on_host(bits) ==
        sec::allocate(host_executor(), sec::level{host_view(w)}, sec::sparsity{0.5}));
}

}  // namespace
}  // namespace test
