// Thrust, mdspan and any_state on a real GPU, with the toolkit's own CCCL.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <thrust/device_vector.h>
#include <thrust/universal_vector.h>
#include <cuda/std/mdspan>

#include <secateur/adapters/any_state.hpp>
#include <secateur/adapters/mdspan.hpp>
#include <secateur/adapters/thrust.hpp>
#include <secateur/gpu.cuh>

#include "adapters/fixtures.hpp"

namespace {

template <class Vector, class View>
constexpr bool views_as = std::is_same_v<decltype(sec::view_of(std::declval<Vector&>())), View>;

static_assert(views_as<thrust::host_vector<float>, sec::tensor_view<float>>);
static_assert(views_as<thrust::universal_vector<float>, sec::tensor_view<float, sec::device>>);
static_assert(views_as<thrust::device_vector<__half>, sec::tensor_view<sec::half, sec::device>>);
static_assert(views_as<const thrust::device_vector<__nv_bfloat16>,
                       sec::tensor_view<const sec::bfloat16, sec::device>>);

// nvcc deduces class arguments by rules of its own.
using erased = const sec::any_tensor&;
static_assert(std::is_same_v<decltype(sec::taylor_fo{
                                 std::declval<erased>(),
                                 std::declval<thrust::device_vector<float>&>()})::space_type,
                             sec::device>);

TEST_CASE("a device vector is pruned in place, also through an mdspan") {
  sec::gpu ex;
  const test::floats given = test::weights();
  thrust::device_vector<float> w(given.begin(), given.end());
  sec::apply(ex, sec::allocate(ex, sec::level{w}, sec::sparsity{0.5}), w);
  ex.wait();
  const thrust::host_vector<float> pruned = w;
  CHECK(test::values_of(pruned) == test::pruned_weights());

  sec::cpu host;
  const cuda::std::mdspan<float, cuda::std::dextents<int, 2>, cuda::std::layout_left> columns(
      thrust::raw_pointer_cast(w.data()), 4, 2);
  const sec::level by{sec::view_of(sec::device{}, columns)};
  CHECK(test::bits_of(sec::allocate(ex, by, sec::sparsity{0.5}).to(host)) == "10011100");
}

TEST_CASE("state moves to the GPU") {
  sec::cpu host;
  sec::gpu ex;
  sec::any_state bits = sec::mask{host, {3}};
  CHECK(bits.on(ex).size() == 3);
  CHECK(bits.location() == ex.space());
  CHECK(test::bits_of(bits.on(host)) == "111");
}

}  // namespace
