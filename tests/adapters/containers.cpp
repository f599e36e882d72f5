// Standard containers, and Thrust's with its C++ device system.

#include <thrust/device_vector.h>
#include <thrust/universal_vector.h>

#include <secateur/adapters/thrust.hpp>

#include "adapters/fixtures.hpp"

namespace {

static_assert(!test::makes_criterion<test::floats> && test::makes_criterion<std::span<float>>);
static_assert(!test::makes_criterion<thrust::device_vector<float>>);
static_assert(!sec::tensor_like<std::vector<bool>> && !sec::tensor_like<decltype("name")>);
static_assert(!sec::tensor_like<std::vector<sec::mask<>>>);
static_assert(std::is_convertible_v<const test::floats&, sec::tensor_view<const float>>);
static_assert(!std::is_convertible_v<const test::floats&, sec::tensor_view<float>>);
static_assert(!sec::detail::same_space<sec::mask<sec::device>, test::floats&>);

TEST_CASE_TEMPLATE("a vector is pruned in place", Vector, std::vector<float>,
                   thrust::host_vector<float>, thrust::device_vector<float>,
                   thrust::universal_vector<float>) {
  const test::floats given = test::weights();
  Vector values(given.begin(), given.end());
  CHECK(test::prune_half(values) == "10100110");
  CHECK(test::floats(values.begin(), values.end()) == test::pruned_weights());
  CHECK(!sec::any_tensor(std::as_const(values)).is_writable());
}

TEST_CASE("arrays and spans are pruned in place") {
  float plain[] = {1, -4, 3, 2};
  CHECK(test::prune_half(plain) == "0110");
  CHECK(test::values_of(plain) == test::floats{0, -4, 3, 0});

  std::array<float, 4> values{1, -4, 3, 2};
  CHECK(test::prune_half(std::span(values).subspan(2)) == "10");
  CHECK(test::values_of(values) == test::floats{1, -4, 3, 0});
}

TEST_CASE("view_of gives contiguous elements another shape") {
  test::floats values = test::weights();
  const sec::tensor_view<float> matrix = sec::view_of(values, {2, 4});
  CHECK(&matrix(1, 2) == &values[6]);
  CHECK_ERROR("a tensor of 8 elements cannot take the shape [3, 3]", sec::view_of(values, {3, 3}));
  CHECK_ERROR("with strides [1, 4] is not contiguous",
              sec::view_of(sec::tensor_view{values.data(), {4, 2}, {1, 4}}, {8}));

  test::floats none;
  CHECK(sec::view_of(none, {0, 3}).shape() == sec::shape{0, 3});
}

}  // namespace
