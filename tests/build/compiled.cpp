// A user's program. tests/build/compiled links it with secateur::compiled under several sets of
// flags, and compares what it prints with what it does header-only. It ends in an error.

#include <cstdio>
#include <cstdlib>
#include <limits>
#include <vector>

[[noreturn]] void on_error(const char* message) {
  std::printf("%s\n", message);
  std::exit(0);
}

#define SECATEUR_ERROR_HANDLER on_error
#include <secateur/model.hpp>

namespace sec = secateur;

struct cubed {
  SECATEUR_HD double operator()(double value) const { return value * value * value; }
};

struct halved {
  int bins = 16;

  template <class Sample>
  SECATEUR_HD sec::value_range choose(const Sample& sample, const sec::range_fit& /*fit*/) const {
    return {sample.range().low / 2, sample.range().high / 2};
  }
};

template <class T>
void run(sec::cpu& ex) {
  std::vector<T> values(64 * 256);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = T(static_cast<float>(static_cast<int>(i * 389 % 1009) - 504) / 64);
  }
  const sec::tensor_view w{values.data(), {64, 256}};
  const auto show = [&](const sec::mask<>& bits) {
    std::printf("%llx\n", static_cast<unsigned long long>(sec::hash(ex, bits)));
  };
  show(sec::allocate(ex, sec::level{w}, sec::n_of_m{2, 4}));
  show(sec::allocate(ex, sec::score{cubed{}, w}, sec::per_row{0.5}));
  show(sec::allocate(ex, sec::summed_score{cubed{}, sec::channels{1}, w}, sec::sparsity{0.5}));
  const auto params = sec::choose_params(ex, w, sec::int_grid{4}, sec::groups{32}, halved{});
  sec::fake_quantize(ex, w, params);
  show(sec::to_mask(ex, w));

  sec::model net;
  net.add("fc.weight", w);
  sec::pruner pruner{ex, net, {.rules = {{.by = "l2", .budget = sec::sparsity{0.25}}}}};
  pruner.step(ex, net);
  show(pruner.mask_of(ex, "fc.weight"));
}

void run_all() {
  for (const auto set : {sec::instruction_set::portable, sec::instruction_set::neon,
                         sec::instruction_set::avx2, sec::instruction_set::avx512}) {
    if (is_supported(set)) {
      sec::cpu ex{{.threads = 2, .instructions = set}};
      run<sec::half>(ex);
      run<sec::bfloat16>(ex);
    }
  }
  sec::cpu ex;
  const float values[] = {1, std::numeric_limits<float>::quiet_NaN()};
  static_cast<void>(
      sec::allocate(ex, sec::level{sec::tensor_view{values, {2}}}, sec::prune_count{1}));
}

int main() {
#ifdef __cpp_exceptions
  try {
    run_all();
  } catch (const sec::nan_error& failure) {
    on_error(failure.what());
  } catch (const sec::error& failure) {
    std::puts(failure.what());
  }
#else
  run_all();
#endif
  return 1;
}
