// Every call of the library, given a foreign tensor.

#include <memory_resource>
#include <type_traits>

#include "adapters/fixtures.hpp"

namespace {

using test::bits_of;
using test::floats;
using tensor = test::dynamic_tensor<>;

static_assert(test::makes_criterion<tensor&> && test::makes_criterion<const tensor&>);
static_assert(!test::makes_criterion<tensor> && !test::makes_criterion<const tensor>);
static_assert(test::makes_criterion<sec::any_tensor>);
static_assert(std::is_convertible_v<tensor&, sec::any_tensor>);
static_assert(!std::is_convertible_v<tensor, sec::any_tensor>);
static_assert(!std::is_convertible_v<floats, sec::any_view<>>);
static_assert(!std::is_convertible_v<tensor&, sec::any_view<>>, "its device is not known");

template <class T>
concept is_viewed = requires { sec::view_of(std::declval<T>()); };
template <class T>
concept is_reshaped = requires { sec::view_of(std::declval<T>(), sec::shape{8}); };
template <class T>
concept is_gradient = requires(tensor& weight) { sec::taylor_fo{weight, std::declval<T>()}; };
template <class T>
concept is_masked = requires(sec::mask<>& bits) { sec::masked{std::declval<T>(), bits}; };
static_assert(is_viewed<tensor&> && is_reshaped<tensor&> && is_gradient<tensor&> &&
              is_masked<tensor&>);
static_assert(!is_viewed<tensor> && !is_reshaped<tensor> && !is_gradient<tensor> &&
              !is_masked<tensor>);

// A criterion reaches the kernels as the type that the library's own views give.
template <class Criterion>
using at_kernels = std::remove_cvref_t<decltype(sec::detail::bound_criterion(
    sec::host{}, std::declval<Criterion>()))>;
static_assert(std::is_same_v<at_kernels<sec::level<sec::any_tensor>>,
                             at_kernels<sec::level<sec::any_view<>>>>);
static_assert(std::is_same_v<at_kernels<sec::taylor_fo<sec::any_tensor>>,
                             at_kernels<sec::taylor_fo<sec::any_view<>>>>);

struct product {
  auto operator()(auto a, auto b) const { return a * b; }
};

class counted_memory : public std::pmr::memory_resource {
 public:
  int allocations = 0;

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    ++allocations;
    return std::pmr::new_delete_resource()->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    std::pmr::new_delete_resource()->deallocate(data, bytes, alignment);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
};

TEST_CASE("criteria read a foreign tensor afresh in each call") {
  sec::cpu ex;
  tensor w{test::weights()};
  const sec::level by{w};
  sec::mask m = sec::allocate(ex, by, sec::sparsity{0.5});
  CHECK(bits_of(m) == "10100110");
  w.values[0] = 0.5;
  sec::tighten(ex, by, sec::sparsity{0.625}, m);
  CHECK(bits_of(m) == "00100110");

  tensor out{floats(8)};
  sec::scores(ex, by, out);
  CHECK(out.values == floats{0.5, 1, 7, 2, 3, 6, 5, 4});
}

TEST_CASE("every criterion scores foreign tensors") {
  using doubles = std::vector<double>;
  sec::cpu ex;
  const tensor w{{3, -4, 0, 0}, {2, 2}};
  const tensor g{{2, 1, 5, 5}, {2, 2}};
  CHECK(sec::scores(ex, sec::l1{w}) == doubles{7, 0});
  CHECK(sec::scores(ex, sec::l2{w}) == doubles{5, 0});
  CHECK(sec::scores(ex, sec::fpgm{w, sec::channels{1}}) == doubles{7, 7});
  CHECK(sec::scores(ex, sec::given_scores{w}) == doubles{3, -4, 0, 0});
  CHECK(sec::scores(ex, sec::given_scores{w, {4, 2}, sec::blocks{2, 1}}) == doubles{3, -4, 0, 0});
  CHECK(sec::scores(ex, sec::taylor_fo{w, g}) == doubles{36, 16, 0, 0});
  CHECK(sec::scores(ex, sec::taylor_fo{w, g, sec::channels{0}}) == doubles{52, 0});
  CHECK(sec::scores(ex, sec::score{product{}, w, g}) == doubles{6, -4, 0, 0});
  CHECK(sec::scores(ex, sec::summed_score{product{}, sec::channels{0}, w, g}) == doubles{2, 0});
  CHECK(sec::scores(ex, sec::taylor_fo{w, sec::view_of(g.values, {2, 2})}) ==
        doubles{36, 16, 0, 0});
}

TEST_CASE("global ranks a range of foreign tensors, and allocates nothing when warm") {
  counted_memory memory;
  sec::cpu ex{{.threads = 1, .memory = &memory}};
  const std::vector<tensor> tensors{{{1, 9}, {2}}, {{3, 2, 8, 7}, {4}}};
  const std::vector<sec::level<sec::any_tensor>> criteria(tensors.begin(), tensors.end());
  std::vector masks = sec::allocate(ex, criteria, sec::global{0.5});
  CHECK(bits_of(masks[0]) + bits_of(masks[1]) == "010011");
  sec::tighten(ex, criteria, sec::global{0.7}, masks);
  CHECK(bits_of(masks[0]) + bits_of(masks[1]) == "010010");

  memory.allocations = 0;
  std::pmr::memory_resource* const usual = std::pmr::set_default_resource(&memory);
  sec::allocate(ex, criteria, sec::global{0.5}, masks);
  std::pmr::set_default_resource(usual);
  CHECK(memory.allocations == 0);
}

TEST_CASE("a Taylor accumulator takes foreign weights, gradients and saved sums") {
  sec::cpu ex;
  sec::taylor_accumulator sums{ex, {2, 4}};
  sums.update(ex, tensor{test::weights()}, tensor{floats(8, 0.5)});
  CHECK(test::values_of(sums.sums()) == floats{16, 0.25, 12.25, 1, 2.25, 9, 6.25, 4});
  sums.restore(ex, tensor{floats(8, 2)}, 3);
  CHECK(test::values_of(sums.sums()) == floats(8, 2));
}

TEST_CASE_TEMPLATE("masks go to and from foreign tensors of any number type", T, std::uint8_t,
                   std::int16_t, std::int64_t, float) {
  sec::cpu ex;
  test::dynamic_tensor<T> flags{{0, 5, 0, 0, 1, 2, 0, 3}};
  const sec::mask m = sec::to_mask(ex, flags);
  CHECK(bits_of(m) == "01001101");
  sec::to_tensor(ex, m, flags);
  CHECK(flags.values == std::vector<T>{0, 1, 0, 0, 1, 1, 0, 1});
}

TEST_CASE("quantization takes foreign inputs, outputs, scales and codes") {
  sec::cpu ex;
  const sec::int_grid grid{.bits = 3, .symmetric = false, .is_signed = false};
  const tensor w{{0.4F, -1, 2.6F, 9, -3, 1.2F, 4.8F, -9}};
  const tensor scales{{1, 2}, {2}};
  const test::dynamic_tensor<std::int32_t> zero_points{{1, 2}, {2}};
  sec::quant_params q{ex, grid, sec::channels{0}, w.shape, scales, zero_points};
  const floats expected{0, -1, 3, 6, -4, 2, 4, -4};

  tensor out{floats(8)};
  sec::fake_quantize(ex, w, q, out);
  CHECK(out.values == expected);

  const sec::mask m = sec::to_mask(ex, tensor{{1, 0, 1, 1, 1, 1, 0, 1}});
  out = w;
  sec::fake_quantize(ex, sec::masked{out, m}, q);
  CHECK(out.values == floats{0, 0, 3, 6, -4, 2, 0, -4});

  const tensor ones{floats(8, 1)};
  sec::fake_quantize_backward(ex, w, ones, q, out);
  CHECK(out.values == floats{1, 1, 1, 0, 1, 1, 1, 0});
  tensor per_row{floats(2), {2}};
  sec::scale_gradient(ex, w, ones, q, per_row);
  CHECK(per_row.values[0] == doctest::Approx(-0.4 + 0 + 0.4 + 6));
  sec::zero_point_gradient(ex, w, ones, q, per_row);
  CHECK(per_row.values == floats{-1, -2});

  test::dynamic_tensor<std::uint8_t> codes{{0, 0, 0}, {3}};
  sec::convert(ex, w, q, codes);
  sec::dequantize(ex, std::as_const(codes), q, out);
  CHECK(out.values == expected);
  for (const auto& packed :
       {sec::convert(ex, w, q), sec::quantized_tensor{ex, codes, w.shape, q}}) {
    out = ones;
    sec::dequantize(ex, packed, out);
    CHECK(out.values == expected);
  }
  CHECK_ERROR("codes are bytes, such as uint8, but the tensor is float32",
              sec::convert(ex, w, q, out));

  q.set_learned(ex, tensor{{3, 4}, {2}}, tensor{{0.2F, 4.9F}, {2}});
  CHECK(test::values_of(q.scales()) == floats{3, 4});
  CHECK(test::values_of(q.zero_points()) == floats{0, 5});
}

TEST_CASE("observers and QAT take foreign batches") {
  sec::cpu ex;
  const tensor batch{{127, -3.4F, 0, 1, 2, 3, 4, 5.6F}};
  const sec::int_grid grid{.narrow = true};
  CHECK(sec::choose_params(ex, batch, grid, sec::whole_tensor{}).scales()[0] == 1);

  sec::qat_state state{ex, sec::min_max{}, grid};
  tensor out{floats(8)};
  state.forward(ex, batch, out);
  CHECK(out.values == floats{127, -3, 0, 1, 2, 3, 4, 6});
  const tensor wider{{200, 1, 1, 1, 1, 1, 1, 1}};
  state.backward(ex, wider, batch, out);
  CHECK(out.values == floats{0, -3.4F, 0, 1, 2, 3, 4, 5.6F});
  state.set_quantizing(false);
  state.evaluate(ex, wider, out);
  CHECK(out.values == wider.values);
  state.backward(ex, wider, batch, out);
  CHECK(out.values == batch.values);
}

TEST_CASE("a tensor in the wrong place, of the wrong type or read-only is refused") {
  sec::cpu ex;
  tensor w{test::weights()};
  tensor far{test::weights(), {2, 4}, sec::device{1}};
  sec::mask m{ex, w.shape};
  const sec::quant_params q{ex, sec::int_grid{}, 1.0};
  const char* const misplaced = "the data is on cuda:1 but the executor is on cpu";
  CHECK_ERROR(misplaced, sec::allocate(ex, sec::level{far}, sec::sparsity{0.5}));
  CHECK_ERROR(misplaced, sec::apply(ex, m, w, far));
  CHECK_ERROR(misplaced, sec::to_mask(ex, far));
  CHECK_ERROR(misplaced, sec::fake_quantize(ex, far, q, w));
  CHECK_ERROR(misplaced, sec::dequantize(ex, far, q, w));
  CHECK_ERROR("the weight is on cpu but its gradient or other input is on cuda:1",
              sec::taylor_fo{w, far});
  CHECK_ERROR("the tensor is on cuda:1 but the mask is on cpu", sec::masked{far, m});

  test::dynamic_tensor<std::int64_t> counts{std::vector<std::int64_t>(8)};
  CHECK_ERROR("the data is int64, not float16", sec::apply(ex, m, counts));
  CHECK_ERROR("a tensor of int64 cannot be read as int32", sec::view_of(counts).as<std::int32_t>());
  CHECK(sec::view_of(counts).as<std::int64_t>().data() == counts.values.data());
  counts.type = sec::storage_type::complex64;
  CHECK_ERROR("the data is complex64, not bool", sec::to_mask(ex, counts));

  CHECK_ERROR("read-only", sec::apply(ex, m, std::as_const(w)));
  CHECK_ERROR("read-only", sec::to_tensor(ex, m, std::as_const(w)));
  CHECK(w.values == test::weights());
}

}  // namespace
