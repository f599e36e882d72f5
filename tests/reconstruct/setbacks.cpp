#include <cmath>
#include <limits>

#include "layers.hpp"

// Statistics of little use, failures and misuse.

namespace test {
namespace {

goal half_in_int4() {
  goal wanted{sec::sparsity{0.5}};
  wanted.grid = sec::int_grid{4};
  return wanted;
}

matrix zeroed_and_rounded(executor& ex, const matrix& weights) {
  tensor w = tensor_of(weights);
  const sec::mask<space> kept = sec::allocate(ex, sec::level{w.view()}, sec::sparsity{0.5});
  const sec::masked<space> sparse{w.view(), kept};
  sec::fake_quantize(ex, sparse,
                     sec::choose_params(ex, sparse, sec::int_grid{4}, sec::channels{0}));
  ex.wait();
  return {weights.rows, w.values()};
}

TEST_CASE("a layer that saw nothing is pruned by magnitude and rounded") {
  random source(30);
  workshop shop;
  const matrix w = gaussian(source, 6, 20);
  for (const std::int64_t tokens : {0, 5}) {
    const solved got = shop.solve(matrix(tokens, 20), w, half_in_int4());
    CHECK(got.weights.values == zeroed_and_rounded(shop.ex, w).values);
    CHECK(got.report().fell_back == sec::fallback::saw_nothing);
    CHECK(got.report().note() == "saw no input; weights only zeroed and rounded");
    CHECK(std::isnan(got.report().error));
  }
}

TEST_CASE("dead inputs keep their weights, and are the first to go") {
  random source(31);
  workshop shop;
  matrix x = activations(source, 60, 20);
  for (std::int64_t token = 0; token < x.rows; ++token) {
    x(token, 3) = x(token, 11) = 0;
  }
  const matrix w = gaussian(source, 6, 20);
  sec::solver_options undamped;
  undamped.damping = undamped.own_damping = 0;
  undamped.scale_candidates = 1;
  goal rounded;
  rounded.grid = sec::int_grid{12};
  const solved got = shop.solve(x, w, rounded, undamped);
  CHECK(got.report().note() == "2 dead inputs");
  const solved pruned = shop.solve(x, w, goal{sec::sparsity{0.1}}, undamped);
  for (std::int64_t row = 0; row < w.rows; ++row) {
    CHECK(std::abs(got.weights(row, 3) - w(row, 3)) < 0.002);
    CHECK((!pruned.kept[row * 20 + 3] && !pruned.kept[row * 20 + 11]));
  }
}

TEST_CASE("few tokens raise the damping") {
  random source(32);
  const matrix x = activations(source, 8, 40);
  const matrix w = gaussian(source, 6, 40);
  const solved got = workshop().solve(x, w, half_in_int4());
  CHECK(got.report().note() == "only 8 tokens, so damped further");
  CHECK(got.report().own_damping == 0.1);
  CHECK(got.report().error ==
        doctest::Approx(output_error(got.weights, w, x)).epsilon(1e-3).scale(0));
}

TEST_CASE("a statistic that will not factor is damped further, and at last given up") {
  random source(33);
  workshop shop;
  const matrix w = gaussian(source, 6, 4);
  const auto solve_under = [&](double coupling, double diagonal) {
    matrix h(4, std::vector<double>(16, coupling));
    for (std::int64_t i = 0; i < 4; ++i) {
      h(i, i) = diagonal;
    }
    const tensor sums = tensor_of(h);
    sec::input_statistic seen{shop.ex, 4};
    seen.restore(shop.ex, sums.view(), std::nullopt, 100);
    sec::layer_solver solver{std::move(seen)};
    sec::solver_options options;
    options.damping = 0.01;
    options.own_damping = 0;
    return shop.solve(solver, w, half_in_int4(), options);
  };
  const sec::layer_report retried = solve_under(1.05, 1).report();
  CHECK((retried.failed_factorisations == 1 && retried.damping == doctest::Approx(0.1)));
  CHECK(retried.note().starts_with("factored only with damping 0.1"));
  for (const double diagonal : {1.0, -1.0}) {
    const solved hopeless = solve_under(5, diagonal);
    CHECK(hopeless.report().note() ==
          "the statistic would not factor; weights only zeroed and rounded");
    CHECK(hopeless.weights.values == zeroed_and_rounded(shop.ex, w).values);
  }
  const solved overflowed = shop.solve(gaussian(source, 9, 4, 1e25), w, half_in_int4());
  CHECK(overflowed.report().fell_back == sec::fallback::would_not_factor);
  CHECK(overflowed.pruned() == 12);
}

TEST_CASE("a correction that is no better is dropped") {
  // The sweep is greedy, so on a few weights it now and then loses to plain rounding.
  random source(34);
  workshop shop;
  const sec::quant_params<space> integers(shop.ex, sec::int_grid{}, 1.0);
  goal wanted;
  wanted.params = &integers;
  int dropped = 0;
  for (int turn = 0; turn < 60; ++turn) {
    const matrix x = activations(source, 6, 4);
    const matrix w = gaussian(source, 1, 4, 3);
    matrix rounded = w;
    for (double& value : rounded.values) {
      value = std::nearbyint(value);
    }
    sec::solver_options options;
    options.polish_passes = 0;
    options.damping = turn % 2;
    options.activation_order = false;
    const solved got = shop.solve(x, w, wanted, options);
    CHECK(output_error(got.weights, w, x) <= output_error(rounded, w, x) * 1.0001);
    if (got.report().fell_back == sec::fallback::no_better) {
      ++dropped;
      CHECK(got.weights.values == rounded.values);
    }
  }
  CHECK(dropped > 0);
}

TEST_CASE("with no correction, Wanda chooses and the other weights stay") {
  random source(35);
  workshop shop;
  const matrix x = activations(source, 50, 20);
  const tensor inputs = tensor_of(x);
  tensor w(gaussian(source, 6, 20).values, {6, 20}, sec::dtype::float64);
  w.set(0, 100.1);
  tensor expected = w;
  sec::wanda_accumulator norms{shop.ex, 20};
  norms.update(shop.ex, inputs.view());
  sec::apply(shop.ex, sec::allocate(shop.ex, sec::wanda{w.view(), norms}, sec::per_row{0.5}),
             expected.view());
  sec::layer_solver solver{shop.statistic_of(x)};
  const solved got =
      shop.solve(solver, w, goal{sec::per_row{0.5}}, sec::solver_options{sec::correction::none});
  CHECK(w.values() == expected.values());
  CHECK((got.report().error == got.report().plain_error && got.report().note().empty()));
}

TEST_CASE("layers that share an input share its factorisations, and a failure changes nothing") {
  random source(36);
  workshop shop;
  const matrix w = gaussian(source, 5, 24);
  const sec::input_statistic seen = shop.statistic_of(activations(source, 50, 24));
  sec::solver_options options;
  options.admm_steps = options.refit_steps = options.scale_candidates = 2;
  const auto run = [&](sec::layer_solver<space>& solver, watched_algebra& algebra, tensor& weight) {
    solver.solve(shop.ex, algebra, weight.view(), half_in_int4(), options);
  };
  sec::layer_solver shared{seen};
  watched_algebra counting(shop.algebra);
  tensor first = tensor_of(w);
  run(shared, counting, first);
  const int calls = counting.calls;
  tensor second = tensor_of(w);
  run(shared, counting, second);
  CHECK(counting.factorisations == 2);  // the sweep's and ADMM's
  CHECK(first.values() == second.values());

  for (int call = 1; call <= calls; ++call) {
    sec::layer_solver solver{seen};
    watched_algebra failing(shop.algebra);
    failing.failing_call = call;
    tensor weight = tensor_of(w);
    CHECK_ERROR("interrupted", run(solver, failing, weight));
    CHECK(weight.values() == w.values);
    run(solver, failing, weight);
    CHECK(weight.values() == first.values());
  }
}

TEST_CASE("a solver says what is wrong with its arguments") {
  random source(37);
  workshop shop;
  sec::layer_solver solver{shop.statistic_of(activations(source, 30, 8))};
  tensor w = tensor_of(gaussian(source, 3, 8));
  const std::vector<double> before = w.values();
  const auto with = [&](auto change) {
    goal wanted{sec::sparsity{0.5}};
    sec::solver_options options;
    change(wanted, options);
    shop.solve(solver, w, wanted, options);
  };
  const sec::quant_params<space> params(shop.ex, sec::int_grid{}, 1.0);
  guarded_mask small({3, 7}, flags(21, true));
  tensor residual = tensor_of(matrix(3, 8));
  residual.set(5, std::nan(""));
  const tensor sideways = tensor_of(matrix(8, 3));
  using options = sec::solver_options;
  CHECK_ERROR("has 3 features, but the statistic has 8",
              with([](goal& g, options&) { g.output_axis = -1; }));
  CHECK_ERROR("has only 24 units",
              with([](goal& g, options&) { g.budget = sec::prune_count{25}; }));
  CHECK_ERROR("the mask has shape [3, 7]",
              with([&](goal& g, options&) { g.within = small.view(); }));
  CHECK_ERROR("needs a grid", with([](goal& g, options&) { g.per = sec::groups{4}; }));
  CHECK_ERROR("not both", with([&](goal& g, options&) {
                g.grid = sec::int_grid{};
                g.params = &params;
              }));
  CHECK_ERROR("the residual has shape [8, 3]",
              with([&](goal& g, options&) { g.residual = sideways.view(); }));
  CHECK_ERROR("the residual at index 5 is NaN",
              with([&](goal& g, options&) { g.residual = residual.view(); }));
  CHECK_ERROR("damping is -1", with([](goal&, options& o) { o.damping = -1; }));
  CHECK_ERROR("admm_steps is 0", with([](goal&, options& o) { o.admm_steps = 0; }));
  CHECK_ERROR("read-only", solver.solve(shop.ex, shop.algebra, std::as_const(w).view(), goal{}));
  CHECK(w.values() == before);

  w.set(9, std::numeric_limits<double>::infinity());
  CHECK_ERROR("the weight at index 9 is NaN, or infinite", shop.solve(solver, w, goal{}));
  tensor vector(before, {24});
  tensor cube(before, {2, 3, 4});
  goal middle;
  middle.output_axis = 1;
  CHECK_ERROR("is no layer", shop.solve(solver, vector, goal{}));
  CHECK_ERROR("on its first or last axis", shop.solve(solver, cube, middle));
}

}  // namespace
}  // namespace test
