#include <secateur/adapters/eigen_algebra.hpp>

#include "algebra_contract.hpp"
#include "layers.hpp"

namespace test {

TEST_CASE("Eigen's adapter keeps the contract") {
  sec::eigen_algebra algebra;
  check_algebra(algebra, [] {});
}

TEST_CASE("a layer loses as much on Eigen as on CBLAS") {
  random source(41);
  workshop shop;
  sec::eigen_algebra algebra;
  const matrix x = activations(source, 200, 136);
  const matrix w = gaussian(source, 40, 136);
  goal wanted{sec::n_of_m{2, 4}};
  wanted.grid = sec::int_grid{4};
  sec::solver_options options;
  options.admm_steps = 4;
  options.refit_steps = 2;
  const solved on_cblas = shop.solve(x, w, wanted, options);

  const tensor inputs = tensor_of(x);
  tensor weight = tensor_of(w);
  sec::input_statistic seen{shop.ex, x.columns};
  seen.update(shop.ex, algebra, batch{inputs.view()});
  sec::layer_solver{std::move(seen)}.solve(shop.ex, algebra, weight.view(), wanted, options);
  CHECK(output_error(matrix(w.rows, weight.values()), w, x) ==
        doctest::Approx(output_error(on_cblas.weights, w, x)).epsilon(0.005).scale(0));
}

}  // namespace test
