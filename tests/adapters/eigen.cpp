#include <secateur/adapters/eigen_sparse.hpp>

#include "adapters/fixtures.hpp"

namespace {

static_assert(!test::makes_criterion<Eigen::MatrixXf> && !test::makes_criterion<Eigen::Array4f>);
static_assert(!test::makes_criterion<Eigen::Ref<const Eigen::MatrixXf>>);
static_assert(test::makes_criterion<Eigen::Ref<Eigen::MatrixXf>>);
static_assert(test::makes_criterion<Eigen::Map<const Eigen::MatrixXf>>);
static_assert(!sec::tensor_like<decltype(Eigen::MatrixXf() * 2)>);
static_assert(!std::is_convertible_v<const Eigen::MatrixXf&, sec::tensor_view<float>>);

TEST_CASE_TEMPLATE("an Eigen matrix is pruned by row and column in either storage order", Matrix,
                   Eigen::MatrixXf, Eigen::Array<float, 2, 4, Eigen::RowMajor>) {
  Matrix w{{8, -1, -7, 2}, {3, 6, -5, 4}};
  CHECK(test::prune_half(w) == "10100110");
  CHECK(w(0, 2) == -7);
  CHECK(w(1, 0) == 0);
  CHECK(test::values_of(w) == test::pruned_weights());
}

TEST_CASE("parts of an Eigen matrix are viewed where they lie") {
  Eigen::MatrixXf w{{8, -1, -7, 2}, {3, 6, -5, 4}};
  CHECK(test::values_of(w.transpose()) == test::floats{8, 3, -1, 6, -7, -5, 2, 4});
  CHECK(test::values_of(w.block(0, 1, 2, 2)) == test::floats{-1, -7, 6, -5});
  CHECK(test::values_of(w.col(3)) == test::floats{2, 4});
  CHECK(test::values_of(w.row(1).tail(3)) == test::floats{6, -5, 4});
  CHECK(test::values_of(Eigen::Map<Eigen::VectorXf, 0, Eigen::InnerStride<3>>(w.data(), 3)) ==
        test::floats{8, 6, 2});
  CHECK(sec::view_of(w.row(1)).shape() == sec::shape{4});

  CHECK(test::prune_half(w.row(1)) == "0110");
  CHECK(test::values_of(w) == test::floats{8, -1, -7, 2, 0, 6, -5, 0});
}

TEST_CASE("Eigen multiplies by CSR weights where they lie") {
  sec::cpu ex;
  const Eigen::MatrixXf w{{0, -1, 0, 2}, {0, 0, 0, 0}, {3, 0, -5, 4}};
  const sec::csr_tensor packed = sec::pack_csr(ex, w);
  const Eigen::VectorXf y = sec::to_eigen(packed.view()) * Eigen::Vector4f(1, 10, 100, 1000);
  CHECK(test::values_of(y) == test::floats{1990, 0, 3503});
  CHECK(Eigen::MatrixXf(sec::to_eigen(packed.view())) == w);
  CHECK_THROWS_WITH(static_cast<void>(sec::to_eigen<double>(packed.view())),
                    "secateur: the packed values are float32, not float64");
}

TEST_CASE_TEMPLATE("Eigen's 16-bit types are read as the library's", T, Eigen::half,
                   Eigen::bfloat16) {
  const Eigen::Matrix<T, 2, 1> values(T(1.5F), T(-0.25F));
  CHECK(test::values_of(values) == test::floats{1.5, -0.25});
}

}  // namespace
