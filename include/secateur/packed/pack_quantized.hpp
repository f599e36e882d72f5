#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "secateur/packed/repack.hpp"

// The `pack-quantized` layout of compressed-tensors, which transformers reads. Each row of codes is
// a stream of bits of its own, lowest first, in whole 32-bit words. Zero points are packed in the
// same way, but down the columns.

namespace SECATEUR_NAMESPACE {

/// What compressed-tensors must be told of a weight, in its own terms.
struct pack_quantized_scheme {
  /// What shares a scale.
  enum class strategy_type : std::uint8_t { tensor, channel, group };

  int bits = 8;
  bool symmetric = true;
  strategy_type strategy = strategy_type::channel;
  /// The weights of a row that share a scale.
  std::int64_t group_size = 0;
};

namespace detail {

inline pack_quantized_scheme pack_quantized_scheme_of(const any_grid& grid, const tiling& units,
                                                      dtype model) {
  const auto require = [&](bool holds, const std::string& need) {
    if (!holds) {
      fail("compressed-tensors' pack-quantized layout needs ", need, ", not ",
           scheme_text(grid, units));
    }
  };
  const shape& extents = units.shape();
  require(extents.rank() == 2 && extents.size() > 0, "a matrix that is not empty");
  require(grid.is_integer() && grid.bits() <= 8, "integers of at most 8 bits");
  require(scale_dtype_of(grid) == model, concat("scales in the model's dtype, ", model));
  const std::int64_t size = units.block()[1];
  const bool by_rows = units.block()[0] == 1;
  require(by_rows ? extents[1] % size == 0 : units.grid().size() == 1,
          "a scale for the tensor, for each row, or for whole groups along a row");
  using enum pack_quantized_scheme::strategy_type;
  const bool whole_rows = size == extents[1];
  return {grid.bits(), grid.is_symmetric(), !by_rows ? tensor : whole_rows ? channel : group, size};
}

template <class Space>
pack_quantized_scheme pack_quantized_scheme_of(const quantized_tensor<Space>& in, dtype model) {
  return pack_quantized_scheme_of(in.params().grid(), in.params().view(in.shape()).units(), model);
}

inline tiling units_of(const pack_quantized_scheme& scheme, const shape& matrix) {
  const bool whole = scheme.strategy == pack_quantized_scheme::strategy_type::tensor;
  return {matrix, blocks{shape{whole ? matrix[0] : 1, scheme.group_size}}};
}

/// Whether `wide` can store any weight of the scheme `own` with the same values.
inline bool holds(const pack_quantized_scheme& wide, const pack_quantized_scheme& own) {
  using enum pack_quantized_scheme::strategy_type;
  const bool shares_less = wide.strategy == group
                               ? wide.group_size > 0 && own.group_size % wide.group_size == 0
                               : own.strategy <= wide.strategy;
  return shares_less && wide.bits >= own.bits && wide.bits <= 8 &&
         (own.symmetric || !wide.symmetric);
}

inline pack_quantized_scheme widened(const pack_quantized_scheme& own,
                                     std::optional<pack_quantized_scheme> wide,
                                     std::int64_t columns) {
  if (!wide) {
    return own;
  }
  if (!holds(*wide, own)) {
    fail("a scheme of ", wide->bits, " bits in groups of ", wide->group_size,
         " cannot hold codes of ", own.bits, " bits in groups of ", own.group_size,
         "; it needs as many bits, their zero points, and scales that are shared no further");
  }
  if (wide->strategy != pack_quantized_scheme::strategy_type::group) {
    wide->group_size = columns;
  }
  return *wide;
}

/// Codes as distances from the lowest code of a type that may have more bits.
struct widened_codes {
  offset_codes codes;
  std::uint32_t added;

  SECATEUR_HD std::uint32_t operator[](std::int64_t index) const { return codes[index] + added; }
};

/// Zero points likewise. Those of a symmetric grid, which has no `data`, are in the middle.
struct offset_zero_points {
  const float* data;
  std::int64_t repeats;
  int added;

  SECATEUR_HD std::uint32_t operator[](std::int64_t index) const {
    const int own = data != nullptr ? static_cast<int>(data[index / repeats]) : 0;
    return static_cast<std::uint32_t>(own + added);
  }
};

/// Packs one row or column of a matrix into the same row or column of words.
template <class Values>
struct pack_line {
  Values values;
  std::int32_t* words;
  int bits;
  std::int64_t length;
  std::int64_t along;  ///< The step within a line, among values and words alike.
  std::int64_t values_across;
  std::int64_t words_across;

  SECATEUR_HD void operator()(std::int64_t line) const {
    std::int64_t next = line * words_across;
    std::uint64_t held = 0;
    int count = 0;
    for (std::int64_t i = 0; i < length; ++i) {
      held |= std::uint64_t{values[line * values_across + i * along]} << count;
      count += bits;
      if (count >= 32) {
        words[next] = static_cast<std::int32_t>(held);
        next += along;
        held >>= 32U;
        count -= 32;
      }
    }
    if (count > 0) {
      words[next] = static_cast<std::int32_t>(held);
    }
  }
};

struct store_scale_as {
  const float* scales;
  std::int64_t repeats;
  dtype type;
  std::byte* out;

  SECATEUR_HD void operator()(std::int64_t index) const {
    store_as(type, out + index * size_of(type), scales[index / repeats]);
  }
};

struct store_signed_zero_point {
  offset_zero_points values;
  int bits;
  std::int8_t* out;

  SECATEUR_HD void operator()(std::int64_t index) const {
    out[index] = static_cast<std::int8_t>(static_cast<int>(values[index]) - (1 << (bits - 1)));
  }
};

}  // namespace detail

/// The tensors that compressed-tensors keeps for one weight, under the names of the members. A
/// value: copies are deep. Views are valid until it is assigned to or destroyed.
template <memory_space Space = host>
class pack_quantized_tensor {
 public:
  using space_type = Space;

  /// As `to_pack_quantized`.
  template <executor Executor>
  SECATEUR_INLINE pack_quantized_tensor(Executor& ex, const quantized_tensor<Space>& in,
                                        dtype model,
                                        const std::optional<pack_quantized_scheme>& wider = {})
      : scheme_(detail::widened(detail::pack_quantized_scheme_of(in, model), wider,
                                in.shape().rank() == 2 ? in.shape()[1] : 0)),
        units_(detail::units_of(scheme_, in.shape())),
        dtype_(model),
        words_(detail::make_buffer<Space>(ex, bytes(packed_shape().size() * 4))),
        scales_(detail::make_buffer<Space>(ex, bytes(units_.grid().size() * size_of(model)))),
        zero_points_(detail::make_buffer<Space>(
            ex, scheme_.symmetric ? 0 : bytes(zero_point_shape().size() * 4))) {
    using ops = detail::backend<Executor>;
    const any_grid& grid = in.params().grid();
    const int bits = scheme_.bits;
    const int middle = 1 << (bits - 1);
    const int added = middle - (1 << (grid.bits() - 1));
    const std::int64_t rows = in.shape()[0];
    const std::int64_t columns = in.shape()[1];
    // Each unit of the codes is a run of this many units of a wider scheme.
    const std::int64_t repeats = units_.grid().size() / in.params().scales().size();
    const detail::widened_codes codes{detail::offset_codes(in), static_cast<std::uint32_t>(added)};
    ops::require_reachable(ex, in.codes());
    ops::for_each(
        ex, rows, columns,
        detail::pack_line<detail::widened_codes>{codes, static_cast<std::int32_t*>(words_.data()),
                                                 bits, columns, 1, columns, words_for(columns)});
    ops::for_each(ex, units_.grid().size(), 4,
                  detail::store_scale_as{in.params().scales().data(), repeats, model,
                                         static_cast<std::byte*>(scales_.data())});
    if (scheme_.symmetric) {
      return;
    }
    const detail::offset_zero_points zero_points{
        grid.is_symmetric() ? nullptr : in.params().zero_points().data(), repeats,
        grid.is_symmetric() || grid.as_int().is_signed ? middle : added};
    if (has_one_scale()) {
      ops::for_each(ex, 1, 1,
                    detail::store_signed_zero_point{
                        zero_points, bits, static_cast<std::int8_t*>(zero_points_.data())});
    } else {
      ops::for_each(ex, units_.grid()[1], rows,
                    detail::pack_line<detail::offset_zero_points>{
                        zero_points, static_cast<std::int32_t*>(zero_points_.data()), bits, rows,
                        units_.grid()[1], 1, 1});
    }
  }

  pack_quantized_tensor(const pack_quantized_tensor&) = default;
  pack_quantized_tensor(pack_quantized_tensor&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  pack_quantized_tensor& operator=(pack_quantized_tensor other) noexcept {
    std::swap(units_, other.units_);
    std::swap(dtype_, other.dtype_);
    std::swap(scheme_, other.scheme_);
    std::swap(words_, other.words_);
    std::swap(scales_, other.scales_);
    std::swap(zero_points_, other.zero_points_);
    return *this;
  }
  ~pack_quantized_tensor() = default;

  [[nodiscard]] const pack_quantized_scheme& scheme() const { return scheme_; }
  [[nodiscard]] Space space() const { return words_.space(); }

  /// [outputs, inputs].
  [[nodiscard]] const shape& weight_shape() const { return units_.shape(); }
  /// [outputs, ceil(inputs * bits / 32)].
  [[nodiscard]] tensor_view<const std::int32_t, Space> weight_packed() const {
    return {space(), static_cast<const std::int32_t*>(words_.data()), packed_shape()};
  }
  /// [outputs, groups] in the model's dtype, or [1] for the whole tensor.
  [[nodiscard]] any_view<Space> weight_scale() const {
    return {space(), scales_.data(), dtype_, has_one_scale() ? shape{1} : units_.grid()};
  }
  /// int32 [ceil(outputs * bits / 32), groups], or int8 [1] for the whole tensor. A symmetric
  /// scheme has none.
  [[nodiscard]] std::optional<any_tensor> weight_zero_point() const {
    if (scheme_.symmetric) {
      return {};
    }
    return any_tensor(space(), zero_points_.data(),
                      has_one_scale() ? storage_type::int8 : storage_type::int32,
                      zero_point_shape());
  }

 private:
  static std::size_t bytes(std::int64_t count) { return static_cast<std::size_t>(count); }

  [[nodiscard]] bool has_one_scale() const {
    return scheme_.strategy == pack_quantized_scheme::strategy_type::tensor;
  }
  [[nodiscard]] std::int64_t words_for(std::int64_t count) const {
    return detail::ceil_div(count * scheme_.bits, 32);
  }
  [[nodiscard]] shape packed_shape() const {
    return {weight_shape()[0], words_for(weight_shape()[1])};
  }
  [[nodiscard]] shape zero_point_shape() const {
    return has_one_scale() ? shape{1} : shape{words_for(weight_shape()[0]), units_.grid()[1]};
  }

  pack_quantized_scheme scheme_;
  tiling units_;
  dtype dtype_;
  detail::buffer<Space> words_;
  detail::buffer<Space> scales_;
  detail::buffer<Space> zero_points_;
};

inline namespace SECATEUR_BASELINE {

/// Repacks the codes of a matrix for a model of this dtype. They must be integers of at most 8
/// bits, with scales in that dtype for the tensor, for each row, or for whole groups along a row;
/// any other scheme is an error that names it. `wider` stores the same values in a scheme with more
/// bits, smaller groups or zero points, for a loader that takes one scheme for a model.
template <executor Executor, class Space>
[[nodiscard]] pack_quantized_tensor<Space> to_pack_quantized(
    Executor& ex, const quantized_tensor<Space>& in, dtype model,
    const std::optional<pack_quantized_scheme>& wider = {}) {
  return {ex, in, model, wider};
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
