#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "secateur/core/result.hpp"
#include "secateur/quant/convert.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// Reads no byte that holds none of the field.
SECATEUR_HD inline std::uint64_t read_field(const std::byte* data, std::int64_t position,
                                            int bits) {
  if (bits == 32) {
    return load<std::uint32_t>(data + position * 4);
  }
  if (bits == 16) {
    return load<std::uint16_t>(data + position * 2);
  }
  if (bits == 64) {
    return load<std::uint64_t>(data + position * 8);
  }
  const std::byte* const first = data + (position * bits >> 3);
  const auto skipped = static_cast<int>(position * bits & 7);
  std::uint32_t window = 0;
  for (int shift = 0; shift < skipped + bits; shift += 8) {
    window |= static_cast<std::uint32_t>(first[shift / 8]) << shift;
  }
  return window >> skipped & low_bits(bits);
}

/// Writes fields one after another. Writers that start at multiples of 8 share no byte.
class field_writer {
 public:
  SECATEUR_HD field_writer(std::byte* data, std::int64_t position, int bits)
      : next_(data + position / 8 * bits), bits_(bits) {}

  SECATEUR_HD void put(std::uint64_t field) {
    if (bits_ == 32) {
      put_whole(static_cast<std::uint32_t>(field));
    } else if (bits_ == 16) {
      put_whole(static_cast<std::uint16_t>(field));
    } else if (bits_ == 64) {
      put_whole(field);
    } else {
      pending_ |= static_cast<std::uint32_t>(field) << filled_;
      for (filled_ += bits_; filled_ >= 8; filled_ -= 8, pending_ >>= 8U) {
        put_whole(static_cast<std::uint8_t>(pending_));
      }
    }
  }

  /// Pads the last byte with 0.
  SECATEUR_HD void finish() {
    if (filled_ > 0) {
      put_whole(static_cast<std::uint8_t>(pending_));
    }
  }

 private:
  template <class T>
  SECATEUR_HD void put_whole(T value) {
    store(next_, value);
    next_ += sizeof value;
  }

  std::byte* next_;
  int bits_;
  int filled_ = 0;
  std::uint32_t pending_ = 0;
};

}  // namespace detail

/// The values that a packed tensor stores, one after another: floating-point numbers, or codes laid
/// out as by `convert`. Trivially copyable. The view that is given these checks them.
template <memory_space Space = host>
class packed_values {
 public:
  using space_type = Space;

  packed_values(std::span<const std::byte> bytes, std::int64_t count, secateur::dtype type)
      : data_(bytes.data()), byte_count_(std::ssize(bytes)), size_(count), dtype_(type), none_() {}

  /// `params` are laid over the shape of the whole tensor.
  packed_values(std::span<const std::byte> bytes, std::int64_t count,
                const quant_params_view<Space>& params)
      : data_(bytes.data()),
        byte_count_(std::ssize(bytes)),
        size_(count),
        quantized_(true),
        params_(params) {}

  [[nodiscard]] SECATEUR_HD const std::byte* data() const { return data_; }
  [[nodiscard]] SECATEUR_HD std::int64_t byte_count() const { return byte_count_; }
  /// The number of values.
  [[nodiscard]] SECATEUR_HD std::int64_t size() const { return size_; }
  /// The bits of one value.
  [[nodiscard]] SECATEUR_HD int bits() const {
    return quantized_ ? params_.grid().bits() : 8 * size_of(dtype_);
  }
  [[nodiscard]] SECATEUR_HD bool is_quantized() const { return quantized_; }
  /// Meaningful only if the values are not quantized.
  [[nodiscard]] SECATEUR_HD secateur::dtype dtype() const { return dtype_; }
  /// Only if the values are quantized. Unchecked.
  [[nodiscard]] SECATEUR_HD const quant_params_view<Space>& params() const { return params_; }

  /// The stored bits of the value at this position. Unchecked.
  [[nodiscard]] SECATEUR_HD std::uint64_t raw(std::int64_t position) const {
    return detail::read_field(data_, position, bits());
  }

  /// The value at this position, as a float. `index` is its row-major index in the whole tensor,
  /// which chooses the scale of a code. Unchecked.
  [[nodiscard]] SECATEUR_HD float value(std::int64_t position, std::int64_t index) const {
    const std::uint64_t field = raw(position);
    if (quantized_) {
      return params_.of_element(index).decode(static_cast<std::int32_t>(field));
    }
    switch (dtype_) {
      case secateur::dtype::float16:
        return half::from_bits(static_cast<std::uint16_t>(field));
      case secateur::dtype::bfloat16:
        return bfloat16::from_bits(static_cast<std::uint16_t>(field));
      case secateur::dtype::float32:
        return detail::bit_cast<float>(static_cast<std::uint32_t>(field));
      case secateur::dtype::float64:
        break;
    }
    return static_cast<float>(detail::bit_cast<double>(field));
  }

 private:
  const std::byte* data_;
  std::int64_t byte_count_;
  std::int64_t size_;
  secateur::dtype dtype_ = secateur::dtype::float32;
  bool quantized_ = false;
  union {  // device code cannot call std::optional
    char none_;
    quant_params_view<Space> params_;
  };
};

namespace detail {

/// Follows ascending indices through the units of quantized values, and looks up each run once.
template <class Space>
class scale_cursor {
 public:
  SECATEUR_HD explicit scale_cursor(const packed_values<Space>& values) : values_(values) {}

  SECATEUR_HD unit_scale scale_at(std::int64_t index) {
    seek(index);
    return scale_;
  }

  /// The bits that stand for +0, whatever the values are.
  SECATEUR_HD std::uint64_t zero_at(std::int64_t index) {
    if (values_.is_quantized()) {
      seek(index);
    }
    return zero_;
  }

 private:
  SECATEUR_HD void seek(std::int64_t index) {
    if (index < end_) {
      return;
    }
    const quantizer own = values_.params().of_element(index);
    scale_ = quantizer_access::scale(own);
    zero_ = static_cast<std::uint64_t>(own.encode(0.0F));

    const tiling& units = values_.params().units();
    std::int64_t inner = 1;
    int axis = units.shape().rank() - 1;
    for (; axis >= 0 && units.grid()[axis] == 1; --axis) {
      inner *= units.shape()[axis];
    }
    end_ = inner;
    if (axis >= 0) {
      const std::int64_t extent = units.shape()[axis];
      const std::int64_t block = units.block()[axis];
      const std::int64_t at = index / inner % extent;
      end_ = (index / inner + at_most(block - at % block, extent - at)) * inner;
    }
  }

  const packed_values<Space>& values_;
  std::int64_t end_ = 0;
  unit_scale scale_;
  std::uint64_t zero_ = 0;
};

inline problem check_array(const char* name, std::span<const std::byte> given, std::size_t bytes,
                           std::size_t alignment, const shape& extents) {
  if (given.size() != bytes) {
    return refusal("the ", name, " of a packed tensor of shape ", extents, " should take ", bytes,
                   " bytes, not ", given.size());
  }
  if (bytes > 0 && reinterpret_cast<std::uintptr_t>(given.data()) % alignment != 0) {
    return refusal("the ", name, " of a packed tensor must be aligned to ", alignment, " bytes");
  }
  return {};
}

inline std::int64_t rows_of(const shape& extents) { return extents.rank() < 2 ? 1 : extents[0]; }

inline std::int64_t columns_of(const shape& extents) {
  return extents.rank() < 2 ? extents.size() : split_at(extents, 0).inner;
}

/// What the views of all packed forms share. They inherit these members.
template <class Space>
class packed_layout {
 public:
  using space_type = Space;

  [[nodiscard]] SECATEUR_HD const secateur::shape& shape() const { return shape_; }
  /// The number of elements, stored or not.
  [[nodiscard]] SECATEUR_HD std::int64_t size() const { return shape_.size(); }
  /// A row is one index of axis 0, all other axes together. A vector or a scalar is one row.
  [[nodiscard]] SECATEUR_HD std::int64_t rows() const { return rows_; }
  [[nodiscard]] SECATEUR_HD std::int64_t columns() const { return columns_; }
  [[nodiscard]] SECATEUR_HD const packed_values<Space>& values() const { return values_; }
  [[nodiscard]] SECATEUR_HD Space space() const { return space_; }

 protected:
  packed_layout(Space space, const secateur::shape& extents, const packed_values<Space>& values)
      : shape_(extents),
        rows_(rows_of(extents)),
        columns_(columns_of(extents)),
        values_(values),
        space_(space) {}

  static problem check_values(const secateur::shape& extents, const packed_values<Space>& values) {
    if (values.size() < 0 || values.size() > extents.size()) {
      return refusal("a tensor of shape ", extents, " cannot store ", values.size(), " values");
    }
    if (values.is_quantized() && values.params().units().shape() != extents) {
      return refusal("the packed tensor has shape ", extents, " but its scales are laid over ",
                     values.params().units().shape());
    }
    return check_array("values", {values.data(), static_cast<std::size_t>(values.byte_count())},
                       field_bytes(values.size(), values.bits()),
                       values.is_quantized() ? 1 : size_of(values.dtype()), extents);
  }

 private:
  secateur::shape shape_;
  std::int64_t rows_;
  std::int64_t columns_;
  packed_values<Space> values_;
  Space space_;
};

/// A check has `count()`, `is_bad(i)` and `report(i)`, whose result has `failure()` and `raise()`.
template <class Check>
problem first_problem(const Check& check) {
  for (std::int64_t i = 0; i < check.count(); ++i) {
    if (check.is_bad(i)) {
      return check.report(i).failure();
    }
  }
  return {};
}

/// The view, if the arrays that its check reads are sound.
template <class Check, class View>
result<View> if_sound(const View& view) {
  if (problem found = first_problem(Check{view})) {
    return *found;
  }
  return view;
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
