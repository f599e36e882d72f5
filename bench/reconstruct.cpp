// What reconstruct.py calls: our solver, on OpenBLAS.

#include <cstdint>
#include <optional>
#include <utility>

#include <secateur/adapters/cblas.hpp>
#include <secateur/reconstruct.hpp>

namespace {

namespace sec = secateur;

struct solver_bench {
  sec::cpu ex;
  std::optional<sec::layer_solver<>> solver;
};

solver_bench& solving() {
  static solver_bench only;
  return only;
}

}  // namespace

extern "C" {

/// Starts a new solver, which has factored nothing.
void set_statistic(const float* gram, std::int64_t size, std::int64_t tokens) {
  auto& [ex, solver] = solving();
  sec::input_statistic seen{ex, size};
  seen.restore(ex, sec::tensor_view{gram, {size, size}}, std::nullopt, tokens);
  solver.emplace(std::move(seen));
}

/// The layer is square. Its goal is int4 in groups of 128 if `rounds`, and 2:4 if `prunes`.
void solve_layer(float* weights, bool rounds, bool prunes, bool sweeps) {
  auto& [ex, solver] = solving();
  const std::int64_t size = solver->inputs().features();
  sec::cblas_algebra algebra;
  sec::layer_goal goal;
  if (rounds) {
    goal.grid = sec::int_grid{.bits = 4};
    goal.per = sec::groups{128};
  }
  if (prunes) {
    goal.budget = sec::n_of_m{2, 4};
  }
  solver->solve(ex, algebra, sec::tensor_view{weights, {size, size}}, goal,
                {.method = sweeps ? sec::correction::sweep : sec::correction::best});
}
}
