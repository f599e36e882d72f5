#include "layers.hpp"

// Whatever the goal, the result meets it exactly, is what the report says, and beats the plain way.

namespace test {
namespace {

/// A weight of any dtype and layout, with its inputs.
struct any_layer {
  any_layer(random& source, const extents& shape, bool is_last)
      : outputs(is_last ? shape.back() : shape.front()),
        output_axis(is_last ? static_cast<int>(shape.size()) - 1 : 0),
        x(activations(source, 2 * product(shape) / outputs, product(shape) / outputs)),
        weight(gaussian(source, 1, product(shape)).values, shape, any_dtype(source),
               any_arrangement(source), source),
        dense(by_outputs(weight)) {}

  [[nodiscard]] matrix by_outputs(const tensor& values) const {
    return output_axis == 0 ? matrix(outputs, values.values())
                            : transposed(matrix(x.columns, values.values()));
  }
  [[nodiscard]] double error_of(const tensor& values) const {
    return output_error(by_outputs(values), dense, x);
  }

  solved solve(workshop& shop, goal wanted, const sec::solver_options& options) {
    wanted.output_axis = output_axis;
    sec::layer_solver solver{shop.statistic_of(x)};
    solved got = shop.solve(solver, weight, wanted, options);
    CHECK(got.report().note() == "");
    CHECK(got.report().error == doctest::Approx(error_of(weight)).epsilon(1e-3).scale(0));
    CHECK(got.report().error < got.report().plain_error);
    bool are_zero = true;
    for (std::size_t i = 0; i < got.kept.size(); ++i) {
      const double value = got.weights.values[i];
      are_zero = are_zero && (got.kept[i] || (value == 0 && !std::signbit(value)));
    }
    CHECK(are_zero);
    if (got.result.quantized) {
      tensor again(std::vector<double>(weight.size()), weight.shape(), weight.dtype());
      sec::dequantize(shop.ex, *got.result.quantized, again.view());
      shop.ex.wait();
      CHECK(same_bits(again.values(), weight.values()));
    }
    return got;
  }

  std::int64_t outputs;
  int output_axis;
  matrix x;
  tensor weight;
  matrix dense;
};

sec::solver_options briefly(sec::correction method) {
  sec::solver_options options;
  options.method = method;
  options.scale_candidates = 4;
  options.admm_steps = 6;
  options.refit_steps = 3;
  return options;
}

/// How many each unit keeps.
extents kept_in_each(const flags& kept, const extents& shape, const sec::unit& by) {
  const sec::tiling units(shape, by);
  extents counts(units.grid().size());
  for (std::int64_t i = 0; i < std::ssize(kept); ++i) {
    counts[units.unit_of(i)] += kept[i] ? 1 : 0;
  }
  return counts;
}

TEST_CASE("every budget is met exactly, with less error than zeroing alone") {
  random source(20);
  workshop shop;
  for (const sec::correction method : {sec::correction::sweep, sec::correction::admm}) {
    for (int turn = 0; turn < 14; ++turn) {
      const bool is_last = turn % 2 != 0;
      const extents shape = source.chance(0.5) ? (is_last ? extents{139, 9} : extents{9, 139})
                            : is_last          ? extents{3, 2, 11, 10}
                                               : extents{10, 11, 3, 2};
      any_layer layer(source, shape, is_last);
      const int out = layer.output_axis;
      const int in = is_last ? out - 1 : 1;
      struct example {
        sec::layer_budget given;
        sec::layer_budget placed;
        sec::unit counted_in;
        sec::unit unit = {};
      };
      const example examples[] = {
          {sec::sparsity{0.55}, sec::sparsity{0.55}, sec::whole_tensor{}},
          {sec::prune_count{301}, sec::prune_count{301}, sec::whole_tensor{}},
          {sec::per_row{0.4}, sec::per_row{0.4, out}, sec::channels{out}},
          {sec::per_row{0.4, in}, sec::per_row{0.4, in}, sec::channels{in}},
          {sec::n_of_m{2, 4}, sec::n_of_m{2, 4, in}, sec::groups{4, in}},
          {sec::n_of_m{3, 5, out}, sec::n_of_m{3, 5, out}, sec::groups{5, out}},
          {sec::sparsity{0.5}, sec::sparsity{0.5}, sec::whole_tensor{},
           sec::groups{2, is_last ? out : 0}}};
      const example& one = examples[turn / 2];
      INFO("method ", static_cast<int>(method), ", turn ", turn);

      tensor zeroed = layer.weight;
      sec::mask<space> plain;
      std::visit(
          [&](const auto& budget) {
            if constexpr (sec::tensor_budget<std::decay_t<decltype(budget)>>) {
              plain = sec::allocate(shop.ex, sec::l2{zeroed.view(), one.unit}, budget);
            }
          },
          one.placed);
      sec::apply(shop.ex, plain, zeroed.view());
      shop.ex.wait();

      const solved got = layer.solve(shop, goal{one.given, one.unit}, briefly(method));
      CHECK(got.report().error < layer.error_of(zeroed));
      if (turn / 2 < 6) {
        CHECK(kept_in_each(got.kept, shape, one.counted_in) ==
              kept_in_each(flags_of(plain), shape, one.counted_in));
      } else {
        const extents counts = kept_in_each(got.kept, shape, one.unit);
        CHECK(std::count(counts.begin(), counts.end(), 0) ==
              sec::sparsity{0.5}.count_of(std::ssize(counts)));
      }
    }
  }
}

TEST_CASE("what a mask has pruned stays pruned") {
  random source(21);
  workshop shop;
  for (const sec::correction method : {sec::correction::sweep, sec::correction::admm}) {
    for (const sec::layer_budget& budget :
         {sec::layer_budget{sec::sparsity{0.5}}, sec::layer_budget{sec::n_of_m{2, 4}}}) {
      any_layer layer(source, {6, 48}, false);
      flags before(288);
      for (std::size_t i = 0; i < before.size(); ++i) {
        before[i] = i % 5 != 0;
      }
      guarded_mask bits({6, 48}, before);
      const solved got = layer.solve(shop, goal{budget, sec::unit{}, bits.view()}, briefly(method));
      CHECK(got.pruned() == 144);
      CHECK(std::equal(before.begin(), before.end(), got.kept.begin(), std::greater_equal<>()));
    }
  }
}

TEST_CASE("every grid gives codes for the written weights, with less error than rounding alone") {
  using enum sec::float_format;
  random source(22);
  workshop shop;
  const sec::any_grid grids[] = {
      sec::int_grid{2},
      sec::int_grid{4, true, true, true, sec::dtype::float16},
      sec::int_grid{3, false, false, false, sec::dtype::bfloat16, sec::scaling::division},
      sec::int_grid{8},
      sec::float_grid{fp8_e4m3},
      sec::float_grid{fp8_e5m2},
      sec::float_grid{mxfp8_e4m3},
      sec::float_grid{mxfp8_e5m2},
      sec::float_grid{mxfp4},
      sec::float_grid{nvfp4}};
  for (const sec::any_grid& grid : grids) {
    for (const bool is_last : {false, true}) {
      INFO(to_string(grid), ", outputs last: ", is_last);
      const bool is_matrix = source.chance(0.7);
      any_layer layer(source,
                      is_last ? (is_matrix ? extents{70, 11} : extents{2, 35, 11})
                              : (is_matrix ? extents{11, 70} : extents{11, 35, 2}),
                      is_last);
      const int in = is_last ? layer.output_axis - 1 : 1;
      goal wanted;
      wanted.grid = grid;
      sec::unit per = sec::groups{grid == sec::any_grid(sec::float_grid{nvfp4}) ? 16 : 32, in};
      if (grid.standard_unit().spans_tensor()) {
        wanted.per = per = source.pick<sec::unit>(
            {sec::whole_tensor{}, sec::channels{in}, sec::channels{layer.output_axis},
             sec::groups{8, in}, is_matrix ? sec::blocks{4, 9} : sec::blocks{2, 9, 2}});
      }
      const bool is_double = layer.weight.dtype() == sec::dtype::float64;  // it rounds as a float
      tensor rounded(layer.weight.values(), layer.weight.shape(),
                     is_double ? sec::dtype::float32 : layer.weight.dtype());
      sec::fake_quantize(shop.ex, rounded.view(),
                         sec::choose_params(shop.ex, rounded.view(), grid, per));
      shop.ex.wait();

      sec::solver_options options = briefly(sec::correction::best);
      options.polish_passes = is_last ? 1 : 0;
      const solved got = layer.solve(shop, wanted, options);
      CHECK(got.report().plain_error ==
            doctest::Approx(layer.error_of(rounded)).epsilon(1e-3).scale(0));
      CHECK(got.result.quantized->params().units() == sec::tiling(layer.weight.shape(), per));
    }
  }
}

TEST_CASE("pruning and rounding go together, also on scales that are given") {
  random source(23);
  workshop shop;
  for (const sec::correction method : {sec::correction::sweep, sec::correction::admm}) {
    for (int turn = 0; turn < 3; ++turn) {
      any_layer layer(source, {64, 8}, true);
      const sec::quant_params<space> fixed(shop.ex, sec::int_grid{5}, 0.25);
      goal wanted{sec::n_of_m{2, 4}};
      if (turn == 0) {
        wanted.params = &fixed;
      } else {
        wanted.grid = sec::float_grid{sec::float_format::nvfp4};
      }
      if (turn == 2) {
        wanted.budget = sec::sparsity{0.5};
        wanted.unit = sec::channels{0};
      }
      sec::solver_options options = briefly(method);
      options.polish_passes = 1;
      const solved got = layer.solve(shop, wanted, options);
      CHECK(got.pruned() == 256);
      CHECK((turn > 0 || on_host(got.result.quantized->params()).scales()[0] == 0.25F));
    }
  }
}

TEST_CASE("the smallest layers and the ends of budgets") {
  random source(24);
  workshop shop;
  for (const extents& shape : {extents{1, 1}, extents{1, 5}, extents{5, 1}}) {
    const matrix x = activations(source, 9, shape[1]);
    const matrix w = gaussian(source, shape[0], shape[1]);
    for (const sec::correction method : {sec::correction::sweep, sec::correction::admm}) {
      const solved all = shop.solve(x, w, goal{sec::sparsity{1}}, briefly(method));
      CHECK(all.weights.values == matrix(shape[0], shape[1]).values);
      CHECK(all.report().error == doctest::Approx(1));
      const solved none = shop.solve(x, w, goal{sec::sparsity{0}}, briefly(method));
      CHECK(none.weights.values == w.values);
      CHECK(none.report().note() == "");
    }
  }
}

}  // namespace
}  // namespace test
