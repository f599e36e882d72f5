#include <torch/csrc/autograd/autograd.h>

#include <secateur/adapters/libtorch_autograd.hpp>

#include "adapters/torch_fixtures.hpp"

namespace {

static_assert(!test::makes_criterion<at::Tensor> && test::makes_criterion<const at::Tensor&>);

at::Tensor torch_weights() { return at::tensor(test::weights()).view({2, 4}); }

at::Tensor gradient_of(const at::Tensor& output, const at::Tensor& input,
                       const at::Tensor& incoming) {
  return torch::autograd::grad({output}, {input}, {incoming}, true, true)[0];
}

TEST_CASE("libtorch's tensors are pruned as its topk would, in any dtype and layout") {
  for (const at::ScalarType type : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble}) {
    const at::Tensor w = (at::randperm(120) - 59.75)
                             .to(at::kFloat)
                             .mul(2)
                             .view({2, 3, 4, 5})
                             .to(type)
                             .contiguous(at::MemoryFormat::ChannelsLast);
    const at::Tensor lowest = std::get<1>(w.abs().flatten().topk(60, 0, false));
    const at::Tensor expected = w.flatten().index_fill(0, lowest, 0).view(w.sizes());
    test::prune_half(w);
    CHECK(w.equal(expected));
  }

  sec::cpu ex;
  const at::Tensor w = torch_weights();
  const at::Tensor flags = at::empty({2, 4}, at::kBool);
  sec::to_tensor(ex, sec::to_mask(ex, w > 2), flags);
  CHECK(flags.equal(w > 2));
}

TEST_CASE("libtorch's tensors that are not plain memory are refused") {
  const auto view = [](const at::Tensor& tensor) { return sec::view_of(tensor); };
  CHECK_ERROR("undefined", view(torch_weights().grad()));
  CHECK_ERROR("is on meta", view(torch_weights().to(at::kMeta)));
  CHECK_ERROR("not dense", view(torch_weights().to_sparse()));
  CHECK_ERROR("resolve_neg", view(at::_neg_view(torch_weights())));
  CHECK_ERROR("ComplexDouble is not supported", view(at::empty({1}, at::kComplexDouble)));
  CHECK_ERROR("at most 8 axes", view(at::empty({1, 1, 1, 1, 1, 1, 1, 1, 1})));
  CHECK(view(at::empty({0, 3})).shape() == sec::shape{0, 3});
}

TEST_CASE("a write bumps a tensor's version, and a read does not") {
  sec::cpu ex;
  const at::Tensor w = torch_weights().requires_grad_();
  const at::Tensor y = (w * w).sum();
  const sec::mask bits = sec::allocate(ex, sec::level{w}, sec::sparsity{0.5});
  const sec::quant_params params{ex, sec::int_grid{}, sec::whole_tensor{}, w.sizes(),
                                 at::tensor({0.5F})};
  const at::Tensor out = at::empty({2, 4});
  const auto bumps = [](const at::Tensor& tensor, const auto& call) {
    const std::int64_t before = tensor._version();
    call();
    return tensor._version() > before;
  };
  CHECK(bumps(out, [&] { sec::apply(ex, bits, w, out); }));
  CHECK(bumps(out, [&] { sec::fake_quantize(ex, w, params, out); }));
  const at::Tensor flags = at::empty({2, 4}, at::kBool);
  CHECK(bumps(flags, [&] { sec::to_tensor(ex, bits, flags); }));
  CHECK(w._version() == 0);
  CHECK(gradient_of(y, w, at::ones({})).equal(2 * w));
  sec::apply(ex, bits, w);
  CHECK_THROWS_WITH(y.backward(), doctest::Contains("modified by an inplace operation"));

  // A view outlives its handle, and the counters of many other tensors.
  const auto view_through = [](const at::Tensor& handle) { return sec::view_of(handle); };
  const sec::any_tensor shared = view_through(w.detach());
  const sec::any_view<> apart = view_through(w.variable_data()).view();
  for (int i = 0; i < 300; ++i) {
    view_through(at::empty({1}));
  }
  CHECK(bumps(w, [&] { sec::apply(ex, bits, shared); }));
  CHECK_FALSE(bumps(w, [&] { sec::apply(ex, bits, apart); }));

  const c10::InferenceMode inference;
  const at::Tensor unversioned = torch_weights();
  sec::apply(ex, bits, unversioned);
  CHECK(unversioned.equal(w));
}

TEST_CASE("work runs on libtorch's threads") {
  at::set_num_threads(3);
  const sec::cpu_options options = sec::libtorch::threads();
  CHECK(options.threads == at::get_num_threads());
  std::vector<int> thread_of(options.threads, -1);
  const auto note = [&](int task) {
    thread_of[task] = at::in_parallel_region() ? at::get_thread_num() : -1;
  };
  options.pool(options.threads, sec::cpu_task(&note));
  CHECK(thread_of == std::vector{0, 1, 2});

  sec::cpu ex{options};
  const at::Tensor w = at::randperm(1 << 18).to(at::kFloat);
  const at::Tensor expected = w * (w >= 1 << 17);
  sec::apply(ex, sec::allocate(ex, sec::level{w}, sec::sparsity{0.5}), w);
  CHECK(w.equal(expected));
}

TEST_CASE("autograd sees masking, with the mask as it was in the forward pass") {
  const sec::executor_set<sec::cpu> executors{sec::libtorch::threads()};
  sec::cpu ex;
  const at::Tensor w = torch_weights().requires_grad_();
  const at::Tensor keep = w.abs() > 4;
  sec::any_state bits = sec::to_mask(ex, keep);
  const at::Tensor y = sec::libtorch::apply(executors, bits, w);
  bits = sec::mask<>{};
  CHECK(y.equal(w * keep));
  CHECK(test::values_of(w) == test::weights());

  const at::Tensor first = gradient_of(y * y, w, at::ones({2, 4}));
  CHECK(first.equal(2 * w * keep));
  CHECK(gradient_of(first, w, at::ones({2, 4})).equal(keep * 2.0));
  y.sum().backward();  // whose gradient has strides of 0
  CHECK(w.grad().equal(keep * 1.0));
  CHECK_ERROR("the mask has shape [0]", sec::libtorch::apply(executors, bits, w));
}

TEST_CASE("autograd's fake quantization is libtorch's own, bit for bit") {
  const sec::executor_set<sec::cpu> executors;
  sec::cpu ex;
  const at::Tensor w = at::linspace(-3, 3, 200).view({50, 4}).t().requires_grad_();
  const at::Tensor incoming = at::linspace(1, 2, 200).view({4, 50});
  const at::Tensor scales = at::tensor({0.1F, 0.2F, 0.3F, 0.05F});
  const at::Tensor zero_points = at::tensor({0, 3, -2, 5}, at::kInt);
  sec::any_state params = sec::quant_params{
      ex,         sec::int_grid{.bits = 4, .symmetric = false}, sec::channels{0}, w.sizes(), scales,
      zero_points};
  const at::Tensor keep = at::arange(200).view({4, 50}) % 3 > 0;
  sec::any_state bits = sec::to_mask(ex, keep);

  const at::Tensor ours = sec::libtorch::fake_quantize(executors, w, params);
  const at::Tensor ours_masked = sec::libtorch::fake_quantize(executors, w, bits, params);
  params.on(ex).set_learned(ex, scales * 9);
  const at::Tensor theirs = at::fake_quantize_per_channel_affine(w, scales, zero_points, 0, -8, 7);
  CHECK(ours.equal(theirs));
  CHECK(gradient_of(ours, w, incoming).equal(gradient_of(theirs, w, incoming)));
  CHECK(ours_masked.equal(theirs * keep));
  CHECK(gradient_of(ours_masked, w, incoming).equal(gradient_of(theirs * keep, w, incoming)));

  w.detach().mul_(2);
  CHECK_THROWS_WITH(gradient_of(ours, w, incoming),
                    doctest::Contains("modified by an inplace operation"));
}

TEST_CASE("a shared QAT state gives each use the gradient of its own grid") {
  const sec::executor_set<sec::cpu> executors;
  sec::cpu ex;
  sec::any_state state =
      sec::qat_state{ex, sec::min_max{.running = false}, sec::int_grid{.narrow = true}};
  const at::Tensor large = at::tensor({127.0F, 3.3F}).requires_grad_();
  const at::Tensor y = sec::libtorch::fake_quantize(executors, large, state);
  CHECK(test::values_of(y) == test::floats{127, 3});
  CHECK(!sec::libtorch::fake_quantize(executors, at::tensor({0.5F}), state).requires_grad());
  CHECK(gradient_of(y, large, at::ones(2)).equal(at::ones(2)));

  state.on(ex).set_observing(false);
  CHECK(gradient_of(sec::libtorch::fake_quantize(executors, large, state), large, at::ones(2))
            .equal(at::zeros(2)));
  state.on(ex).set_quantizing(false);
  const at::Tensor plain = sec::libtorch::fake_quantize(executors, large, state);
  CHECK(plain.equal(large));
  CHECK(gradient_of(plain, large, at::ones(2)).equal(at::ones(2)));
}

}  // namespace

// LLVM's OpenMP runtime leaves a block of its own at exit.
extern "C" const char* __lsan_default_suppressions() { return "leak:___kmp_allocate\n"; }
