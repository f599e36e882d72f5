#include "algebra_contract.hpp"
#include "layers.hpp"

namespace test {

TEST_CASE("the executor's adapter keeps the contract, and so does the default of add_gram") {
  workshop shop;
  watched_algebra without_syrk(shop.algebra);
  check_algebra(shop.algebra, [&] { shop.ex.wait(); });
  check_algebra(without_syrk, [&] { shop.ex.wait(); });
}

}  // namespace test
