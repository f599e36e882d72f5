#include <secateur/adapters/eigen_algebra.hpp>

#include "algebra_contract.hpp"

TEST_CASE("Eigen's adapter keeps the contract") {
  secateur::eigen_algebra algebra;
  test::check_algebra(algebra, [] {});
}
