#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include <secateur/secateur.hpp>

namespace bench {

namespace sec = secateur;

inline constexpr std::int64_t rows = 4096;
inline constexpr std::int64_t columns = 11008;

enum class input : std::uint8_t { gaussian, gradient, uneven_rows, constant, sorted, mostly_zero };

/// Aligned to a cache line, as the tensors of frameworks are.
template <class T>
class tensor {
 public:
  explicit tensor(const sec::shape& extents)
      : shape_(extents), bytes_(static_cast<std::size_t>(extents.size()) * sizeof(T)) {}

  sec::tensor_view<T> view() { return {static_cast<T*>(bytes_.data()), shape_}; }

 private:
  sec::shape shape_;
  sec::detail::buffer<sec::host> bytes_;
};

inline std::vector<float> draw(input kind) {
  std::mt19937 random(kind == input::gradient ? 2 : 1);
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<float> values(rows * columns, 0.02F);
  if (kind != input::constant) {
    std::generate(values.begin(), values.end(), [&] { return normal(random); });
  }
  if (kind == input::sorted) {
    std::sort(values.begin(), values.end(),
              [](float a, float b) { return std::abs(a) < std::abs(b); });
  } else if (kind == input::mostly_zero) {
    std::bernoulli_distribution survives(0.1);
    std::transform(values.begin(), values.end(), values.begin(),
                   [&](float value) { return survives(random) ? value : 0; });
  } else if (kind == input::uneven_rows) {
    std::lognormal_distribution<float> scales(0, 0.5F);
    for (auto row = values.begin(); row != values.end(); row += columns) {
      std::transform(row, row + columns, row,
                     [scale = scales(random)](float value) { return value * scale; });
    }
  }
  return values;
}

/// A seeded matrix of rows x columns, made once.
template <class T>
sec::tensor_view<T> matrix(input kind) {
  static std::map<input, tensor<T>> made;
  const auto [entry, is_new] = made.try_emplace(kind, sec::shape{rows, columns});
  const auto view = entry->second.view();
  if (is_new) {
    const std::vector<float> values = draw(kind);
    std::transform(values.begin(), values.end(), view.data(), [](float value) { return T(value); });
  }
  return view;
}

/// A tensor of any size, filled with the Gaussian matrix over and over.
template <class T>
tensor<T> gaussian_tensor(const sec::shape& extents) {
  tensor<T> result(extents);
  const auto source = matrix<T>(input::gaussian);
  for (std::int64_t done = 0; done < extents.size(); done += source.size()) {
    std::copy_n(source.data(), std::min(source.size(), extents.size() - done),
                result.view().data() + done);
  }
  return result;
}

}  // namespace bench
