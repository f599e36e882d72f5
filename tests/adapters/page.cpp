// Runs the code of docs/adapters.md.

#include "page.inc"
#include "adapters/torch_fixtures.hpp"

namespace {

TEST_CASE("the page's adapter works") {
  sec::cpu ex;
  padded_matrix w{2, 2, 3, {1, -4, 9, 3, 2, 9}};
  prune_padded(ex, w);
  CHECK(w.cells == test::floats{0, -4, 9, 3, 0, 9});
}

TEST_CASE("the page's pruner works") {
  test::floats w = test::weights();
  pruner kept;
  kept.prune(w);
  w = test::floats(8, 1);
  kept.keep_pruned(w);
  CHECK(w == test::floats{1, 0, 1, 0, 0, 1, 1, 0});
}

// Its executor set has GPUs, so this also compiles the autograd functions for them.
TEST_CASE("the page's layer trains") {
  const at::Tensor x = at::eye(4);
  const at::Tensor wanted = at::tensor({1.0F, 0.0F, -2.0F, 0.0F}).view({4, 1});
  sparse_linear layer(at::tensor({2.0F, 0.1F, -3.0F, 0.2F}).view({1, 4}).requires_grad_());
  for (int step = 0; step < 20; ++step) {
    (layer.forward(x) - wanted).square().sum().backward();
    layer.weight.detach().sub_(0.2 * layer.weight.grad());
    layer.weight.mutable_grad().reset();
  }
  CHECK(layer.forward(x).allclose(wanted, 0, 0.05));
  CHECK(layer.weight[0][1].item<float>() == 0.1F);
}

TEST_CASE("the page's DLPack code works") {
  sec::cpu ex;
  test::floats w = test::weights();
  const sec::dlpack_ptr<> bits{packed_mask_of(ex, sec::to_dlpack(w).release())};
  CHECK(sec::view_of(bits).as<const std::uint8_t>()[0] == 0b01100101);
}

}  // namespace
