#include <cmath>

#include "layers.hpp"

// Each method against its float64 form.

namespace test {
namespace {

sec::solver_options textbook(sec::correction method) {
  sec::solver_options options;
  options.method = method;
  options.damping = 0.01;
  options.own_damping = 0.002;
  options.scale_candidates = 1;
  options.polish_passes = 0;
  options.refit_steps = 0;
  return options;
}

matrix textbook_gram(const matrix& x) { return damped_gram(x, 0.01, 0.002); }

/// As the papers round to symmetric int4, with one scale for each group of 16 in a row.
double to_int4(const matrix& scales, std::int64_t row, std::int64_t column, double value) {
  const double scale = scales(row, column / 16);
  return std::clamp(std::nearbyint(value / scale), -8.0, 7.0) * scale;
}

goal int4_in_groups() {
  goal wanted;
  wanted.grid = sec::int_grid{4};
  wanted.per = sec::groups{16};
  return wanted;
}

matrix scales_of(const solved& got) {
  return matrix_of(on_host(got.result.quantized->params()).scales());
}

TEST_CASE("the sweep gives GPTQ's weights, in either order and on every executor") {
  random source(10);
  const matrix x = activations(source, 400, 272);
  const matrix w = gaussian(source, 67, 272);
  const matrix h = textbook_gram(x);
  std::optional<matrix> wanted[2];
  int turn = 0;
  for (auto& [name, ex] : executors()) {
    const bool by_size = turn++ % 2 != 0;
    sec::solver_options options = textbook(sec::correction::sweep);
    options.activation_order = by_size;
    const solved got = workshop(ex).solve(x, w, int4_in_groups(), options);
    std::optional<matrix>& expected = wanted[by_size ? 1 : 0];
    if (!expected) {
      const extents order = order_by(272, [&](std::int64_t i) { return by_size ? -h(i, i) : 0; });
      const matrix scales = scales_of(got);
      expected =
          surgeon(w, h, order, 1, {}, [&](std::int64_t row, std::int64_t column, double value) {
            return to_int4(scales, row, column, value);
          });
    }
    CHECK(share_apart(got.weights, *expected) < 0.03);
    CHECK(got.report().error ==
          doctest::Approx(output_error(*expected, w, x)).epsilon(0.01).scale(0));
    CHECK(got.report().note() == "");
  }
}

TEST_CASE("the sweep gives SparseGPT's weights under 2:4, also while it rounds") {
  random source(11);
  const matrix x = activations(source, 200, 144);
  const matrix w = gaussian(source, 40, 144);
  for (const bool rounds : {false, true}) {
    goal wanted = rounds ? int4_in_groups() : goal{};
    wanted.budget = sec::n_of_m{2, 4};
    sec::solver_options options = textbook(sec::correction::sweep);
    options.activation_order = false;
    const solved got = workshop().solve(x, w, wanted, options);
    const matrix scales = rounds ? scales_of(got) : matrix(1, 1);
    const matrix expected = sparse_gpt(
        w, textbook_gram(x), 2, 4, [&](std::int64_t row, std::int64_t column, double value) {
          return rounds ? to_int4(scales, row, column, value) : value;
        });
    CHECK(share_apart(got.weights, expected) < 0.05);
  }
}

TEST_CASE("under a share, the sweep loses less than SparseGPT's one choice for a block") {
  random source(17);
  const matrix x = activations(source, 200, 96);
  const matrix w = gaussian(source, 20, 96);
  sec::solver_options options = textbook(sec::correction::sweep);
  options.activation_order = false;
  const solved got = workshop().solve(x, w, goal{sec::per_row{0.75}}, options);
  const matrix once = sparse_gpt(w, textbook_gram(x), 24, 96,
                                 [](std::int64_t, std::int64_t, double value) { return value; });
  CHECK(output_error(got.weights, w, x) < 0.95 * output_error(once, w, x));
}

TEST_CASE("ADMM gives the paper's weights") {
  random source(12);
  const matrix x = activations(source, 200, 140);
  const matrix w = gaussian(source, 12, 140);
  sec::solver_options options = textbook(sec::correction::admm);
  options.admm_steps = 12;
  options.admm_penalty = 0.5;
  const solved got = workshop().solve(x, w, goal{sec::sparsity{0.6}}, options);
  CHECK(share_apart(got.weights, admm(w, textbook_gram(x), 0.6, 12, 0.5)) < 0.2);
}

TEST_CASE("a refit is the least-squares solution under a mask") {
  random source(13);
  const matrix x = activations(source, 100, 40);
  const matrix w = gaussian(source, 9, 40);
  flags kept(w.values.size());
  for (std::size_t i = 40; i < kept.size(); ++i) {
    kept[i] = i < 80 || source.chance(0.6);  // one output keeps nothing, and one all
  }
  guarded_mask bits({9, 40}, kept);
  goal wanted;
  wanted.within = bits.view();
  sec::solver_options options = textbook(sec::correction::best);
  const matrix expected = least_squares(w, textbook_gram(x), kept);
  options.admm_steps = 1;
  options.refit_steps = 200;
  const solved got = workshop().solve(x, w, wanted, options);
  CHECK(got.kept == kept);
  CHECK(distance(got.weights, expected) < 2e-3);
}

TEST_CASE("the refit after whole inputs go is exact, with no iteration") {
  random source(14);
  const matrix x = activations(source, 200, 150);
  const matrix w = gaussian(source, 5, 150);
  goal wanted{sec::sparsity{0.4}, sec::channels{1}};
  workshop shop;
  const solved chosen = shop.solve(x, w, wanted, textbook(sec::correction::admm));
  const matrix expected = least_squares(w, textbook_gram(x), chosen.kept);
  CHECK(chosen.pruned() == 60 * 5);
  CHECK(distance(chosen.weights, expected) < 1e-4);

  guarded_mask bits({5, 150}, chosen.kept);
  wanted = goal{};
  wanted.within = bits.view();
  CHECK(distance(shop.solve(x, w, wanted, textbook(sec::correction::best)).weights, expected) <
        1e-4);
}

TEST_CASE("aiming fits the dense outputs and the residual") {
  random source(15);
  workshop shop;
  const matrix dense = activations(source, 120, 30);
  const matrix x = dense + gaussian(source, 120, 30, 0.2);
  const matrix r = gaussian(source, 120, 7);
  const matrix w = gaussian(source, 7, 30);
  const tensor given[] = {tensor_of(x), tensor_of(dense), tensor_of(r)};
  const batch one{given[0].view(), given[1].view()};
  sec::input_statistic seen{shop.ex, 30};
  sec::residual_statistic owed{shop.ex, 7, 30};
  seen.update(shop.ex, shop.algebra, one);
  owed.update(shop.ex, shop.algebra, given[2].view(), one);
  sec::layer_solver solver{seen};
  sec::solver_options options = textbook(sec::correction::best);
  const auto step_for = [&](const matrix& missing) {
    return missing * x * inverse(textbook_gram(x));
  };
  const matrix drift = w * transposed(dense - x);

  goal wanted;
  CHECK(distance(shop.solve(solver, w, wanted, options).weights - w, step_for(drift)) < 1e-3);
  wanted.residual = owed.sums();
  const matrix step = step_for(drift + transposed(r));
  CHECK(distance(shop.solve(solver, w, wanted, options).weights - w, step) < 1e-3);
  sec::layer_solver undrifted{shop.statistic_of(x)};
  CHECK(distance(shop.solve(undrifted, w, wanted, options).weights - w, step_for(transposed(r))) <
        1e-3);
  options.aim = 0;
  CHECK(shop.solve(solver, w, wanted, options).weights.values == w.values);

  options.aim = 0.5;
  wanted.output_axis = 1;
  const matrix half = transposed(shop.solve(solver, transposed(w), wanted, options).weights) - w;
  CHECK(distance(half + half, step) < 1e-3);

  options.aim = 1;
  wanted.budget = sec::sparsity{0.5};
  const solved pruned = shop.solve(solver, transposed(w), wanted, options);
  CHECK(pruned.report().error ==
        doctest::Approx(output_error(transposed(pruned.weights), w + step, x))
            .epsilon(1e-3)
            .scale(0));
}

TEST_CASE("searching scales and polishing each lower the error") {
  random source(16);
  workshop shop;
  const matrix w = gaussian(source, 24, 160);
  sec::layer_solver solver{shop.statistic_of(activations(source, 300, 160))};
  goal wanted = int4_in_groups();
  wanted.grid = sec::int_grid{3};
  wanted.per = sec::groups{80};
  sec::solver_options options = textbook(sec::correction::sweep);
  const double swept = shop.solve(solver, w, wanted, options).report().error;
  options.scale_candidates = 8;
  const double searched = shop.solve(solver, w, wanted, options).report().error;
  options.polish_passes = 2;
  CHECK(searched < 0.97 * swept);
  CHECK(shop.solve(solver, w, wanted, options).report().error < 0.995 * searched);
}

}  // namespace
}  // namespace test
