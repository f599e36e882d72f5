#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>

#include "secateur/packed/packing.hpp"

namespace SECATEUR_NAMESPACE {

template <memory_space Space>
class csr_view;

namespace detail {

inline problem check_csr_limits(const shape& extents, std::int64_t values) {
  constexpr std::int64_t most = std::numeric_limits<std::int32_t>::max();
  if (rows_of(extents) > most || columns_of(extents) > most || values > most) {
    return refusal("CSR has 32-bit indices, which cannot reach ", values, " values in shape ",
                   extents, "; a bitmask can");
  }
  return {};
}

struct bad_csr_row {
  enum class cause : std::uint8_t { none, ends, offsets, column };

  cause what;
  std::int64_t row;
  std::int64_t first;  ///< Or the column at fault.
  std::int64_t last;
  std::int64_t limit;

  [[nodiscard]] error failure() const {
    if (what == cause::ends) {
      return refusal("the row offsets run from ", first, " to ", last, " but should run from 0 to ",
                     limit, ", the number of values");
    }
    return what == cause::offsets
               ? refusal("row ", row, " has offsets ", first, " to ", last,
                         ", which are not a range of the ", limit, " values")
               : refusal("row ", row, " has column ", first,
                         ", but its columns must ascend within [0, ", limit, ")");
  }
  [[noreturn]] void raise() const { detail::raise(failure()); }
};

template <class Space>
struct csr_check {
  csr_view<Space> view;

  [[nodiscard]] std::int64_t count() const { return view.rows() + 1; }

  [[nodiscard]] SECATEUR_HD bad_csr_row report(std::int64_t row) const {
    using cause = bad_csr_row::cause;
    const std::int32_t* const offsets = view.row_offsets();
    const std::int64_t values = view.values().size();
    if (row == view.rows()) {
      const bool sound = offsets[0] == 0 && offsets[row] == values;
      return {sound ? cause::none : cause::ends, row, offsets[0], offsets[row], values};
    }
    if (offsets[row] < 0 || offsets[row + 1] < offsets[row] || offsets[row + 1] > values) {
      return {cause::offsets, row, offsets[row], offsets[row + 1], values};
    }
    std::int64_t previous = -1;
    for (std::int64_t position = offsets[row]; position < offsets[row + 1]; ++position) {
      const std::int64_t column = view.column_indices()[position];
      if (column <= previous || column >= view.columns()) {
        return {cause::column, row, column, 0, view.columns()};
      }
      previous = column;
    }
    return {cause::none, row, 0, 0, 0};
  }

  [[nodiscard]] SECATEUR_HD bool is_bad(std::int64_t row) const {
    return report(row).what != bad_csr_row::cause::none;
  }
};

}  // namespace detail

/// Compressed sparse rows with zero-based 32-bit indices and ascending columns, as Eigen and
/// cuSPARSE take them. Trivially copyable.
template <memory_space Space = host>
class csr_view : public detail::packed_layout<Space> {
 public:
  /// `row_offsets` are rows + 1 aligned 32-bit integers, and `column_indices` one for each value.
  /// This checks the sizes but trusts the contents; for a file's, see `try_from` and `validate`.
  csr_view(Space space, const shape& extents, std::span<const std::byte> row_offsets,
           std::span<const std::byte> column_indices, const packed_values<Space>& values)
      : detail::packed_layout<Space>(space, extents, values),
        offsets_(reinterpret_cast<const std::int32_t*>(row_offsets.data())),
        indices_(reinterpret_cast<const std::int32_t*>(column_indices.data())) {
    detail::raise_if(check_sizes(extents, row_offsets, column_indices, values));
  }

  /// Checks the contents too, and returns any error.
  static result<csr_view> try_from(const shape& extents, std::span<const std::byte> row_offsets,
                                   std::span<const std::byte> column_indices,
                                   const packed_values<Space>& values)
    requires std::same_as<Space, host>
  {
    if (detail::problem found = check_sizes(extents, row_offsets, column_indices, values)) {
      return *found;
    }
    return detail::if_sound<detail::csr_check<Space>>(
        csr_view(Space{}, extents, row_offsets, column_indices, values));
  }

  /// rows + 1 positions in `values()`, from 0 to their number.
  [[nodiscard]] SECATEUR_HD const std::int32_t* row_offsets() const { return offsets_; }
  /// The column of each value.
  [[nodiscard]] SECATEUR_HD const std::int32_t* column_indices() const { return indices_; }
  /// The bytes of the offsets, the columns and the values together.
  [[nodiscard]] std::int64_t byte_count() const {
    return 4 * (this->rows() + 1 + this->values().size()) + this->values().byte_count();
  }

 private:
  static detail::problem check_sizes(const shape& extents, std::span<const std::byte> row_offsets,
                                     std::span<const std::byte> column_indices,
                                     const packed_values<Space>& values) {
    detail::problem found = detail::packed_layout<Space>::check_values(extents, values);
    if (!found) {
      found = detail::check_csr_limits(extents, values.size());
    }
    if (!found) {
      found =
          detail::check_array("row offsets", row_offsets,
                              detail::field_bytes(detail::rows_of(extents) + 1, 32), 4, extents);
    }
    return found ? found
                 : detail::check_array("column indices", column_indices,
                                       detail::field_bytes(values.size(), 32), 4, extents);
  }

  const std::int32_t* offsets_;
  const std::int32_t* indices_;
};

/// Owns what a `csr_view` shows. It never changes, so copies share their memory.
template <memory_space Space = host>
class csr_tensor : public detail::packed_owner<Space> {
 public:
  /// Valid while this tensor, or a copy of it, lives.
  [[nodiscard]] csr_view<Space> view() const {
    const detail::packed_parts<Space>& own = this->parts();
    return {this->space(), own.extents, own.bytes_of(own.offsets), own.bytes_of(own.pattern),
            own.values()};
  }

  /// A copy in the space of `ex`.
  template <executor Executor, class Copy = csr_tensor<typename Executor::space_type>>
  [[nodiscard]] SECATEUR_INLINE Copy to(Executor& ex) const {
    return detail::packed_access::copy<Copy>(ex, this->parts());
  }

 private:
  friend struct detail::packed_access;
  csr_tensor() = default;
};

inline namespace SECATEUR_BASELINE {

/// Packs the survivors of a tensor. Its rows, columns and survivors must each be fewer than 2^31.
/// It waits for the executor.
template <executor Executor, packable In>
[[nodiscard]] auto pack_csr(Executor& ex, const In& in, pack_options options = {}) {
  if constexpr (detail::require_same_space<Executor, In>()) {
    detail::packer<Executor> work(ex, in, options);
    const auto table = work.count_survivors();
    detail::raise_if(detail::check_csr_limits(work.parts.extents, work.parts.count));
    auto columns =
        detail::backend<Executor>::make_buffer(ex, detail::field_bytes(work.parts.count, 32));
    work.template gather<std::int32_t>(table, static_cast<std::int32_t*>(columns.data()));
    work.parts.pattern = std::move(columns);
    return detail::packed_access::own<csr_tensor<typename Executor::space_type>>(
        std::move(work.parts));
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
