#include <cmath>

#include "gpu/fixtures.hpp"

namespace test {
namespace {

TEST_CASE("lent scratch serves any call, and too little is an error that changes nothing") {
  const std::size_t bytes = sec::gpu::scratch_bytes(3 * 50000, 0, 3);
  const device_bytes lent(0, bytes);
  sec::gpu ex{sec::device{0}, nullptr, {lent.data(), bytes}};
  model net(ex, 3, 50000);
  sec::tighten(ex, net.criteria, sec::global{0.5}, net.masks);
  ex.wait();
  CHECK(ex.scratch_held() == 0);

  sec::gpu starved{sec::device{0}, nullptr, {lent.data(), 30000}};
  CHECK_ERROR("the lent scratch has 30000 bytes",
              sec::tighten(starved, net.criteria, sec::global{0.9}, net.masks));
  starved.wait();
  CHECK(net.is_pruned_by(sec::global{0.5}));
}

TEST_CASE("scratch_bytes is enough for large tensors") {
  // Scratch is laid out on the host, so a halted executor shows the need without doing the work.
  tensor nan({std::nan("")}, {1});
  const auto fits = [&](const sec::shape& extents, std::int64_t units, const auto& work) {
    const std::size_t bytes = sec::gpu::scratch_bytes(extents.size(), units);
    const device_bytes lent(0, bytes);
    sec::gpu ex{sec::device{0}, nullptr, {lent.data(), bytes}};
    sec::detail::gpu_access::state(ex).tuning.most_blocks = 1;
    sec::mask bits{ex, nan.shape()};
    sec::allocate(ex, sec::level{nan.view()}, sec::sparsity{0.5}, bits);
    const sec::any_view<space> w{nan.view().data(), sec::dtype::float32, extents, {0, 0}};
    CHECK(error_from([&] { work(ex, w); }) == "no error");
    CHECK_THROWS_AS(ex.wait(), sec::nan_error);
  };
  const sec::shape large{1 << 14, 1 << 14};
  fits(large, 0, [](sec::gpu& ex, const sec::any_view<space>& w) {
    sec::mask bits{ex, w.shape()};
    sec::tighten(ex, sec::level{w}, sec::sparsity{0.5}, bits);
    sec::tighten(ex, sec::level{w}, sec::per_row{0.5}, bits);
  });
  for (const sec::unit& by : {sec::unit(sec::channels{1}), sec::unit(sec::groups{128})}) {
    fits(large, sec::tiling(large, by).grid().size(),
         [&](sec::gpu& ex, const sec::any_view<space>& w) {
           sec::mask bits{ex, w.shape()};
           sec::tighten(ex, sec::l1{w, by}, sec::sparsity{0.5}, bits);
           static_cast<void>(
               sec::choose_params(ex, w, sec::int_grid{}, by, sec::percentile{99, 16}));
         });
  }
}

TEST_CASE("scratch is reused, and can be given back") {
  sec::gpu ex;
  model net(ex, 2, 1000);
  sec::allocate(ex, net.criteria, sec::global{0.5}, net.masks);
  const std::size_t held = ex.scratch_held();
  sec::allocate(ex, net.criteria, sec::global{0.7}, net.masks);
  CHECK(held > 0);
  CHECK(ex.scratch_held() == held);
  ex.release_scratch();
  CHECK(ex.scratch_held() == 0);
  ex.wait();
  CHECK(net.is_pruned_by(sec::global{0.7}));
}

}  // namespace
}  // namespace test
