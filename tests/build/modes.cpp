// Prints results for tests/build/modes to compare between builds, for each instruction set.

#include <cstdio>

#include "build/digests.hpp"

namespace test {
namespace {

/// Hidden from the optimiser, as data from a file is.
float float_of(std::uint32_t bits) {
  const volatile std::uint32_t hidden = bits;
  return std::bit_cast<float>(std::uint32_t{hidden});
}

template <class Work>
std::string outcome_of(const Work& work) {
  try {
    return work();
  } catch (const sec::error& failure) {
    return std::string(failure.cause());
  }
}

/// What the contract says of NaN, infinity, -0 and subnormal numbers.
void add_edges(sec::cpu& ex, digests& all) {
  const float nan = float_of(0x7fc00000);
  const float infinity = float_of(0x7f800000);
  const float tiny = float_of(1);
  // Long enough to fill vectors.
  const auto row = [](float first, float second, float others) {
    std::vector<float> values(128, others);
    values[0] = first;
    values[1] = second;
    return values;
  };
  const auto view = [](auto& values) { return sec::tensor_view{values.data(), {values.size()}}; };
  const auto first_kept = [&](const auto& by) {
    return outcome_of(
        [&] { return std::to_string(sec::allocate(ex, by, sec::prune_count{1}).view()[0]); });
  };
  const std::vector<float> with_nan = row(1, nan, 2);
  const std::vector<float> with_infinity = row(1, infinity, 2);
  const std::vector<float> zeros = row(0, float_of(0x80000000), 1);
  const std::vector<float> subnormal = row(float_of(2), tiny, 1);
  all["NaN under level"] = first_kept(sec::level{view(with_nan)});
  all["NaN under l2"] = first_kept(sec::l2{view(with_nan), sec::groups{4, 0}});
  all["-0 under level"] = first_kept(sec::level{view(zeros)});
  all["subnormals under level"] = first_kept(sec::level{view(subnormal)});
  all["subnormals under l1"] = first_kept(sec::l1{view(subnormal), sec::channels{0}});
  all["NaN as a share"] =
      outcome_of([&] { return static_cast<void>(sec::sparsity{nan}), std::string("taken"); });
  all["infinity under wanda"] = outcome_of([&] {
    sec::wanda_accumulator(ex, 128).update(ex, view(with_infinity));
    return std::string("taken");
  });

  const std::vector<float> broken = row(nan, infinity, 2);
  sec::observer watcher{ex, sec::min_max{}, sec::int_grid{}};
  watcher.update(ex, view(broken));
  all["non-finite values that an observer skips"] = std::to_string(watcher.non_finite(ex));
  const auto params = sec::choose_params(ex, view(zeros), sec::int_grid{}, sec::whole_tensor{});
  std::vector<float> out(128);
  sec::fake_quantize(ex, view(broken), params, view(out));
  all["NaN under fake_quantize"] =
      (std::bit_cast<std::uint32_t>(out[0]) & 0x7fffffffU) > 0x7f800000U ? "NaN" : "a number";
  all["infinity under fake_quantize"] = digest_of(&out[1], 1);
  all["NaN under convert"] = outcome_of([&] {
    return static_cast<void>(sec::convert(ex, view(with_nan), params)), std::string("taken");
  });
}

}  // namespace
}  // namespace test

int main() {
  using enum secateur::instruction_set;
  const test::fixed_inputs inputs;
  for (const auto set : {portable, neon, avx2, avx512}) {
    if (is_supported(set)) {
      secateur::cpu ex{{.threads = 2, .instructions = set}};
      test::digests all = test::digests_from(ex, inputs);
      test::add_edges(ex, all);
      for (const auto& [name, digest] : all) {
        std::printf("%s\t%s\t%s\n", name.c_str(), to_string(set).c_str(), digest.c_str());
      }
    }
  }
}
