#pragma once

#include <bit>
#include <cstdint>

#include "secateur/core/layout.hpp"
#include "secateur/core/unit.hpp"
#include "secateur/gpu/octet.cuh"

// From indices to addresses and units, and back.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu {

/// Divides numbers below 2^63 by a multiplication (Granlund and Montgomery, 1994). A GPU has no
/// instruction for it.
class divisor {
 public:
  struct result {
    std::int64_t quotient;
    std::int64_t remainder;
  };

  divisor() = default;
  explicit divisor(std::int64_t value)
      : value_(value),
        shift_(static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value - 1)))),
        factor_(static_cast<std::uint64_t>((__uint128_t{1} << (63 + shift_)) / value) + 1) {}

  [[nodiscard]] SECATEUR_HD std::int64_t value() const { return value_; }

  [[nodiscard]] SECATEUR_DEVICE result divide(std::int64_t number) const {
    const auto quotient = static_cast<std::int64_t>(
        high_product(static_cast<std::uint64_t>(number) << 1U, factor_) >> shift_);
    return {quotient, number - quotient * value_};
  }

 private:
  std::int64_t value_ = 1;
  int shift_ = 0;
  std::uint64_t factor_ = (std::uint64_t{1} << 63U) + 1;
};

/// A layout with its axes merged as far as they go, fastest first.
class element_offsets {
 public:
  element_offsets() = default;
  explicit element_offsets(const layout& view) {
    std::int64_t size = 1;
    for (int axis = view.rank() - 1; axis >= 0 && !view.is_contiguous(); --axis) {
      if (view.extent(axis) == 1) {
        continue;
      }
      if (size == 1) {
        strides_[0] = view.stride(axis);
      } else if (view.stride(axis) != strides_[last_] * size) {
        sizes_[last_++] = divisor(size);
        strides_[last_] = view.stride(axis);
        size = 1;
      }
      size *= view.extent(axis);
    }
  }

  SECATEUR_DEVICE std::int64_t operator()(std::int64_t index) const {
    std::int64_t offset = 0;
    rolled(last_, [&](int axis) {
      const divisor::result split = sizes_[axis].divide(index);
      offset += split.remainder * strides_[axis];
      index = split.quotient;
    });
    return offset + index * strides_[last_];
  }

 private:
  int last_ = 0;
  divisor sizes_[max_rank - 1];
  std::int64_t strides_[max_rank] = {1};
};

/// Where an element lies among the units.
struct unit_place {
  std::int64_t unit;
  std::int64_t left_in_unit;  ///< Elements from here on that follow each other in this unit.
  std::int64_t left_in_row;   ///< Likewise, until the fastest axis starts again.
};

/// A tiling that is not empty, as kernels need it.
class unit_geometry {
 public:
  explicit unit_geometry(const tiling& units)
      : units_(units.grid().size()), unit_size_(units.block().size()) {
    const merged_tiling merged(units);
    rank_ = merged.rank;
    for (int i = 0; i < rank_; ++i) {
      const std::int64_t steps = i == 0 ? ceil_div(merged.blocks[0], 8) : merged.blocks[i];
      axes_[i] = {divisor(merged.sizes[i]), divisor(merged.blocks[i]),
                  divisor(ceil_div(merged.sizes[i], merged.blocks[i])), divisor(steps),
                  merged.steps[i]};
      pieces_ *= steps;
    }
  }

  [[nodiscard]] SECATEUR_HD std::int64_t units() const { return units_; }
  /// Of a unit that no edge cuts short.
  [[nodiscard]] SECATEUR_HD std::int64_t unit_size() const { return unit_size_; }
  /// How many elements of such a unit follow each other.
  [[nodiscard]] SECATEUR_HD std::int64_t run_length() const { return axes_[0].block.value(); }
  /// How many units lie side by side.
  [[nodiscard]] SECATEUR_HD std::int64_t units_in_row() const { return axes_[0].grid.value(); }
  /// Every unit has this many pieces, in row-major order. At an edge some are empty.
  [[nodiscard]] SECATEUR_HD std::int64_t pieces() const { return pieces_; }

  [[nodiscard]] SECATEUR_DEVICE piece piece_of(std::int64_t unit, std::int64_t number) const {
    const axis& fastest = axes_[0];
    divisor::result of_unit{0, unit};
    divisor::result of_piece{0, number};
    if (rank_ > 1) {
      of_unit = fastest.grid.divide(unit);
      of_piece = fastest.pieces.divide(number);
    }
    std::int64_t first = of_unit.remainder * run_length() + of_piece.remainder * 8;
    std::int64_t left =
        at_most(run_length() - of_piece.remainder * 8, fastest.size.value() - first);
    rolled(rank_ - 1, [&](int i) {
      const axis& along = axes_[i + 1];
      of_unit = along.grid.divide(of_unit.quotient);
      of_piece = along.pieces.divide(of_piece.quotient);
      const std::int64_t at = of_unit.remainder * along.block.value() + of_piece.remainder;
      left = at < along.size.value() ? left : 0;
      first += at * along.step;
    });
    return piece_at(first, first + left);
  }

  [[nodiscard]] SECATEUR_DEVICE unit_place place_of(std::int64_t index) const {
    const axis& fastest = axes_[0];
    divisor::result rest = rank_ > 1 ? fastest.size.divide(index) : divisor::result{0, index};
    const divisor::result within = fastest.block.divide(rest.remainder);
    const std::int64_t left_in_row = fastest.size.value() - rest.remainder;
    std::int64_t unit = within.quotient;
    std::int64_t step = units_in_row();
    rolled(rank_ - 1, [&](int i) {
      const axis& along = axes_[i + 1];
      rest = along.size.divide(rest.quotient);
      unit += along.block.divide(rest.remainder).quotient * step;
      step *= along.grid.value();
    });
    return {unit, at_most(run_length() - within.remainder, left_in_row), left_in_row};
  }

 private:
  struct axis {
    divisor size;
    divisor block;
    divisor grid;
    divisor pieces;
    std::int64_t step = 0;
  };

  std::int64_t units_;
  std::int64_t unit_size_;
  std::int64_t pieces_ = 1;
  int rank_;
  axis axes_[max_rank];
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu
