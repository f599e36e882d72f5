#pragma once

#include <cstdint>
#include <memory>

#include "rows.hpp"

namespace bench {

inline constexpr std::int64_t rows = 4096;
inline constexpr std::int64_t columns = 11008;

enum class input : std::uint8_t { gaussian, gradient, uneven_rows, constant, sorted, mostly_zero };

/// Aligned to a cache line, as the tensors of frameworks are. Copies share the memory.
class tensor {
 public:
  tensor(sec::dtype type, const sec::shape& extents);

  [[nodiscard]] const sec::any_view<>& view() const { return view_; }
  /// The elements from `first` on, in another shape.
  [[nodiscard]] sec::any_view<> part(std::int64_t first, const sec::shape& extents) const {
    return {view_.writable_data() + first * size_of(view_.dtype()), view_.dtype(), extents};
  }

 private:
  std::shared_ptr<sec::detail::buffer<sec::host>> memory_;
  sec::any_view<> view_;
};

/// A seeded matrix of rows x columns, which must not be changed.
tensor matrix(sec::dtype type, input kind = input::gaussian);

/// Fills a tensor with Gaussian weights: those of `matrix` from `first` on, over and over.
void fill_gaussian(const sec::any_view<>& to, std::int64_t first = 0, float scale = 1);

inline tensor gaussian_tensor(sec::dtype type, const sec::shape& extents = {rows, columns}) {
  tensor made(type, extents);
  fill_gaussian(made.view());
  return made;
}

}  // namespace bench
