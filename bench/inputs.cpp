#include "inputs.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <random>
#include <vector>

namespace bench {
namespace {

/// Calls `body(data)` with the elements in their own type.
template <class Body>
void with_elements(const sec::any_view<>& view, const Body& body) {
  if (view.dtype() == sec::dtype::float32) {
    body(view.as<float>().data());
  } else if (view.dtype() == sec::dtype::bfloat16) {
    body(view.as<sec::bfloat16>().data());
  } else {
    body(view.as<sec::half>().data());
  }
}

constexpr std::size_t quantile_steps = 1 << 16;

/// The magnitudes of Gaussian weights, in order. Interpolating is many times quicker than drawing.
std::vector<float> draw_quantiles() {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.02F);
  constexpr std::size_t draws_a_step = 16;
  std::vector<float> draws(draws_a_step * quantile_steps + 1);
  std::generate(draws.begin(), draws.end(), [&] { return std::abs(normal(random)); });
  std::sort(draws.begin(), draws.end());
  std::vector<float> quantiles;
  for (std::size_t i = 0; i < draws.size(); i += draws_a_step) {
    quantiles.push_back(draws[i]);
  }
  return quantiles;
}

void draw_row(input kind, std::int64_t row, float* values) {
  static const std::vector<float> quantiles = draw_quantiles();
  std::mt19937_64 random(row + (kind == input::gradient ? rows : 0));
  const float scale =
      kind == input::uneven_rows ? std::lognormal_distribution<float>(0, 0.5F)(random) : 1;
  for (std::int64_t i = 0; i < columns; ++i) {
    const std::uint64_t bits = random();
    const std::uint64_t rank =  // of 2^32
        kind == input::sorted ? ((row * columns + i) << 32) / (rows * columns) : bits >> 32U;
    const float* const near = &quantiles[rank >> 16U];
    const float size =
        near[0] + (near[1] - near[0]) * static_cast<float>(rank & 0xffffU) * 0x1p-16F;
    const bool is_zero = kind == input::mostly_zero && (bits >> 1U & 0xffffU) >= 0x10000 / 10;
    const auto sign = static_cast<float>(static_cast<int>(bits & 1U) * 2 - 1);
    values[i] = kind == input::constant ? 0.02F : is_zero ? 0 : sign * scale * size;
  }
}

tensor draw_matrix(sec::dtype type, input kind) {
  tensor made(type, {rows, columns});
  with_elements(made.view(), [&]<class T>(T* data) {
    kit::share(executor(), rows, [&](std::int64_t first, std::int64_t last) {
      std::vector<float> values(columns);
      for (std::int64_t row = first; row < last; ++row) {
        draw_row(kind, row, values.data());
        std::transform(values.begin(), values.end(), data + row * columns,
                       [](float value) { return T(value); });
      }
    });
  });
  return made;
}

}  // namespace

tensor::tensor(sec::dtype type, const sec::shape& extents)
    : memory_(shared(sec::detail::buffer<sec::host>(extents.size() * size_of(type)))),
      view_(static_cast<std::byte*>(memory_->data()), type, extents) {
  sec::detail::prefer_huge_pages(memory_->data(), memory_->size());
}

tensor matrix(sec::dtype type, input kind) {
  if (kind != input::gaussian && kind != input::gradient) {
    return draw_matrix(type, kind);
  }
  static std::map<input, tensor> kept;  // of the latest dtype
  std::erase_if(kept, [&](const auto& one) { return one.second.view().dtype() != type; });
  if (!kept.contains(kind)) {
    kept.emplace(kind, draw_matrix(type, kind));
  }
  return kept.at(kind);
}

void fill_gaussian(const sec::any_view<>& to, std::int64_t first, float scale) {
  const tensor source = matrix(to.dtype());
  with_elements(to, [&]<class T>(T* data) {
    const T* const from = source.view().as<T>().data();
    std::vector<T> scaled;  // by a 16-bit weight's bits, which spares a billion conversions
    if constexpr (sizeof(T) == 2) {
      for (unsigned bits = 0; bits <= 0xffffU; ++bits) {
        scaled.emplace_back(T::from_bits(static_cast<std::uint16_t>(bits)) * scale);
      }
    }
    kit::share(executor(), to.size(), [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t at = (first + begin) % (rows * columns); begin < end; ++begin) {
        if constexpr (sizeof(T) == 2) {
          data[begin] = scaled[std::bit_cast<std::uint16_t>(from[at])];
        } else {
          data[begin] = from[at] * scale;
        }
        at = at + 1 < rows * columns ? at + 1 : 0;
      }
    });
  });
}

}  // namespace bench
