// The public spellings on typed views, with inputs small enough to work out by hand.

#include <doctest/doctest.h>

#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <vector>

#include <secateur/secateur.hpp>

#include "support/errors.hpp"
#include "support/tensor.hpp"

namespace test {
namespace {

template <class Budget>
std::string level_mask(std::vector<float> values, const sec::shape& shape, const Budget& budget) {
  sec::cpu ex;
  return to_text(
      sec::allocate(ex, sec::level{sec::tensor_view{values.data(), shape}}, budget).view());
}

TEST_CASE("equal weights go in index order") {
  CHECK(level_mask(std::vector(8, 1.0F), {8}, sec::sparsity{0.5}) == "00001111");
  CHECK(level_mask({0.0F, -0.0F, 0.0F, -0.0F}, {4}, sec::prune_count{2}) == "0011");
}

TEST_CASE("the count is the share rounded half to even") {
  CHECK(sec::sparsity{0.29}.count_of(100) == 29);
  CHECK(sec::sparsity{0.57}.count_of(100) == 57);
  CHECK(sec::sparsity{0.5}.count_of(5) == 2);
  CHECK(sec::sparsity{0.5}.count_of(7) == 4);
  CHECK(sec::sparsity{0.1}.count_of(25) == 2);
  CHECK(sec::sparsity{0.75}.count_of(std::int64_t{1} << 40) == std::int64_t{3} << 38);
}

TEST_CASE("sparsity 0 keeps all, 1 prunes all, and an empty tensor has an empty mask") {
  CHECK(level_mask({1, 2, 3}, {3}, sec::sparsity{0}) == "111");
  CHECK(level_mask({1, 2, 3}, {3}, sec::sparsity{1}) == "000");
  CHECK(level_mask({}, {0, 4}, sec::sparsity{0.5}) == "");
  CHECK(level_mask({5}, {}, sec::sparsity{0.6}) == "0");
}

TEST_CASE("repeating a target changes nothing, and the mask keeps its address") {
  sec::cpu ex;
  float values[] = {1, 2, 3, 4, 5, 6, 7};
  const sec::tensor_view w{values, {7}};
  sec::mask bits = sec::allocate(ex, sec::level{w}, sec::sparsity{0.5});
  const auto* const address = bits.view().data();
  values[0] = 100;
  sec::tighten(ex, sec::level{w}, sec::sparsity{0.5}, bits);
  CHECK(to_text(bits.view()) == "0000111");
  CHECK(bits.view().data() == address);
}

TEST_CASE("a budget that cannot be met says why") {
  CHECK_ERROR("sparsity{-0.1}: the share to prune must be in [0, 1]", sec::sparsity{-0.1});
  CHECK_ERROR("sparsity{1.5}", sec::sparsity{1.5});
  CHECK_ERROR("per_row{50}", sec::per_row{50});
  CHECK_ERROR("global{nan}", sec::global{std::nan("")});
  CHECK_ERROR("secateur: n_of_m{5, 4}: cannot keep 5 of every 4 weights", sec::n_of_m{5, 4});
  CHECK_ERROR("M must be in [1, 64]", sec::n_of_m{2, 65});
  CHECK_ERROR("cannot be negative", sec::prune_count{-1});
  CHECK_ERROR("prune_count{4}: the tensor has only 3 units",
              level_mask({1, 2, 3}, {3}, sec::prune_count{4U}));
  CHECK_ERROR("shape [3] has no axis 1", level_mask({1, 2, 3}, {3}, sec::per_row{0.5, 1}));

  sec::cpu ex;
  float values[4] = {};
  const sec::l1 filters{sec::tensor_view{values, {2, 2}}, sec::channels{0}};
  CHECK_ERROR("per_row cannot rank whole channels", sec::allocate(ex, filters, sec::per_row{0.5}));
  CHECK_ERROR("n_of_m cannot rank whole channels", sec::allocate(ex, filters, sec::n_of_m{1, 2}));
  sec::mask other{ex, {4}};
  CHECK_ERROR("mask has shape [4] but tensor 0 has shape [2, 2]",
              sec::tighten(ex, filters, sec::sparsity{0.5}, other));
}

TEST_CASE("a NaN is an error with its tensor and index, and tightening then changes no mask") {
  CHECK_ERROR("index 0 of tensor 0 is NaN", level_mask({NAN, 1, 2, 3}, {4}, sec::sparsity{0.5}));
  sec::cpu ex;
  float a[] = {1, 2, 3, 4};
  float b[] = {1, 2, NAN, 4};
  const std::array criteria{sec::level{sec::tensor_view{a, {4}}},
                            sec::level{sec::tensor_view{b, {4}}}};
  std::vector masks(2, sec::mask{ex, {4}});
  try {
    sec::tighten(ex, criteria, sec::global{0.5}, masks);
    FAIL("no error");
  } catch (const sec::nan_error& failure) {
    CHECK(failure.tensor() == 1);
    CHECK(failure.index() == 2);
  }
  CHECK(masks == std::vector(2, sec::mask{ex, {4}}));
  masks.pop_back();
  CHECK_ERROR("2 criteria need as many masks", sec::tighten(ex, criteria, sec::global{0.5}, masks));
}

TEST_CASE("global has no regard for which tensor a weight is in") {
  sec::cpu ex;
  float a[] = {.01F, .02F, .03F, .04F};
  float b[] = {1, 2, 3, 4};
  const std::vector criteria{sec::level{sec::tensor_view{a, {4}}},
                             sec::level{sec::tensor_view{b, {2, 2}}}};
  const std::vector masks = sec::allocate(ex, criteria, sec::global{0.625});
  CHECK(to_text(masks[0].view()) == "0000");
  CHECK(to_text(masks[1].view()) == "0111");
}

TEST_CASE("N:M groups the input axis, and a short last group keeps what it can") {
  CHECK(level_mask({6, 1, 5, 2, 3, 4}, {1, 6}, sec::n_of_m{2, 4}) == "101011");
  CHECK(level_mask({6, 1, 5, 2, 3, 4}, {6}, sec::n_of_m{2, 4}) == "101011");
  CHECK(level_mask({1, 8, 2, 7, 3, 6, 4, 5}, {1, 4, 1, 2}, sec::n_of_m{2, 4}) == "01011010");
}

TEST_CASE("a channels-last convolution gets the mask of the contiguous one") {
  sec::cpu ex;
  random source(1);
  std::vector<float> plain(std::size_t{8} * 4 * 3 * 3);
  std::vector<float> last(plain.size());
  const sec::tensor_view a{plain.data(), {8, 4, 3, 3}};
  const sec::tensor_view b{last.data(), {8, 4, 3, 3}, {36, 1, 12, 4}};
  for (std::int64_t i = 0; i < a.size(); ++i) {
    a[i] = b[i] = static_cast<float>(source.between(0, 9));
  }
  CHECK(sec::allocate(ex, sec::level{a}, sec::n_of_m{2, 4}) ==
        sec::allocate(ex, sec::level{b}, sec::n_of_m{2, 4}));
  CHECK(sec::allocate(ex, sec::level{a}, sec::sparsity{0.5}) ==
        sec::allocate(ex, sec::level{b}, sec::sparsity{0.5}));
}

TEST_CASE("the bias goes with its channel") {
  sec::cpu ex;
  float weight[] = {1, 1, 3, 3};
  float bias[] = {5, 5};
  const sec::tensor_view w{weight, {2, 2}};
  const sec::mask filters = sec::allocate(ex, sec::l1{w, sec::channels{0}}, sec::prune_count{1});
  sec::apply(ex, filters, w);
  sec::apply(ex, sec::channel_mask(ex, filters), sec::tensor_view{bias, {2}});
  CHECK(weight[0] + weight[1] + bias[0] == 0);
  CHECK(weight[2] + weight[3] + bias[1] == 11);
}

TEST_CASE("apply refuses an output that it could only garble") {
  sec::cpu ex;
  float data[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  double wide[4] = {};
  const sec::mask bits{ex, {2, 2}};
  const sec::tensor_view w{data, {2, 2}};
  CHECK_ERROR("overlaps", sec::apply(ex, bits, w, sec::tensor_view{data + 1, {2, 2}}));
  CHECK_ERROR("overlaps", sec::apply(ex, bits, w, sec::tensor_view{data, {2, 2}, {1, 2}}));
  CHECK_ERROR("share memory", sec::apply(ex, bits, sec::tensor_view{data, {2, 2}, {0, 1}}));
  CHECK_ERROR("float32 but the output is float64",
              sec::apply(ex, bits, w, sec::tensor_view{wide, {2, 2}}));
  CHECK_ERROR("the tensor has shape [4]", sec::apply(ex, bits, sec::tensor_view{data, {4}}));
  CHECK_ERROR("read-only", sec::apply(ex, bits, sec::any_view{sec::tensor_view<const float>(w)}));
  sec::apply(ex, bits, sec::tensor_view{data, {2, 2}, {4, 2}},
             sec::tensor_view{data + 1, {2, 2}, {4, 2}});
  CHECK(std::vector(data, data + 8) == std::vector<float>{1, 1, 3, 3, 5, 5, 7, 7});
}

TEST_CASE("typed views of different types mix in one criterion") {
  sec::cpu ex;
  const sec::bfloat16 weight[] = {sec::bfloat16(1), sec::bfloat16(2), sec::bfloat16(3),
                                  sec::bfloat16(4)};
  const float gradient[] = {8, -3, 1, 0.25F};
  const sec::tensor_view w{weight, {2, 2}};
  const sec::tensor_view g{gradient, {2, 2}};
  CHECK(to_text(sec::allocate(ex, sec::taylor_fo{w, g}, sec::per_row{0.5}).view()) == "1010");
  float out[4] = {};
  sec::scores(ex, sec::taylor_fo{w, g}, sec::tensor_view{out, {2, 2}, {1, 2}});
  CHECK(std::vector(out, out + 4) == std::vector<float>{64, 9, 36, 1});
  CHECK_ERROR("grid of shape [2, 2]",
              sec::scores(ex, sec::taylor_fo{w, g}, sec::tensor_view{out, {4}}));
}

TEST_CASE("what the user's functor throws on any thread reaches the caller") {
  sec::cpu ex{{.threads = 4}};
  std::vector<float> values(1 << 18, 1);
  values[200001] = -1;
  const sec::score picky{[](float w) { return w < 0 ? throw std::domain_error("negative") : w; },
                         sec::tensor_view{values.data(), {values.size()}}};
  sec::mask bits{ex, picky.shape()};
  CHECK_THROWS_AS(sec::tighten(ex, picky, sec::sparsity{0.5}, bits), std::domain_error);
  CHECK(sec::count_pruned(ex, bits) == 0);
  values[200001] = 1;
  sec::tighten(ex, picky, sec::sparsity{0.5}, bits);
  CHECK(sec::count_pruned(ex, bits) == 1 << 17);
}

TEST_CASE("a mask is a value that outlives its executor") {
  sec::mask<sec::host> kept;
  {
    sec::cpu ex;
    sec::mask original{ex, {3}};
    kept = original;
    sec::mask_not(ex, original, original);
    CHECK(kept != original);
    CHECK(sec::hash(ex, sec::mask{ex, {2, 3}}) != sec::hash(ex, sec::mask{ex, {3, 2}}));
  }
  CHECK(to_text(kept.view()) == "111");
}

}  // namespace
}  // namespace test
