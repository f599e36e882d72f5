// Each CASE must fail to compile, with one error that has the words of its comment.
// tests/build/errors checks that.

#include <vector>

#include <secateur/secateur.hpp>
#if CASE <= 3
#include <secateur/gpu.cuh>
#elif CASE >= 15 && CASE <= 17
#include <secateur/model.hpp>
#endif

namespace sec = secateur;
using weight = sec::tensor_view<float>;
using range = sec::value_range;

#if CASE == 1  // host and device arguments are mixed
auto use(sec::cpu& ex, sec::tensor_view<float, sec::device> w) {
  return sec::allocate(ex, sec::level{w}, sec::sparsity{0.5});
}
#elif CASE == 2   // host and device arguments are mixed
void use(sec::gpu& ex, const sec::mask<>& bits, sec::tensor_view<float, sec::device> w) {
  sec::apply(ex, bits, w);
}
#elif CASE == 3   // host and device arguments are mixed
auto use(sec::gpu& ex) { return sec::mask<>(ex, {4}); }
#elif CASE == 4   // one number for each tensor
auto use(sec::cpu& ex, weight w) {
  return sec::allocate(ex, sec::score{[](float a, float b) { return a * b; }, w},
                       sec::n_of_m{2, 4});
}
#elif CASE == 5   // must return a number
auto use(sec::cpu& ex, weight w) {
  return sec::scores(ex, sec::score{[](float) {}, w});
}
#elif CASE == 6   // must be const
struct counting {
  double operator()(double value) { return value + ++calls; }
  int calls = 0;
};
auto use(sec::cpu& ex, weight w) {
  return sec::allocate(ex, sec::summed_score{counting{}, sec::channels{}, w}, sec::sparsity{0.5});
}
#elif CASE == 7   // this is no criterion
auto use(sec::cpu& ex, weight w) { return sec::allocate(ex, w, sec::sparsity{0.5}); }
#elif CASE == 8   // the budget must be sparsity{share}
void use(sec::cpu& ex, weight w, sec::mask<>& bits) { sec::tighten(ex, sec::level{w}, 0.5, bits); }
#elif CASE == 9   // global takes a range of criteria
auto use(sec::cpu& ex, weight w) { return sec::allocate(ex, sec::level{w}, sec::global{0.5}); }
#elif CASE == 10  // needs a global budget
auto use(sec::cpu& ex, const std::vector<sec::level<weight> >& by) {
  return sec::allocate(ex, by, sec::sparsity{0.5});
}
#elif CASE == 11  // update must be
struct latest {
  range update(range /*held*/, range batch) { return batch; }
};
auto use(sec::cpu& ex, weight w) {
  return sec::choose_params(ex, w, sec::int_grid{}, sec::channels{}, latest{});
}
#elif CASE == 12  // needs a member int bins
struct whole {
  range choose(const sec::histogram_view& seen, const sec::range_fit&) const {
    return seen.range();
  }
};
void use(sec::cpu& ex, weight w) { sec::qat_state{ex, whole{}, sec::int_grid{}}.forward(ex, w, w); }
#elif CASE == 13  // with bins needs
struct only_bins {
  int bins = 16;
};
void use(sec::cpu& ex, weight w) { sec::observer{ex, only_bins{}, sec::int_grid{}}.update(ex, w); }
#elif CASE == 14  // an observer's policy needs
auto use(sec::cpu& ex) { return sec::observer{ex, 99.9, sec::int_grid{}}.params(ex); }
#elif CASE == 15  // a definition needs a const operator()
auto use() {
  return sec::make_criterion<sec::cpu>("own", [](const auto& in) { return in.unit; });
}
#elif CASE == 16  // needs a const measure()
struct unmeasured {
  static constexpr sec::criterion_traits traits{.statistic = sec::statistic_of::gradients};
  auto operator()(const sec::criterion_input<>& in) const { return sec::level{in.weight}; }
};
auto use() { return sec::make_criterion<sec::cpu>("own", unmeasured{}); }
#elif CASE == 17  // traits must be static
struct unshared {
  sec::criterion_traits traits;
  auto operator()(const sec::criterion_input<>& in) const { return sec::level{in.weight}; }
};
auto use() { return sec::make_criterion<sec::cpu>("own", unshared{}); }
#elif CASE == 18  // from an index to a number
auto use(sec::cpu& ex, const sec::criterion_input<>& in) {
  return in.computed(ex, in.grid(), [](float a, float b) { return a * b; });
}
#elif CASE == 19  // this is no criterion
void use(sec::cpu& ex, weight w) { sec::statistic{ex, w.shape()}.add(ex, w); }
#endif
