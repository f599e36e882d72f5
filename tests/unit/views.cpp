#include <doctest/doctest.h>

#include <cstdint>
#include <limits>
#include <type_traits>
#include <vector>

#include <secateur/core/any_view.hpp>
#include <secateur/core/unit.hpp>
#include <secateur/mask/mask_view.hpp>

#include "support/errors.hpp"

namespace {

namespace sec = secateur;

static_assert(std::is_trivially_copyable_v<sec::tensor_view<float, sec::device>>);
static_assert(std::is_trivially_copyable_v<sec::any_view<sec::device>>);
static_assert(std::is_trivially_copyable_v<sec::mask_view<sec::device>>);
static_assert(std::is_trivially_copyable_v<sec::writable_mask_view<sec::device>>);

TEST_CASE("shapes take any integer type and refuse what does not fit") {
  CHECK(sec::shape{std::size_t{2}, short{3}, 4L} == sec::shape(std::vector<unsigned>{2, 3, 4}));
  CHECK(sec::shape{}.size() == 1);
  CHECK(sec::shape{5, 0}.size() == 0);
  CHECK(sec::shape{1 << 20, 1 << 20}.size() == std::int64_t{1} << 40);
  CHECK_ERROR("shape [2, -1] has a negative extent", sec::shape{2, -1});
  CHECK_ERROR("18446744073709551615 is out of range",
              sec::shape{std::numeric_limits<std::uint64_t>::max()});
  CHECK_ERROR("2^60 elements", sec::shape{1 << 30, 1 << 30, 1 << 30});
  CHECK_ERROR("at most 8 axes", sec::shape(std::vector(9, 1)));
}

TEST_CASE("a view indexes in row-major order whatever its strides") {
  float data[] = {0, 1, 2, 3, 4, 5};
  const sec::tensor_view plain{data, {2, 3}};
  static_assert(std::is_same_v<decltype(plain), const sec::tensor_view<float, sec::host>>);
  const sec::tensor_view transposed{data, {3, 2}, {1, 3}};
  const sec::tensor_view<const float> reversed = sec::tensor_view{data + 5, {6}, {-1}};
  CHECK(plain.is_contiguous());
  CHECK_FALSE(transposed.is_contiguous());
  CHECK(sec::tensor_view{data, {1, 6}, {99, 1}}.is_contiguous());
  CHECK(plain(1, 2) == 5);
  CHECK(transposed[1] == 3);
  CHECK(transposed(2, 0) == 2);
  CHECK(reversed[1] == 4);
  CHECK(sec::tensor_view{data + 2, {}}() == 2);
  CHECK_ERROR("needs 2 strides", sec::tensor_view{data, {2, 3}, {1}});
  CHECK_ERROR("spans 2^60", sec::tensor_view{data, {4}, {std::int64_t{1} << 62}});
  CHECK_ERROR("null pointer", sec::tensor_view<float>{nullptr, {1}});

  const sec::tensor_view on_gpu{sec::device{1}, data, {2, 3}};
  static_assert(std::is_same_v<decltype(on_gpu), const sec::tensor_view<float, sec::device>>);
  CHECK(sec::any_view{on_gpu}.space().ordinal == 1);
}

TEST_CASE("any_view checks type, constness and alignment when it gives them back") {
  sec::half data[] = {sec::half(1), sec::half(2), sec::half(3)};
  const sec::any_view writable{sec::tensor_view{data, {3}}};
  const sec::any_view read_only{static_cast<const void*>(data), sec::dtype::float16, {3}};
  const sec::any_view shifted{writable.data() + 1, sec::dtype::float16, {2}};
  CHECK(writable[2] == 3);
  CHECK(writable.as<sec::half>().data() == data);
  CHECK(read_only.as<const sec::half>()[1] == 2.0F);
  CHECK_ERROR("float16 cannot be read as float32", writable.as<float>());
  CHECK_ERROR("read-only", read_only.as<sec::half>());
  CHECK_ERROR("not aligned", shifted.as<const sec::half>());
}

TEST_CASE("a tiling has ragged edges and numbers its units in row-major order") {
  const sec::tiling tiles({5, 7}, sec::blocks{2, 3});
  CHECK(tiles.grid() == sec::shape{3, 3});
  CHECK(tiles.unit_of(2 * 7 + 3) == 4);
  CHECK(tiles.unit_of(34) == 8);
  CHECK(sec::tiling({4, 5, 6}, sec::channels{-2}).grid() == sec::shape{1, 5, 1});
  CHECK(sec::tiling({4, 5}, sec::whole_tensor{}).grid().size() == 1);
  CHECK(sec::tiling({4, 0}, sec::channels{0}).grid().size() == 0);
  CHECK_ERROR("shape [4, 5] has no axis 2", sec::tiling({4, 5}, sec::channels{2}));
  CHECK_ERROR("blocks [2] do not tile shape [4, 5]", sec::tiling({4, 5}, sec::blocks{2}));
  CHECK_ERROR("positive extent", sec::tiling({4, 5}, sec::blocks{2, 0}));
}

TEST_CASE("a read-only mask takes packed bytes; a writable one needs whole aligned words") {
  const std::uint8_t bytes[] = {0b00000101, 0b11111110};
  const sec::mask_view bits{bytes, sizeof bytes, {2, 5}};
  CHECK(bits[0]);
  CHECK_FALSE(bits[1]);
  CHECK(bits[9]);
  CHECK(bits.word(0) == 0b1000000101);
  CHECK(sec::mask_bytes(0) == 0);
  CHECK(sec::mask_bytes(65U) == 16);
  CHECK_ERROR("needs 3 bytes but was given 2", sec::mask_view{bytes, 2, {17}});

  alignas(8) std::uint8_t storage[16] = {};
  CHECK_ERROR("mask_bytes(10) = 8 bytes but was given 2",
              sec::writable_mask_view{storage, 2, {10}});
  CHECK_ERROR("aligned to 8", sec::writable_mask_view{storage + 1, 8, {10}});
}

}  // namespace
