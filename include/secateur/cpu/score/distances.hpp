#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "secateur/core/field.hpp"
#include "secateur/cpu/access/elements.hpp"
#include "secateur/cpu/simd/differences.hpp"

// Sums of pairwise distances, by direct subtraction: a Gram matrix cancels on near-duplicate
// filters, which are the ones that FPGM looks for. Each pair of panels is computed once.

namespace SECATEUR_NAMESPACE {
namespace detail {
inline namespace SECATEUR_BASELINE {

inline constexpr std::int64_t panel_rows = 32;
/// A lane then adds 64 squares before they move to double, which bounds its error by 4e-6.
inline constexpr std::int64_t panel_columns = 1024;
/// Column c of a pair goes to lane c mod 16 on every instruction set.
inline constexpr std::int64_t distance_lanes = 16;
/// The padding keeps the rows of a panel out of each other's cache sets.
inline constexpr std::int64_t panel_stride = panel_columns + distance_lanes;

/// Adds the squared distances between `Rows` rows of `a` and `Columns` rows of `b` to `squares`.
template <class Isa, class Vector, int Rows, int Columns, class Real>
SECATEUR_INLINE void add_square_tile(const Real* a, const Real* b, std::int64_t length,
                                     double* squares) {
  constexpr std::int64_t step = sizeof(Vector) / sizeof(Real);
  const volatile float hidden = 1;
  const float one = hidden;
  alignas(64) Real lanes[Rows][Columns][distance_lanes];
  for (std::int64_t lane = 0; lane < distance_lanes; lane += step) {
    Vector sums[Rows][Columns] = {};
    for (std::int64_t k = lane; k < length; k += distance_lanes) {
      Vector right[Columns];
      SECATEUR_UNROLL
      for (int j = 0; j < Columns; ++j) {
        std::memcpy(&right[j], b + j * panel_stride + k, sizeof(Vector));
      }
      SECATEUR_UNROLL
      for (int i = 0; i < Rows; ++i) {
        Vector left;
        std::memcpy(&left, a + i * panel_stride + k, sizeof left);
        SECATEUR_UNROLL
        for (int j = 0; j < Columns; ++j) {
          Vector difference = left - right[j];
          if (j % 2 == 1) {
            subtract_as_product(Isa{}, left, right[j], one, difference);
          }
          const Vector square = difference * difference;
          sums[i][j] += square;
        }
      }
    }
    SECATEUR_UNROLL
    for (int i = 0; i < Rows * Columns; ++i) {
      const Vector sum = sums[i / Columns][i % Columns];
      std::memcpy(&lanes[i / Columns][i % Columns][lane], &sum, sizeof sum);
    }
  }
  SECATEUR_UNROLL
  for (int i = 0; i < Rows * Columns; ++i) {
    const Real* const own = lanes[i / Columns][i % Columns];
    Real four[4];
    for (int lane = 0; lane < 4; ++lane) {
      four[lane] = (own[lane] + own[lane + 8]) + (own[lane + 4] + own[lane + 12]);
    }
    squares[i / Columns * panel_rows + i % Columns] += (four[0] + four[2]) + (four[1] + four[3]);
  }
}

/// Of a panel with itself, it leaves out most pairs below the diagonal.
template <class Isa, class Real>
SECATEUR_INLINE void add_squares(const Real* a, std::int64_t a_rows, const Real* b,
                                 std::int64_t b_rows, std::int64_t length, double* squares) {
  using vector =
      std::conditional_t<std::is_same_v<Real, float>, typename Isa::floats, typename Isa::doubles>;
  constexpr int columns = Isa::registers / 8;
  for (std::int64_t i = 0; i < a_rows; i += 4) {
    for (std::int64_t j = a == b ? i : 0; j < b_rows; j += columns) {
      add_square_tile<Isa, vector, 4, columns>(a + i * panel_stride, b + j * panel_stride, length,
                                               squares + i * panel_rows + j);
    }
  }
}

/// The surviving filters, in panels.
template <class Space>
class filter_panels {
 public:
  filter_panels(instruction_set set, const distance_field<Space>& field, bit_reader kept,
                const std::int64_t* filters, std::int64_t count)
      : set_(set), field_(field), kept_(kept), filters_(filters), count_(count) {}

  static constexpr std::int64_t workspace_bytes = 2 * panel_rows * panel_stride * width<double>;

  [[nodiscard]] std::int64_t length() const {
    return field_.channels.outer * field_.channels.inner;
  }
  [[nodiscard]] std::int64_t rows(std::int64_t panel) const {
    return std::min(panel_rows, count_ - panel * panel_rows);
  }

  /// Adds each distance between panels p and q to `p_sums` and, unless they are one panel,
  /// `q_sums`.
  void add_distances(std::int64_t p, std::int64_t q, std::byte* workspace, double* p_sums,
                     double* q_sums) const {
    double squares[panel_rows * panel_rows];
    if (field_.input.dtype() == dtype::float64 || !squares_in<float>(p, q, workspace, squares)) {
      squares_in<double>(p, q, workspace, squares);
    }
    for (std::int64_t i = 0; i < rows(p); ++i) {
      for (std::int64_t j = 0; j < rows(q); ++j) {
        const double distance = std::sqrt(squares[i * panel_rows + j]);
        p_sums[i] += distance;
        if (p != q) {
          q_sums[j] += distance;
        }
      }
    }
  }

 private:
  /// Returns whether float was enough: no square overflowed, and none can have lost to underflow.
  template <class Real>
  bool squares_in(std::int64_t p, std::int64_t q, std::byte* workspace, double* squares) const {
    Real* const a = reinterpret_cast<Real*>(workspace);
    Real* const b = p == q ? a : a + panel_rows * panel_stride;
    std::fill_n(squares, panel_rows * panel_rows, 0.0);
    for (std::int64_t first = 0; first < length(); first += panel_columns) {
      const std::int64_t columns = std::min(panel_columns, length() - first);
      pack(p, first, columns, a);
      if (p != q) {
        pack(q, first, columns, b);
      }
      dispatch(set_, [&](auto isa) {
        add_squares<decltype(isa)>(a, rows(p), b, rows(q), columns, squares);
      });
    }
    for (std::int64_t i = 0; p == q && i < rows(p); ++i) {
      for (std::int64_t j = 0; j < i; ++j) {
        squares[i * panel_rows + j] = squares[j * panel_rows + i];
      }
    }
    const double least = static_cast<double>(length()) * 0x1p-100;
    bool enough = true;
    for (std::int64_t i = 0; i < rows(p); ++i) {
      for (std::int64_t j = 0; j < rows(q); ++j) {
        const double square = squares[i * panel_rows + j];
        enough &= (square >= least || (p == q && i == j)) &&
                  square < std::numeric_limits<double>::infinity();
      }
    }
    return enough;
  }

  /// Copies some columns of a panel's filters, padded with zeros to whole tiles.
  template <class Real>
  void pack(std::int64_t panel, std::int64_t first, std::int64_t columns, Real* out) const {
    const axis_split& split = field_.channels;
    for (std::int64_t row = 0; row < round_up(rows(panel), 4); ++row, out += panel_stride) {
      std::int64_t done = 0;
      while (row < rows(panel) && done < columns) {
        const std::int64_t outer = (first + done) / split.inner;
        const std::int64_t inner = (first + done) % split.inner;
        const std::int64_t count = std::min(columns - done, split.inner - inner);
        const std::int64_t start =
            (outer * split.extent + filters_[panel * panel_rows + row]) * split.inner + inner;
        const std::byte* data = read_elements(set_, field_.input, kept_, start, count, out + done);
        if (data != bytes_of(out + done)) {
          std::memcpy(out + done, data, static_cast<std::size_t>(count) * sizeof(Real));
        }
        done += count;
      }
      std::fill(out + done, out + round_up(columns, distance_lanes), Real{0});
    }
  }

  instruction_set set_;
  const distance_field<Space>& field_;
  bit_reader kept_;
  const std::int64_t* filters_;
  std::int64_t count_;
};

/// The score of every channel; 0 for those that are pruned already.
template <class Space>
void sum_distances(cpu& ex, const distance_field<Space>& field, bit_reader kept_elements,
                   bit_reader kept_channels, double* out) {
  const std::int64_t channels = field.channels.extent;
  scratch_scope scratch(ex);
  auto* const filters = scratch.take<std::int64_t>(channels);
  auto* const mirrored = scratch.take<double>(channels);
  std::int64_t count = 0;
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    if (!kept_channels || kept_channels[channel]) {
      filters[count++] = channel;
    }
  }
  std::fill_n(out, channels, 0.0);
  std::fill_n(mirrored, channels, 0.0);

  constexpr std::int64_t room = filter_panels<Space>::workspace_bytes;
  const filter_panels<Space> panels(ex.instructions(), field, kept_elements, filters, count);
  const std::int64_t panel_count = ceil_div(count, panel_rows);
  work_split work(ex, panel_count, panel_rows * panel_rows * panels.length() / 8);
  auto* const workspaces = scratch.take<std::byte>(work.workers * room);
  // Within a round every panel is first of one pair and second of one, so no two tasks share a sum
  // and each sum grows in the same order whatever the threads do.
  for (std::int64_t gap = 0; 2 * gap <= panel_count; ++gap) {
    work.items = 2 * gap == panel_count ? gap : panel_count;
    parallel_for(ex, work, [&](int worker, std::int64_t p, std::int64_t last) {
      for (; p < last; ++p) {
        const std::int64_t q = (p + gap) % panel_count;
        panels.add_distances(p, q, workspaces + worker * room, out + p * panel_rows,
                             mirrored + q * panel_rows);
      }
    });
  }
  for (std::int64_t i = count - 1; i >= 0; --i) {
    const double sum = std::exchange(out[i], 0.0) + mirrored[i];
    out[filters[i]] = sum;
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
