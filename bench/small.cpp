// Tensors that stay in the caches, where the cost of a call and of waking threads decides.

#include <chrono>
#include <string>

#include "inputs.hpp"
#include "rows.hpp"

namespace bench {
namespace {

/// Single calls, each after the threads have had time to fall asleep. The caller stays busy, as it
/// would between two layers.
kit::conditions after_a_pause() {
  return {.before = [] {
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
    while (std::chrono::steady_clock::now() < end) {
    }
  }};
}

void add_small(const std::string& name, trial (*make)(sec::cpu&, const tensor&)) {
  const auto add_size = [&](std::int64_t side, const char* suffix, const kit::conditions& under) {
    const std::string size = std::to_string(side) + "x" + std::to_string(side);
    add("Small tensors", name + "_" + size + suffix, [=](sec::cpu& ex, sec::dtype type) {
      trial made = make(ex, gaussian_tensor(type, {side, side}));
      made.under = shared(under);
      return made;
    });
  };
  add_size(64, "", kit::warm(1000));
  add_size(512, "", kit::warm(200));
  add_size(512, "_asleep", after_a_pause());
}

template <class Budget>
trial choosing_small(sec::cpu& ex, const tensor& w, Budget budget) {
  const auto bits = shared(sec::mask{ex, w.view().shape()});
  return {kit::read(ex, {w.view()}),
          [=, &ex] { sec::allocate(ex, sec::level{w.view()}, budget, *bits); }};
}

}  // namespace

void add_small_rows() {
  add_small("level_50", [](sec::cpu& ex, const tensor& w) {
    return choosing_small(ex, w, sec::sparsity{0.5});
  });
  add_small("2_of_4",
            [](sec::cpu& ex, const tensor& w) { return choosing_small(ex, w, sec::n_of_m{2, 4}); });
  add_small("apply", [](sec::cpu& ex, const tensor& w) -> trial {
    const auto bits = shared(sec::allocate(ex, sec::level{w.view()}, sec::sparsity{0.5}));
    return {kit::scale(ex, {w.view()}), [=, &ex] { sec::apply(ex, *bits, w.view()); }};
  });
  add_small("fake_int8_channels", [](sec::cpu& ex, const tensor& w) -> trial {
    const tensor out(w.view().dtype(), w.view().shape());
    const auto params = shared(sec::choose_params(ex, w.view(), sec::int_grid{}, sec::channels{0}));
    return {kit::copy(ex, w.view(), out.view()),
            [=, &ex] { sec::fake_quantize(ex, w.view(), *params, out.view()); }};
  });
}

}  // namespace bench
