#pragma once

#include <bit>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <secateur/io/detail/safetensors/checksum.hpp>
#include <secateur/secateur.hpp>

// Results that no build mode, instruction set or thread may change.

namespace test {

namespace sec = secateur;

using digests = std::map<std::string, std::string>;

/// Floats from 2^-8 to 1 in magnitude, made with no arithmetic that a build mode could touch.
inline std::vector<float> fixed_floats(std::size_t count, std::uint64_t seed) {
  std::vector<float> values(count);
  for (float& value : values) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    const auto bits = static_cast<std::uint32_t>(seed >> 32U);
    value = std::bit_cast<float>((bits & 0x83ffffffU) + (119U << 23U));
  }
  return values;
}

template <class T>
std::string digest_of(const T* data, std::int64_t count) {
  return std::to_string(sec::detail::xxh64(std::as_bytes(std::span(data, count)), 0));
}

/// Large enough for threads and sampling, with rows that end within a vector.
struct fixed_inputs {
  static constexpr std::int64_t rows = 192;
  static constexpr std::int64_t columns = 1004;

  std::vector<float> weights = fixed_floats(rows * columns, 1);
  std::vector<float> gradients = fixed_floats(rows * columns, 2);
  std::vector<sec::bfloat16> narrow{weights.begin(), weights.end()};
};

inline digests digests_from(sec::cpu& ex, const fixed_inputs& in) {
  const sec::shape extents{in.rows, in.columns};
  const sec::tensor_view w{in.weights.data(), extents};
  const sec::tensor_view g{in.gradients.data(), extents};
  digests all;

  const auto masks = [&](const std::string& name, const auto& by, const auto&... budgets) {
    const auto add = [&](const sec::mask<>& bits) {
      all["mask by " + name] += digest_of(bits.view().data(), bits.view().byte_count());
    };
    (add(sec::allocate(ex, by, budgets)), ...);
  };
  const auto scored = [&](const std::string& name, const auto& by) {
    masks(name, by, sec::sparsity{0.3});
    const std::vector<double> scores = sec::scores(ex, by);
    all["scores by " + name] = digest_of(scores.data(), std::ssize(scores));
  };
  const sec::sparsity share{0.7};
  masks("level", sec::level{w}, share, sec::per_row{0.5}, sec::n_of_m{2, 4});
  masks("level, bf16", sec::level{sec::tensor_view{in.narrow.data(), extents}}, share,
        sec::per_row{0.5}, sec::n_of_m{2, 4});
  masks("taylor", sec::taylor_fo{w, g}, share);
  sec::wanda_accumulator norms{ex, in.columns};
  norms.update(ex, g);
  masks("wanda", sec::wanda{w, norms}, sec::per_row{0.5});
  scored("l1", sec::l1{w, sec::channels{0}});
  scored("l2", sec::l2{w, sec::blocks{4, 4}});
  scored("fpgm", sec::fpgm{w, sec::channels{0}});
  scored("taylor, channels", sec::taylor_fo{w, g, sec::channels{1}});

  std::vector<float> out(in.weights.size());
  const sec::tensor_view result{out.data(), extents};
  const auto quantized = [&](const std::string& name, const sec::quant_params<>& params) {
    sec::fake_quantize(ex, w, params, result);
    const std::string fake = all["values in " + name] = digest_of(out.data(), w.size());
    const sec::quantized_tensor codes = sec::convert(ex, w, params);
    all["codes in " + name] = digest_of(codes.codes().data(), codes.codes().size());
    sec::dequantize(ex, codes.codes(), params, result);
    all["codes give the values in " + name] =
        fake == digest_of(out.data(), w.size()) ? "yes" : "no";
  };
  const sec::int_grid affine{.bits = 4, .symmetric = false, .formula = sec::scaling::division};
  const sec::float_grid nvfp4{sec::float_format::nvfp4};
  quantized("int8", sec::choose_params(ex, w, sec::int_grid{}, sec::channels{0}));
  quantized("int4", sec::choose_params(ex, w, affine, sec::groups{32}));
  quantized("int8 by mse",
            sec::choose_params(ex, w, sec::int_grid{}, sec::whole_tensor{}, sec::mse{}));
  quantized("fp8", sec::choose_params(ex, w, sec::float_grid{}, sec::whole_tensor{}));
  quantized("nvfp4", sec::choose_params(ex, w, nvfp4, sec::groups{16}));
  return all;
}

}  // namespace test
