#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "secateur/packed/packing.hpp"

namespace SECATEUR_NAMESPACE {

template <memory_space Space>
class bitmask_view;

namespace detail {

struct bad_row_offset {
  std::int64_t row;  ///< One past the last if the ends of the offsets are wrong.
  std::int64_t rows;
  std::int64_t first;
  std::int64_t last;
  std::int64_t expected;

  [[nodiscard]] error failure() const {
    return row == rows ? refusal("the row offsets run from ", first, " to ", last,
                                 " but should run from 0 to ", expected, ", the number of values")
                       : refusal("row ", row, " has offsets ", first, " to ", last,
                                 " but its mask keeps ", expected);
  }
  [[noreturn]] void raise() const { detail::raise(failure()); }
};

template <class Space>
struct bitmask_check {
  bitmask_view<Space> view;

  [[nodiscard]] std::int64_t count() const { return view.rows() + 1; }

  [[nodiscard]] SECATEUR_HD bad_row_offset report(std::int64_t row) const {
    const std::int64_t* const offsets = view.row_offsets();
    if (row == view.rows()) {
      return {row, row, offsets[0], offsets[row], view.values().size()};
    }
    return {row, view.rows(), offsets[row], offsets[row + 1],
            count_between(view.mask(), row * view.columns(), (row + 1) * view.columns())};
  }

  [[nodiscard]] SECATEUR_HD bool is_bad(std::int64_t row) const {
    const bad_row_offset found = report(row);
    return found.first < 0 || found.last < found.first ||
           found.last - found.first != found.expected || (row == view.rows() && found.first != 0);
  }
};

}  // namespace detail

/// A mask, the values that it keeps in row-major order, and the position at which each row's
/// values start. Trivially copyable, for the caller's own kernel.
template <memory_space Space = host>
class bitmask_view : public detail::packed_layout<Space> {
 public:
  /// `mask_bits` are ceil(size / 8) bytes, and `row_offsets` are rows + 1 aligned 64-bit integers.
  /// This checks the sizes but trusts the contents; for a file's, see `try_from` and `validate`.
  bitmask_view(Space space, const shape& extents, std::span<const std::byte> mask_bits,
               std::span<const std::byte> row_offsets, const packed_values<Space>& values)
      : detail::packed_layout<Space>(space, extents, values),
        mask_(space, mask_bits.data(), mask_bits.size(), extents),
        offsets_(reinterpret_cast<const std::int64_t*>(row_offsets.data())) {
    detail::raise_if(check_sizes(extents, mask_bits, row_offsets, values));
  }

  /// Checks the contents too, and returns any error.
  static result<bitmask_view> try_from(const shape& extents, std::span<const std::byte> mask_bits,
                                       std::span<const std::byte> row_offsets,
                                       const packed_values<Space>& values)
    requires std::same_as<Space, host>
  {
    if (detail::problem found = check_sizes(extents, mask_bits, row_offsets, values)) {
      return *found;
    }
    return detail::if_sound<detail::bitmask_check<Space>>(
        bitmask_view(Space{}, extents, mask_bits, row_offsets, values));
  }

  [[nodiscard]] SECATEUR_HD const mask_view<Space>& mask() const { return mask_; }
  /// rows + 1 positions in `values()`, from 0 to their number.
  [[nodiscard]] SECATEUR_HD const std::int64_t* row_offsets() const { return offsets_; }
  /// The bytes of the mask, the offsets and the values together.
  [[nodiscard]] std::int64_t byte_count() const {
    return mask_.byte_count() + 8 * (this->rows() + 1) + this->values().byte_count();
  }

 private:
  static detail::problem check_sizes(const shape& extents, std::span<const std::byte> mask_bits,
                                     std::span<const std::byte> row_offsets,
                                     const packed_values<Space>& values) {
    detail::problem found =
        detail::check_array("mask", mask_bits, detail::field_bytes(extents.size(), 1), 1, extents);
    if (!found) {
      const auto entries = static_cast<std::size_t>(detail::rows_of(extents) + 1);
      found = detail::check_array("row offsets", row_offsets, 8 * entries, 8, extents);
    }
    return found ? found : detail::packed_layout<Space>::check_values(extents, values);
  }

  mask_view<Space> mask_;
  const std::int64_t* offsets_;
};

/// Owns what a `bitmask_view` shows. It never changes, so copies share their memory.
template <memory_space Space = host>
class bitmask_tensor : public detail::packed_owner<Space> {
 public:
  /// Valid while this tensor, or a copy of it, lives.
  [[nodiscard]] bitmask_view<Space> view() const {
    const detail::packed_parts<Space>& own = this->parts();
    return {this->space(), own.extents,
            own.bytes_of(own.pattern).first(detail::field_bytes(own.extents.size(), 1)),
            own.bytes_of(own.offsets), own.values()};
  }

  /// A copy in the space of `ex`.
  template <executor Executor, class Copy = bitmask_tensor<typename Executor::space_type>>
  [[nodiscard]] SECATEUR_INLINE Copy to(Executor& ex) const {
    return detail::packed_access::copy<Copy>(ex, this->parts());
  }

 private:
  friend struct detail::packed_access;
  bitmask_tensor() = default;
};

inline namespace SECATEUR_BASELINE {

/// Packs the survivors of a tensor of any shape and strides. It waits for the executor.
template <executor Executor, packable In>
[[nodiscard]] auto pack_bitmask(Executor& ex, const In& in, pack_options options = {}) {
  if constexpr (detail::require_same_space<Executor, In>()) {
    detail::packer<Executor> work(ex, in, options);
    work.template gather<std::int64_t>(work.count_survivors(), nullptr);
    return detail::packed_access::own<bitmask_tensor<typename Executor::space_type>>(
        std::move(work.parts));
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
