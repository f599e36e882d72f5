#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include <secateur/cpu/backend.hpp>
#include <secateur/io/packed_file.hpp>
#include <secateur/io/packed_writer.hpp>
#include <secateur/packed/multiply.hpp>
#include <secateur/packed/packing.hpp>
#include <secateur/quant/observer.hpp>

#include "fuzz/promise.hpp"

// Uses a packed tensor as an engine does.

namespace fuzz {

namespace sec = secateur;

/// Files whose rows fill several vectors, and end within one.
inline void add_wide_layers(sec::cpu& ex, std::vector<std::string>& files) {
  std::vector<float> values(std::size_t{5} * 83);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = i * i % 7 < 2 ? 0 : static_cast<float>(i % 13) - 6;
  }
  const std::vector<sec::bfloat16> narrow(values.begin(), values.end());
  const sec::any_view<> w{values.data(), sec::dtype::float32, {5, 83}};
  const auto add = [&](const auto& packed) {
    sec::io::packed_writer writer;
    writer.add("w", packed);
    files.push_back(writer.bytes());
  };
  add(sec::pack_bitmask(ex, w));
  add(sec::pack_bitmask(ex, sec::any_view<>{narrow.data(), sec::dtype::bfloat16, w.shape()}));
  for (const sec::unit& by : {sec::unit(sec::channels{0}), sec::unit(sec::groups{32})}) {
    const sec::int_grid grid{.symmetric = by.spans_tensor()};
    add(sec::pack_bitmask(ex, sec::convert(ex, w, sec::choose_params(ex, w, grid, by))));
  }
}

inline void check_product(sec::cpu& ex, const sec::bitmask_view<sec::host>& weights,
                          const sec::any_view<>& dense, std::int64_t batch) {
  const std::int64_t rows = weights.rows();
  const std::int64_t columns = weights.columns();
  const std::vector<float> in(batch * columns, 1);
  std::vector<float> out(batch * rows);
  sec::multiply(ex, weights, sec::any_view<>{in.data(), sec::dtype::float32, {batch, columns}},
                sec::any_view<>{out.data(), sec::dtype::float32, {batch, rows}});
  for (std::int64_t row = 0; row < rows; ++row) {
    double sum = 0;
    double magnitude = 0;
    for (std::int64_t i = row * columns; i < (row + 1) * columns; ++i) {
      sum += dense[i];
      magnitude += std::abs(dense[i]);
    }
    // Unpacking rounds to the tensor's dtype, and saturates.
    const bool comparable = magnitude < 6e4;
    require(!comparable || std::abs(out[(batch - 1) * rows + row] - sum) <= magnitude / 64 + 1e-3,
            "a product is that of the unpacked weights");
  }
}

inline void unpack_and_multiply(const sec::io::packed_tensor& tensor) {
  static std::vector<sec::cpu> executors = [] {
    using enum sec::instruction_set;
    std::vector<sec::cpu> all;
    for (const sec::instruction_set set : {portable, neon, avx2, avx512}) {
      if (is_supported(set)) {
        all.emplace_back(sec::cpu_options{.threads = 1, .instructions = set});
      }
    }
    return all;
  }();
  // A few bytes can describe any number of zeros.
  constexpr std::int64_t most = 1 << 14;
  const auto type = tensor.floating_dtype();
  if (!type || tensor.size() > most) {
    return;
  }
  std::vector<std::byte> bytes(tensor.size() * size_of(*type));
  const sec::any_view<> dense{bytes.data(), *type, {tensor.size()}};
  for (sec::cpu& ex : executors) {
    tensor.unpack(ex, dense);
    if (tensor.grid()) {
      static_cast<void>(tensor.quantized(ex));
    }
    if (tensor.form() != sec::io::stored_form::bitmask) {
      continue;
    }
    if (const auto weights = tensor.bitmask();
        sec::can_multiply(weights) && std::max(weights.rows(), weights.columns()) <= most) {
      check_product(ex, weights, dense, 1);
      check_product(ex, weights, dense, 5);
    }
  }
}

}  // namespace fuzz
