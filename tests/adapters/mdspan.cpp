#include <cuda/std/mdspan>

#include <secateur/adapters/mdspan.hpp>

#include "adapters/fixtures.hpp"

namespace {

using matrix_extents = cuda::std::dextents<int, 2>;

struct doubling_accessor : cuda::std::default_accessor<float> {
  using offset_policy = doubling_accessor;
  using reference = float;
  static float access(const float* data, std::size_t offset) { return 2 * data[offset]; }
};

static_assert(!sec::tensor_like<cuda::std::mdspan<float, matrix_extents, cuda::std::layout_right,
                                                  doubling_accessor>>);
static_assert(test::makes_criterion<cuda::std::mdspan<const float, matrix_extents>>);
static_assert(std::is_convertible_v<cuda::device_mdspan<float, matrix_extents>,
                                    sec::tensor_view<float, sec::device>>);
static_assert(
    std::is_convertible_v<cuda::host_mdspan<float, matrix_extents>, sec::tensor_view<float>>);

TEST_CASE("an mdspan is pruned in the order of its indices, whatever its layout") {
  test::floats values = test::weights();
  CHECK(test::prune_half(cuda::std::mdspan(values.data(), 2, 4)) == "10100110");
  CHECK(values == test::pruned_weights());

  values = test::weights();
  CHECK(test::prune_half(cuda::std::mdspan<float, matrix_extents, cuda::std::layout_left>(
            values.data(), 4, 2)) == "10011100");
  CHECK(values == test::pruned_weights());

  values = test::weights();
  const cuda::std::layout_stride::mapping<matrix_extents> odd(matrix_extents(2, 2),
                                                              cuda::std::array{4, 2});
  CHECK(test::prune_half(cuda::std::mdspan(values.data() + 1, odd)) == "0011");
  CHECK(values == test::floats{8, 0, -7, 0, 3, 6, -5, 4});
}

TEST_CASE("an mdspan may be a scalar, empty, or on a GPU") {
  float value = 3;
  CHECK(test::values_of(cuda::std::mdspan<float, cuda::std::extents<int>>(&value)) ==
        test::floats{3});
  CHECK(sec::view_of(cuda::std::mdspan<float, matrix_extents>(nullptr, 0, 3)).shape() ==
        sec::shape{0, 3});
  CHECK(sec::view_of(sec::device{1}, cuda::std::mdspan(&value, 1)).space() == sec::device{1});
}

}  // namespace
