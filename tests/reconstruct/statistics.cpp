#include <limits>

#include "layers.hpp"

namespace test {
namespace {

matrix gram_of(const sec::input_statistic<space>& seen) {
  return lower_triangle(matrix_of(on_host(seen).gram()));
}

matrix rows_where(const matrix& all, const flags& kept) {
  std::vector<double> values;
  for (std::int64_t i = 0; i < all.rows * all.columns; ++i) {
    if (kept[i / all.columns]) {
      values.push_back(all.values[i]);
    }
  }
  return {std::ssize(values) / all.columns, values};
}

TEST_CASE("a statistic sums the tokens that count, of any dtype and layout") {
  random source(1);
  for (auto& [name, ex] : executors()) {
    workshop shop(ex);
    const std::int64_t n = source.between(1, 70);
    const sec::dtype type = any_dtype(source);
    const bool channels_first = source.chance(0.5);
    const auto make = [&](std::int64_t width) {
      return tensor(gaussian(source, 30, width).values,
                    channels_first ? extents{1, width, 30} : extents{5, 6, width}, type,
                    any_arrangement(source), source);
    };
    const auto by_tokens = [&](const tensor& values) {
      return channels_first ? transposed(matrix(values.size() / 30, values.values()))
                            : matrix(30, values.values());
    };
    tensor inputs = make(n);
    const tensor dense = make(n);
    const tensor residuals = make(3);
    flags counts = any_flags(source, 30);
    counts[0] = false;
    counts[7] = true;
    inputs.set(0, std::numeric_limits<double>::quiet_NaN());
    guarded_mask tokens({5, 6}, counts);
    const batch one{inputs.view(), dense.view(), tokens.view(), channels_first ? 1 : -1};

    sec::input_statistic seen{ex, n};
    sec::residual_statistic owed{ex, 3, n};
    seen.update(ex, shop.algebra, one);
    owed.update(ex, shop.algebra, residuals.view(), one);
    const matrix x = rows_where(by_tokens(inputs), counts);
    CHECK(seen.tokens() == x.rows);
    CHECK(owed.tokens() == x.rows);
    CHECK(distance(gram_of(seen), lower_triangle(transposed(x) * x)) < 1e-6);
    CHECK(distance(matrix_of(*on_host(seen).cross()),
                   transposed(rows_where(by_tokens(dense), counts) - x) * x) < 1e-5);
    CHECK(distance(matrix_of(on_host(owed).sums()),
                   transposed(rows_where(by_tokens(residuals), counts)) * x) < 1e-5);
  }
}

TEST_CASE("statistics merge, and go on from what was saved") {
  random source(2);
  workshop shop;
  executor& ex = shop.ex;
  const tensor first = tensor_of(gaussian(source, 9, 12));
  const tensor second = tensor_of(gaussian(source, 9, 12));
  const batch drifted{second.view(), first.view()};
  sec::input_statistic whole{ex, 12};
  sec::input_statistic part = whole;
  sec::input_statistic rest = whole;
  sec::input_statistic resumed = whole;
  whole.update(ex, shop.algebra, batch{first.view()});
  CHECK(!whole.cross());
  whole.update(ex, shop.algebra, drifted);
  part.update(ex, shop.algebra, batch{first.view()});
  rest.update(ex, shop.algebra, drifted);
  part.merge(ex, rest);
  resumed.restore(ex, rest.gram(), rest.cross(), rest.tokens());
  resumed.update(ex, shop.algebra, batch{first.view()});
  for (const auto* other : {&part, &resumed}) {
    CHECK(other->tokens() == 18);
    CHECK(distance(gram_of(*other), gram_of(whole)) < 1e-6);
    CHECK(distance(matrix_of(*on_host(*other).cross()), matrix_of(*on_host(whole).cross())) < 1e-6);
  }
  CHECK_ERROR("12 features but the other has 5", whole.merge(ex, sec::input_statistic{ex, 5}));
  CHECK_ERROR("what was saved has shape [9, 12]", whole.restore(ex, first.view(), {}, 3));
  CHECK_ERROR("cannot have seen -1", whole.restore(ex, rest.gram(), {}, -1));
  CHECK(whole.tokens() == 18);
  whole.reset(ex);
  CHECK((whole.tokens() == 0 && !whole.cross() && gram_of(whole).values == matrix(12, 12).values));

  sec::residual_statistic owed{ex, 12, 12};
  sec::residual_statistic twice = owed;
  owed.update(ex, shop.algebra, second.view(), batch{first.view()});
  twice.restore(ex, owed.sums(), owed.tokens());
  twice.merge(ex, owed);
  const matrix once = matrix_of(on_host(owed).sums());
  CHECK(twice.tokens() == 18);
  CHECK(matrix_of(on_host(twice).sums()).values == (once + once).values);
}

TEST_CASE("a window turns images into the patches that a convolution reads") {
  random source(3);
  workshop shop;
  for (const std::int64_t padding : {0, 2}) {
    const tensor images(gaussian(source, 6, 7 * 8).values, {2, 3, 7, 8}, sec::dtype::bfloat16,
                        arrangement::scrambled, source);
    const std::vector<double> pixels = images.values();
    const std::int64_t height = (7 + 2 * padding - 3) / 2 + 1;
    matrix patches(2 * height * 5, 3 * 3 * 2);
    for (std::int64_t token = 0; token < patches.rows; ++token) {
      for (std::int64_t f = 0; f < patches.columns; ++f) {
        const std::int64_t y = token / 5 % height * 2 + f / 2 % 3 - padding;
        const std::int64_t x = token % 5 + f % 2 * 3;
        const std::int64_t plane = token / (5 * height) * 3 + f / 6;
        patches(token, f) = y < 0 || y >= 7 ? 0 : pixels[(plane * 7 + y) * 8 + x];
      }
    }
    batch one{images.view()};
    one.window = sec::convolution_window{sec::shape{3, 2}, sec::shape{2, 1}, sec::shape{padding, 0},
                                         sec::shape{1, 3}};
    sec::input_statistic seen{shop.ex, 18};
    seen.update(shop.ex, shop.algebra, one);
    CHECK(seen.tokens() == patches.rows);
    CHECK(distance(gram_of(seen), lower_triangle(transposed(patches) * patches)) < 1e-6);

    one.window->kernel = sec::shape{3, 3};
    CHECK_ERROR("have 27 features, but the statistic has 18",
                seen.update(shop.ex, shop.algebra, one));
    one.window->kernel = sec::shape{3, 4};
    CHECK_ERROR("reaches beyond images", seen.update(shop.ex, shop.algebra, one));
    one.window->stride = sec::shape{0, 1};
    CHECK_ERROR("the stride is [0, 1]", seen.update(shop.ex, shop.algebra, one));
    one.window->kernel = sec::shape{3};
    CHECK_ERROR("does not fit images", seen.update(shop.ex, shop.algebra, one));
  }
}

TEST_CASE("a batch that is refused adds nothing") {
  random source(4);
  workshop shop;
  executor& ex = shop.ex;
  const matrix x = gaussian(source, 7000, 10);
  sec::input_statistic seen = shop.statistic_of(x);
  const matrix before = gram_of(seen);
  const tensor sound = tensor_of(x);
  for (const std::int64_t index : {3, 65543, 69999}) {
    tensor bad = tensor_of(x);
    bad.set(index, index == 3 ? std::numeric_limits<double>::infinity() : std::nan(""));
    const std::string where =
        "at feature " + std::to_string(index % 10) + " of token " + std::to_string(index / 10);
    CHECK_ERROR("the input is NaN or infinite " + where,
                seen.update(ex, shop.algebra, batch{bad.view()}));
    CHECK_THROWS_AS(seen.update(ex, shop.algebra, batch{sound.view(), bad.view()}), sec::nan_error);
  }
  const tensor narrow = tensor_of(gaussian(source, 4, 9));
  guarded_mask tokens({4}, flags(4, true));
  CHECK_ERROR("must have 10 features", seen.update(ex, shop.algebra, batch{narrow.view()}));
  CHECK_ERROR("the dense input has shape [4, 9]",
              seen.update(ex, shop.algebra, batch{sound.view(), narrow.view()}));
  CHECK_ERROR("7000 tokens but their mask has shape [4]",
              seen.update(ex, shop.algebra, batch{sound.view(), std::nullopt, tokens.view()}));
  CHECK_ERROR("the residual has shape [4, 9]",
              sec::residual_statistic(ex, 9, 10).update(ex, shop.algebra, narrow.view(),
                                                        batch{sound.view()}));
  CHECK_ERROR("not 0", sec::input_statistic(ex, 0));
  CHECK((seen.tokens() == 7000 && !seen.cross() && gram_of(seen).values == before.values));
}

TEST_CASE("sums that the algebra left half done cannot be used") {
  random source(5);
  workshop shop;
  watched_algebra failing(shop.algebra);
  failing.failing_call = 2;
  const tensor x = tensor_of(gaussian(source, 4, 200));
  sec::input_statistic seen{shop.ex, 200};
  CHECK_ERROR("interrupted", seen.update(shop.ex, failing, batch{x.view()}));
  CHECK_ERROR("reset or restore it", seen.update(shop.ex, failing, batch{x.view()}));
  CHECK_ERROR("reset or restore it", seen.gram());
  CHECK_ERROR("reset or restore it", sec::layer_solver{seen});
  seen.reset(shop.ex);
  seen.update(shop.ex, failing, batch{x.view()});
  CHECK(distance(gram_of(seen), gram_of(shop.statistic_of(matrix(4, x.values())))) < 1e-6);
}

}  // namespace
}  // namespace test
