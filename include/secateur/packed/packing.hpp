#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>

#include "secateur/packed/positions.hpp"
#include "secateur/packed/values.hpp"
#include "secateur/quant/convert.hpp"

// What packing into any form shares: finding the survivors, and gathering their values.

namespace SECATEUR_NAMESPACE {

/// For `pack_bitmask`, `pack_two_of_four` and `pack_csr`.
struct pack_options {
  /// Stores each -0, so that unpacking gives every bit back. Otherwise -0, which pruning by
  /// multiplication leaves, counts as pruned and comes back as +0. A `masked` input ignores this.
  bool keep_negative_zero = false;
};

/// What can be packed. Of a `masked` tensor the elements that its mask keeps survive; of any other
/// floating tensor, or of a `quantized_tensor`, those that are not zero.
template <class T>
concept packable = maybe_masked<T> || std::same_as<T, quantized_tensor<typename T::space_type>>;

namespace detail {

/// All the values of a tensor, at the offsets that a layout gives.
template <class Space>
struct dense_values {
  packed_values<Space> values;
  layout places;

  [[nodiscard]] SECATEUR_HD std::uint64_t raw(std::int64_t index) const {
    return values.raw(places.offset(index));
  }
};

/// The memory of a packed tensor. It never changes once it is filled, so copies share it.
template <class Space>
struct packed_parts {
  shape extents;
  buffer<Space> pattern;  ///< A mask, index nibbles, or columns.
  buffer<Space> offsets;
  buffer<Space> stored;
  std::int64_t count = 0;
  dtype type = dtype::float32;
  std::optional<quant_params<Space>> params;

  static std::span<const std::byte> bytes_of(const buffer<Space>& part) {
    return {static_cast<const std::byte*>(part.data()), part.size()};
  }

  [[nodiscard]] packed_values<Space> values() const {
    return params ? packed_values<Space>(bytes_of(stored), count, params->view(extents))
                  : packed_values<Space>(bytes_of(stored), count, type);
  }
};

struct packed_access;

/// What the owners of all packed forms share. They inherit these members.
template <class Space>
class packed_owner {
 public:
  using space_type = Space;

  packed_owner(const packed_owner&) = default;
  packed_owner& operator=(const packed_owner&) = default;
  ~packed_owner() = default;

  [[nodiscard]] const secateur::shape& shape() const { return parts_->extents; }
  [[nodiscard]] Space space() const { return parts_->stored.space(); }
  /// The parameters of the codes, or null if the values are not quantized.
  [[nodiscard]] const quant_params<Space>* params() const {
    return parts_->params ? &*parts_->params : nullptr;
  }

 protected:
  packed_owner() = default;
  [[nodiscard]] const packed_parts<Space>& parts() const { return *parts_; }

 private:
  friend struct packed_access;

  std::shared_ptr<const packed_parts<Space>> parts_;
};

struct packed_access {
  template <class Owner, class Space>
  static Owner own(packed_parts<Space>&& parts) {
    Owner owner;
    owner.parts_ = std::make_shared<const packed_parts<Space>>(std::move(parts));
    return owner;
  }

  template <class Owner, class Executor, class Space>
  SECATEUR_INLINE static Owner copy(Executor& ex, const packed_parts<Space>& from) {
    packed_parts<typename Executor::space_type> to;
    to.extents = from.extents;
    to.pattern = detail::copy_to(ex, from.pattern);
    to.offsets = detail::copy_to(ex, from.offsets);
    to.stored = detail::copy_to(ex, from.stored);
    to.count = from.count;
    to.type = from.type;
    if (from.params) {
      to.params.emplace(from.params->to(ex));
    }
    return own<Owner>(std::move(to));
  }
};

template <class Space>
struct mark_nonzero_codes {
  packed_values<Space> codes;
  std::uint64_t significant;
  std::uint64_t* words;

  SECATEUR_HD void operator()(std::int64_t chunk) const {
    scale_cursor<Space> units(codes);
    const std::int64_t last = at_most((chunk + 1) * packing_chunk, codes.size());
    for (std::int64_t first = chunk * packing_chunk; first < last; first += 64) {
      std::uint64_t bits = 0;
      for (int i = 0; i < 64 && first + i < last; ++i) {
        const bool survives = (codes.raw(first + i) & significant) != units.zero_at(first + i);
        bits |= static_cast<std::uint64_t>(survives) << i;
      }
      words[first / 64] = bits;
    }
  }
};

/// Writes a chunk of the surviving values and, if asked, their columns.
template <class Space>
struct gather_survivors {
  dense_values<Space> source;
  position_table<Space> table;
  std::int64_t count;
  std::byte* out;
  std::int32_t* columns_out;
  std::int64_t columns;

  SECATEUR_HD void operator()(std::int64_t chunk) const {
    const std::int64_t first = chunk * packing_chunk;
    field_writer writer(out, first, source.values.bits());
    std::int64_t row_start = 0;
    table.for_positions(first, at_most(first + packing_chunk, count),
                        [&](std::int64_t position, std::int64_t index) {
                          writer.put(source.raw(index));
                          if (columns_out != nullptr) {
                            if (index - row_start >= columns) {
                              row_start = index - index % columns;
                            }
                            columns_out[position] = static_cast<std::int32_t>(index - row_start);
                          }
                        });
    writer.finish();
  }
};

template <class Space, class Offset>
struct write_row_offset {
  position_table<Space> table;
  std::int64_t columns;
  Offset* out;

  SECATEUR_HD void operator()(std::int64_t row) const {
    out[row] = static_cast<Offset>(table.position_of(row * columns));
  }
};

inline namespace SECATEUR_BASELINE {

/// An input, a mask of its survivors, and the parts of the result so far.
template <class Executor>
class packer {
 public:
  using space = typename Executor::space_type;
  using ops = backend<Executor>;

  template <class In>
  packer(Executor& ex, const In& in, pack_options options)
      : ex_(ex), source_(values_of(ex, in)), scratch_(ex) {
    parts.extents = source_.places.shape();
    parts.type = source_.values.dtype();
    parts.pattern = ops::make_buffer(ex, mask_bytes(parts.extents.size()));
    if constexpr (!maybe_masked<In>) {
      parts.params = in.params();
      const any_grid& grid = in.params().grid();
      const bool ignores_sign = !grid.is_integer() && !options.keep_negative_zero;
      ops::for_each(
          ex, ceil_div(parts.extents.size(), packing_chunk), packing_chunk * 8,
          mark_nonzero_codes<space>{source_.values, low_bits(grid.bits() - (ignores_sign ? 1 : 0)),
                                    kept().words()});
    } else if constexpr (floating_tensor<In>) {
      mark_nonzero(options);
    } else {
      ops::map_words(ex, same_bits{}, kept(), in.bits());
    }
  }

  [[nodiscard]] const dense_values<space>& source() const { return source_; }
  /// It lives in `parts.pattern` until a form puts something else there.
  [[nodiscard]] writable_mask_view<space> kept() {
    return {ex_.space(), parts.pattern.data(), parts.pattern.size(), parts.extents};
  }

  /// Sets `parts.count`. Waits.
  position_table<space> count_survivors() {
    const auto table = detail::find_positions(ex_, scratch_, mask_view<space>(kept()));
    parts.count = detail::read_value(ex_, table.starts + table.chunks());
    return table;
  }

  std::byte* make_values() {
    parts.stored = ops::make_buffer(ex_, field_bytes(parts.count, source_.values.bits()));
    return static_cast<std::byte*>(parts.stored.data());
  }

  /// Fills the values and the row offsets and, unless `columns_out` is null, the columns. Waits.
  template <class Offset>
  void gather(const position_table<space>& table, std::int32_t* columns_out) {
    const std::int64_t entries = rows_of(parts.extents) + 1;
    const std::int64_t columns = columns_of(parts.extents);
    parts.offsets = ops::make_buffer(ex_, static_cast<std::size_t>(entries) * sizeof(Offset));
    ops::for_each(ex_, entries, 64,
                  write_row_offset<space, Offset>{table, columns,
                                                  static_cast<Offset*>(parts.offsets.data())});
    ops::for_each(
        ex_, ceil_div(parts.count, packing_chunk), packing_chunk * 8,
        gather_survivors<space>{source_, table, parts.count, make_values(), columns_out, columns});
    ex_.wait();
  }

  packed_parts<space> parts;

 private:
  template <class In>
  static dense_values<space> values_of(Executor& ex, const In& in) {
    if constexpr (maybe_masked<In>) {
      const any_view<space> view = detail::as_input(ex.space(), in).values;
      ops::require_reachable(ex, view);
      const std::span<const std::byte> start(view.data(), std::size_t{0});
      return {packed_values<space>(start, view.size(), view.dtype()), view};
    } else {
      ops::require_reachable(ex, in.codes());
      const std::span<const std::byte> start(reinterpret_cast<const std::byte*>(in.codes().data()),
                                             std::size_t{0});
      return {packed_values<space>(start, in.shape().size(), in.params().view(in.shape())),
              layout(in.shape(), strides::row_major(in.shape()))};
    }
  }

  void mark_nonzero(pack_options options) {
    visit_dtype(parts.type, [&]<class T>(T /*unused*/) {
      using bits = bits_of<T>;
      ops::pack_flags(ex_, source_.values.data(), source_.places,
                      options.keep_negative_zero ? bits{-1} : highest_key<bits>, kept());
    });
  }

  Executor& ex_;
  dense_values<space> source_;
  typename ops::scratch scratch_;
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
