#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "secateur/cpu/access/elements.hpp"
#include "secateur/cpu/simd/bit_columns.hpp"

// Applies masks. Their bits are in row-major order whatever the layout, so where memory has
// another order it is the bits that are rearranged: they are 16 to 64 times smaller.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE {

/// Evenly spaced lines of contiguous elements, and of their bits.
struct masked_lines {
  std::int64_t offset;
  std::int64_t length;
  bit_reader kept;
  std::int64_t first_bit;
  std::int64_t count = 1;
  std::int64_t step = 0;
  std::int64_t bit_step = 0;
  std::int64_t ahead = stream_distance;  ///< In bytes, what to prefetch.
};

/// An input and an output that have one layout.
template <class Bits>
struct masking_pass {
  instruction_set set;
  const std::byte* in;
  std::byte* out;

  void operator()(const masked_lines& given) const {
    dispatch(set, [&](auto isa) {
      const masked_lines lines = given;
      const std::byte* const from = in;
      std::byte* const to = out;
      for (std::int64_t i = 0; i < lines.count; ++i) {
        const std::int64_t at = (lines.offset + i * lines.step) * width<Bits>;
        blend_blocks<decltype(isa), Bits>(from + at, -1, lines.kept,
                                          lines.first_bit + i * lines.bit_step, lines.length, 0,
                                          to + at, lines.ahead);
      }
    });
  }

  /// The distance to the line that is visited about `stream_distance` bytes later.
  static std::int64_t ahead(std::int64_t length, std::int64_t step) {
    const std::int64_t bytes = length * width<Bits>;
    return bytes > 4 * stream_distance ? stream_distance
                                       : ceil_div(stream_distance, bytes) * step * width<Bits>;
  }
};

/// A layout whose contiguous axis is not the last, as a stack of matrices. That axis gives their
/// rows, and those after it their columns, so a column is contiguous. In a channels_last
/// convolution a matrix is a filter, with a row for each input channel.
template <class Bits>
class column_walk {
 public:
  column_walk(const merged_axes& axes, int row_axis)
      : axes_(axes), rows_(axes.extents[row_axis]), row_axis_(row_axis) {
    for (int axis = 0; axis < axes.rank; ++axis) {
      (axis < row_axis ? columns_ : all_rows_) *= axes.extents[axis];
    }
    block_columns_ = std::min(columns_, most_columns);
    is_dense_ = row_axis == 1 && axes.steps[0] == rows_ &&
                (axes.rank == 2 || (axes.rank == 3 && axes.steps[2] == rows_ * columns_));
    is_joined_ = is_dense_ && rows_ < joined_bits / most_columns && rows_ % 64 != 0;
    const std::int64_t room =
        is_joined_ ? std::min(most_rows, joined_bits / block_columns_) : most_rows;
    block_rows_ =
        rows_ <= room ? room / rows_ * rows_ : round_up(ceil_div(rows_, ceil_div(rows_, room)), 64);
  }

  /// Masks the blocks that fall to the share [first, last) of the elements.
  void apply(const masking_pass<Bits>& pass, bit_reader kept, std::int64_t first,
             std::int64_t last) const {
    const std::int64_t size = all_rows_ * columns_;
    const std::int64_t across = ceil_div(columns_, block_columns_);
    const std::int64_t blocks = across * ceil_div(all_rows_, block_rows_);
    const std::int64_t share = ceil_div(size, blocks);
    const std::int64_t end = last == size ? blocks : ceil_div(last, share);
    alignas(64) std::uint64_t columns[most_columns * pitch + 4];
    for (std::int64_t block = ceil_div(first, share); block < end; ++block) {
      const std::int64_t row = block / across * block_rows_;
      const std::int64_t column = block % across * block_columns_;
      const bit_matrix bits{kept, row * columns_ + column, columns_,
                            std::min(block_rows_, all_rows_ - row),
                            std::min(block_columns_, columns_ - column)};
      copy_bit_columns(pass.set, bits, columns, pitch);
      const bit_reader turned(columns, 8 * sizeof columns);
      if (is_joined_) {
        apply_joined(pass, turned, row, bits.rows, column, bits.columns);
      } else {
        apply_columns(pass, turned, row, bits.rows, column, bits.columns);
      }
    }
  }

 private:
  static constexpr std::int64_t most_rows = 1024;
  static constexpr std::int64_t most_columns = 256;
  static constexpr std::int64_t pitch = most_rows / 64;
  static constexpr std::int64_t joined_bits = 1 << 16;

  void apply_columns(const masking_pass<Bits>& pass, bit_reader turned, std::int64_t row,
                     std::int64_t rows, std::int64_t column, std::int64_t columns) const {
    const std::int64_t ahead = is_dense_ && rows_ <= most_rows
                                   ? stream_distance
                                   : pass.ahead(std::min(rows, rows_), axes_.steps[0]);
    const auto visit = [&](std::int64_t done, std::int64_t offset, std::int64_t step,
                           std::int64_t count) {
      std::int64_t matrix = row / rows_;
      for (std::int64_t at = 0, inside = row % rows_; at < rows; inside = 0, ++matrix) {
        const std::int64_t length = std::min(rows - at, rows_ - inside);
        pass({axes_.offset(matrix, row_axis_ + 1) + offset + inside, length, turned,
              done * pitch * 64 + at, count, step, pitch * 64, ahead});
        at += length;
      }
    };
    for_each_run(axes_, column, columns, visit);
  }

  /// Calls `visit(place of its bits)` for each column of each matrix in a block.
  template <class Visitor>
  SECATEUR_INLINE void for_each_column(std::int64_t rows, std::int64_t columns,
                                       const Visitor& visit) const {
    for (std::int64_t at = 0, length = rows_; at < rows; at += length) {
      for (std::int64_t from = at; from < columns * pitch * 64; from += pitch * 64) {
        visit(from);
      }
    }
  }

  /// Short columns follow each other in memory, so their bits are joined to fill whole vectors.
  void apply_joined(const masking_pass<Bits>& pass, bit_reader turned, std::int64_t row,
                    std::int64_t rows, std::int64_t column, std::int64_t columns) const {
    std::uint64_t joined[joined_bits / 64 + 4];
    if (rows_ % 8 == 0) {
      // Each copy may be too long, since the next one writes over it.
      std::byte* out = bytes_of(joined);
      for_each_column(rows, columns, [&, bytes = rows_ / 8](std::int64_t from) {
        std::memcpy(out, turned.byte_of(from), joined_bits / most_columns / 8);
        out += bytes;
      });
    } else {
      clear_padding(joined, rows * columns);
      bit_writer out(joined, 0);
      for_each_column(rows, columns, [&, length = rows_](std::int64_t from) {
        if (length > 56) {
          return out.append(turned, from, length);
        }
        out.append(load<std::uint64_t>(turned.byte_of(from)) >> (from & 7), length);
      });
    }
    const std::int64_t length = columns == columns_ ? rows * columns : rows_ * columns;
    pass({row * columns_ + column * rows_, length, bit_reader(joined, rows * columns), 0,
          rows * columns / length, rows_ * columns_, length});
  }

  const merged_axes& axes_;
  std::int64_t rows_;  ///< Of one matrix.
  int row_axis_;
  std::int64_t all_rows_ = 1;
  std::int64_t columns_ = 1;
  std::int64_t block_rows_;
  std::int64_t block_columns_;
  bool is_dense_;
  bool is_joined_;
};

/// Masks the share [first, last) of the elements. Shares that cover the tensor mask all of it, but
/// which elements a share has depends on the layout.
template <class Bits>
void apply_share(instruction_set set, bit_reader kept, const any_view<host>& in,
                 const any_view<host>& out, std::int64_t first, std::int64_t last) {
  const masking_pass<Bits> pass{set, in.data(), out.writable_data()};
  if (in.is_contiguous() && out.is_contiguous()) {
    return pass({first, last - first, kept, first});
  }
  const merged_axes axes(in);
  const auto row_axis =
      static_cast<int>(std::find(axes.steps, axes.steps + axes.rank, 1) - axes.steps);
  if (kept && row_axis < axes.rank && axes == merged_axes(out)) {
    if (row_axis > 0) {
      return column_walk<Bits>(axes, row_axis).apply(pass, kept, first, last);
    }
    if (axes.extents[0] >= 64) {
      const std::int64_t ahead = pass.ahead(axes.extents[0], axes.steps[1]);
      return for_each_patch(axes, first, last - first, [&](const patch& rows) {
        pass({rows.offset, rows.length, kept, first + rows.done, rows.count, axes.steps[1],
              rows.length, ahead});
      });
    }
  }
  for (; first < last; first += tile_size) {
    const std::int64_t count = std::min(tile_size, last - first);
    alignas(64) std::byte buffer[tile_size * sizeof(Bits)];
    const std::byte* const values = gather<Bits>(pass.in, in, first, count, buffer);
    scatter<Bits>(pass.out, out, first, count, [&](std::byte* target) {
      masking_pass<Bits>{set, values, target}({0, count, kept, first});
    });
  }
}

template <class Bits>
void apply_mask(cpu& ex, bit_reader kept, const any_view<host>& in, const any_view<host>& out) {
  parallel_for(ex, {ex, ceil_div(in.size(), 64), 16 * width<Bits>},
               [&](int, std::int64_t first, std::int64_t last) {
                 apply_share<Bits>(ex.instructions(), kept, in, out, first * 64,
                                   std::min(in.size(), last * 64));
               });
}

/// The tiles of all the tensors are one range of work.
template <class InputAt>
void apply_masks(cpu& ex, std::int64_t tensors, const InputAt& input_at) {
  scratch_scope scratch(ex);
  auto* const starts = scratch.take<std::int64_t>(tensors + 1);
  starts[0] = 0;
  for (std::int64_t t = 0; t < tensors; ++t) {
    starts[t + 1] = starts[t] + ceil_div(input_at(t).values.size(), tile_size);
  }
  const work_split work(ex, starts[tensors], tile_size);
  parallel_for(ex, work, [&](int, std::int64_t tile, std::int64_t last) {
    auto t = std::upper_bound(starts, starts + tensors, tile) - starts - 1;
    for (; tile < last; tile = starts[++t]) {
      const masked_input<host> in = input_at(t);
      if (in.values.size() == 0) {
        continue;
      }
      visit_dtype(in.values.dtype(), [&]<class T>(T /*unused*/) {
        apply_share<bits_of<T>>(ex.instructions(), kept_of(in), in.values, in.values,
                                (tile - starts[t]) * tile_size,
                                std::min(in.values.size(), (last - starts[t]) * tile_size));
      });
    }
  });
}

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE
