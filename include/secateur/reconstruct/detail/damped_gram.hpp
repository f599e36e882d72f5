#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "secateur/reconstruct/detail/order.hpp"
#include "secateur/reconstruct/report.hpp"

// Every method minimises d'(H + D)d for each output, where d is the change in its weights, H the
// statistic over its mean diagonal, and D the damping. This is that matrix, and what is kept of it
// between the layers that share an input.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The shares of the mean diagonal, and of each entry itself, that are added to the diagonal.
struct damping_shares {
  double mean = 0;
  double own = 0;

  friend bool operator==(const damping_shares&, const damping_shares&) = default;
};

/// H + D = L L', in some order of the features.
template <class Space>
struct gram_factor {
  std::vector<std::int32_t> order;  ///< Empty until there is a factor.
  damping_shares asked;
  damping_shares used;
  int failures = 0;

  owned_array<std::int32_t, Space> features;   ///< By position.
  owned_array<std::int32_t, Space> positions;  ///< By feature.
  owned_array<float, Space> added;             ///< D, by position.
  owned_matrix<Space> lower;
};

/// The inverse of (H + D) / (n n') + penalty * I, where n is the root of the diagonal of H + D.
template <class Space>
struct gram_inverse {
  damping_shares damping;
  double penalty = 0;  ///< 0 until there is an inverse.

  owned_array<float, Space> norms;
  owned_matrix<Space> values;
};

template <class Space>
struct gram_cache {
  /// H's, by feature. Empty until the statistic has been mirrored and looked at.
  std::vector<float> diagonal;
  /// What the statistic is multiplied by to give H.
  float scale = 1;
  std::int64_t dead_inputs = 0;
  fallback flaw = fallback::none;

  gram_factor<Space> factor;
  gram_inverse<Space> inverse;
};

struct read_diagonal {
  float_rows square;
  float* out;

  SECATEUR_HD void operator()(std::int64_t i) const { out[i] = square[i][i]; }
};

struct add_to_diagonal {
  float_rows rows;
  const float* added;
  std::int64_t first;

  SECATEUR_HD void operator()(std::int64_t i) const { rows[i][first + i] += added[first + i]; }
};

struct set_diagonal {
  float_rows square;
  float value;

  SECATEUR_HD void operator()(std::int64_t i) const { square[i][i] = value; }
};

/// Rows of H from position `first` on, with its columns in the same order.
struct ordered_cell {
  float_rows gram;
  const std::int32_t* features;
  std::int64_t first;
  float scale;
  float_rows out;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    out[row][column] = gram[features[first + row]][features[column]] * scale;
  }
};

struct normalised_cell {
  float_rows gram;
  const float* norms;
  float scale;
  float_rows out;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    out[row][column] = gram[row][column] * scale / (norms[row] * norms[column]);
  }
};

struct lower_triangle_cell {
  float_rows square;

  SECATEUR_INLINE SECATEUR_HD void operator()(std::int64_t row, std::int64_t column) const {
    square[row][column] =
        value_if(static_cast<int>(column) <= static_cast<int>(row), square[row][column]);
  }
};

inline namespace SECATEUR_BASELINE {

/// Works on a statistic and its cache for one call. Whatever throws leaves the cache valid.
template <class Executor>
class damped_gram {
 public:
  using space = typename Executor::space_type;

  damped_gram(Executor& ex, linear_algebra<space>& algebra, const matrix_ref& sums,
              gram_cache<space>& cache)
      : ex_(ex), algebra_(algebra), sums_(sums), cache_(cache) {
    if (cache.diagonal.empty()) {
      mirror(ex, sums);
      inspect(diagonal_of(sums));
    }
  }

  [[nodiscard]] const gram_cache<space>& facts() const { return cache_; }
  [[nodiscard]] matrix_ref lower() const { return cache_.factor.lower; }
  [[nodiscard]] row_map positions() const { return {cache_.factor.positions.data()}; }

  /// Factors H + D in this order, with more damping if it must. False if nothing helps.
  [[nodiscard]] bool factor(const std::vector<std::int32_t>& order, damping_shares asked) {
    gram_factor<space>& held = cache_.factor;
    if (held.order == order && held.asked == asked) {
      return true;
    }
    held.order.clear();
    std::vector<std::int32_t> positions(order.size());
    for (std::size_t p = 0; p < order.size(); ++p) {
      positions[static_cast<std::size_t>(order[p])] = static_cast<std::int32_t>(p);
    }
    held.features = owned_array<std::int32_t, space>(ex_, order);
    held.positions = owned_array<std::int32_t, space>(ex_, positions);
    if (!held.lower.is_allocated()) {
      held.lower = make_square();
    }
    held.asked = held.used = asked;
    for (held.failures = 0;; held.used.mean = std::clamp(held.used.mean * 10, 1e-4, 1.0)) {
      std::vector<float> added;
      added.reserve(order.size());
      for (const std::int32_t feature : order) {
        added.push_back(damping_of(cache_.diagonal[static_cast<std::size_t>(feature)], held.used));
      }
      held.added = owned_array<float, space>(ex_, added);
      write_rows(0, held.lower);
      if (factor_in_place(held.lower)) {
        held.order = order;
        return true;
      }
      ++held.failures;
      if (held.used.mean >= 1) {
        return false;
      }
    }
  }

  /// Rows of H + D from a position on, in the order of the factor.
  void write_rows(std::int64_t first, const matrix_ref& out) const {
    const gram_factor<space>& held = cache_.factor;
    for_cells(ex_, out.rows, out.columns,
              ordered_cell{sums_, held.features.data(), first, cache_.scale, out});
    backend<Executor>::for_each(ex_, out.rows, 1, add_to_diagonal{out, held.added.data(), first});
  }

  /// out = L' panel. Strips of the triangle take about half the work of a full product.
  void times_upper(const matrix_ref& panel, const matrix_ref& out) const {
    for (std::int64_t first = 0, n = size(); first < n; first += strip()) {
      const std::int64_t rows = std::min(strip(), n - first);
      algebra_.multiply(1, lower().block(first, first, n - first, rows).transposed(),
                        panel.block(first, 0, n - first, panel.columns), 0,
                        out.block(first, 0, rows, out.columns));
    }
  }

  /// out = L panel.
  void times_lower(const matrix_ref& panel, const matrix_ref& out) const {
    for (std::int64_t first = 0; first < size(); first += strip()) {
      const std::int64_t last = std::min(first + strip(), size());
      algebra_.multiply(1, lower().block(first, 0, last - first, last),
                        panel.block(0, 0, last, panel.columns), 0,
                        out.block(first, 0, last - first, out.columns));
    }
  }

  /// L's diagonal by feature: what a unit of error there costs, once later positions have made up
  /// for it, is its square.
  [[nodiscard]] owned_array<float, space> pivots() const {
    const std::vector<float> by_position = diagonal_of(lower());
    std::vector<float> by_feature(by_position.size());
    for (std::size_t p = 0; p < by_position.size(); ++p) {
      by_feature[static_cast<std::size_t>(cache_.factor.order[p])] = by_position[p];
    }
    return {ex_, by_feature};
  }

  /// The root of the diagonal of H + D, by feature.
  [[nodiscard]] owned_array<float, space> norms(damping_shares damping) const {
    std::vector<float> roots = cache_.diagonal;
    for (float& entry : roots) {
      entry = std::sqrt(entry + damping_of(entry, damping));
    }
    return {ex_, roots};
  }

  /// Under the damping of the factor. Null if it would not factor.
  [[nodiscard]] const gram_inverse<space>* inverse(double penalty) {
    gram_inverse<space>& held = cache_.inverse;
    if (held.penalty == penalty && held.damping == cache_.factor.used) {
      return &held;
    }
    held.penalty = 0;
    held.damping = cache_.factor.used;
    held.norms = norms(held.damping);
    if (!held.values.is_allocated()) {
      held.values = make_square();
    }
    const matrix_ref square = held.values;
    for_cells(ex_, size(), size(), normalised_cell{sums_, held.norms.data(), cache_.scale, square});
    backend<Executor>::for_each(ex_, size(), 1,
                                set_diagonal{square, static_cast<float>(1 + penalty)});
    if (!factor_in_place(square)) {
      return nullptr;
    }
    invert_from_factor(square);
    held.penalty = penalty;
    return &held;
  }

 private:
  [[nodiscard]] std::int64_t size() const { return sums_.rows; }
  [[nodiscard]] std::int64_t strip() const { return size() < 1536 ? 128 : 256; }
  [[nodiscard]] owned_matrix<space> make_square() const {
    return {ex_, size(), size(), spread_stride(size())};
  }

  /// A dead input is coupled to no other, so any positive entry serves it.
  static float damping_of(float entry, damping_shares shares) {
    const auto added = static_cast<float>(shares.mean + shares.own * entry);
    return std::max(added, 1e-12F - entry);
  }

  [[nodiscard]] std::vector<float> diagonal_of(const matrix_ref& square) const {
    const owned_array<float, space> entries(ex_, size());
    backend<Executor>::for_each(ex_, size(), 1, read_diagonal{square, entries.data()});
    return entries.read(ex_);
  }

  void inspect(std::vector<float> diagonal) {
    double total = 0;
    bool is_possible = true;
    for (const float entry : diagonal) {
      is_possible = is_possible && is_finite(entry) && entry >= 0;
      total += entry;
    }
    const double mean = total / static_cast<double>(size());
    cache_.dead_inputs = std::count(diagonal.begin(), diagonal.end(), 0.0F);
    cache_.flaw = !is_possible      ? fallback::would_not_factor
                  : mean < 0x1p-126 ? fallback::saw_nothing
                                    : fallback::none;
    const bool is_usable = cache_.flaw == fallback::none;
    cache_.scale = is_usable ? static_cast<float>(1 / mean) : 1;
    for (float& entry : diagonal) {
      entry = is_usable ? entry * cache_.scale : 1;
    }
    cache_.diagonal = std::move(diagonal);
  }

  /// Some libraries report success on a NaN, which then reaches the diagonal.
  [[nodiscard]] bool factor_in_place(const matrix_ref& square) const {
    if (!algebra_.factor(square)) {
      return false;
    }
    for_cells(ex_, size(), size(), lower_triangle_cell{square});
    const std::vector<float> diagonal = diagonal_of(square);
    return std::all_of(diagonal.begin(), diagonal.end(),
                       [](float entry) { return is_finite(entry) && entry > 0; });
  }

  /// The inverse of L is triangular too, so both steps go in strips and pass over its zeros.
  void invert_from_factor(const matrix_ref& square) const {
    const owned_matrix<space> owned = make_square();
    const matrix_ref root = owned;
    const std::int64_t n = size();
    const std::int64_t step = std::max<std::int64_t>(n / 256 * 64, 128);
    set_to_zero(ex_, root);
    backend<Executor>::for_each(ex_, n, 1, set_diagonal{root, 1});
    for (std::int64_t first = 0; first < n; first += step) {
      algebra_.solve(square.block(first, first, n - first, n - first), false,
                     root.block(first, first, n - first, std::min(step, n - first)));
    }
    set_to_zero(ex_, square);
    for (std::int64_t first = 0; first < n; first += step) {
      const std::int64_t last = std::min(first + step, n);
      algebra_.add_gram(root.block(first, 0, last - first, last), square.block(0, 0, last, last));
    }
    mirror(ex_, square);
  }

  Executor& ex_;
  linear_algebra<space>& algebra_;
  matrix_ref sums_;
  gram_cache<space>& cache_;
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
