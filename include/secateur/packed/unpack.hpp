#pragma once

#include <cstddef>
#include <cstdint>

#include "secateur/packed/bitmask.hpp"
#include "secateur/packed/csr.hpp"
#include "secateur/packed/two_of_four.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class View>
  requires std::derived_from<View, packed_layout<typename View::space_type>>
View packed_view(const View& view) {
  return view;
}
template <class Owner>
  requires std::derived_from<Owner, packed_owner<typename Owner::space_type>>
auto packed_view(const Owner& owner) {
  return owner.view();
}

// A walker's `for_chunk(first, last, visit)` calls `visit(position, index)` for the stored elements
// of one chunk, in order. That of a bitmask is its position_table.

template <class Space>
struct two_of_four_walker {
  two_of_four_view<Space> view;

  template <class Visitor>
  SECATEUR_HD void for_chunk(std::int64_t first, std::int64_t last, Visitor&& visit) const {
    for (std::int64_t position = first / 2; position < last / 2; ++position) {
      visit(position, view.index_of(position));
    }
  }
};

template <class Space>
struct csr_walker {
  csr_view<Space> view;

  template <class Visitor>
  SECATEUR_HD void for_chunk(std::int64_t first, std::int64_t last, Visitor&& visit) const {
    const std::int32_t* const columns = view.column_indices();
    for (std::int64_t row = first / view.columns(); row * view.columns() < last; ++row) {
      const std::int64_t start = row * view.columns();
      const std::int64_t end = view.row_offsets()[row + 1];
      std::int64_t position = view.row_offsets()[row];
      for (std::int64_t beyond = start < first ? end : position; position < beyond;) {
        const std::int64_t middle = (position + beyond) / 2;
        if (start + columns[middle] < first) {
          position = middle + 1;
        } else {
          beyond = middle;
        }
      }
      for (; position < end && start + columns[position] < last; ++position) {
        visit(position, start + columns[position]);
      }
    }
  }
};

/// Writes one chunk of elements: floats into a view, or else contiguous codes.
template <class Space, class Walker>
struct unpack_chunk {
  Walker walker;
  packed_values<Space> values;
  std::byte* out;
  layout places;
  dtype type;
  bool as_codes;

  SECATEUR_HD void operator()(std::int64_t chunk) const {
    const std::int64_t first = chunk * packing_chunk;
    const std::int64_t last = at_most(first + packing_chunk, places.size());
    if (as_codes) {
      write_codes(first, last);
    } else {
      write_floats(first, last);
    }
  }

  SECATEUR_HD void write_codes(std::int64_t first, std::int64_t last) const {
    scale_cursor<Space> units(values);
    field_writer writer(out, first, values.bits());
    std::int64_t next = first;
    const auto fill_until = [&](std::int64_t index) {
      for (; next < index; ++next) {
        writer.put(units.zero_at(next));
      }
    };
    walker.for_chunk(first, last, [&](std::int64_t position, std::int64_t index) {
      fill_until(index);
      writer.put(values.raw(position));
      ++next;
    });
    fill_until(last);
    writer.finish();
  }

  SECATEUR_HD void write_floats(std::int64_t first, std::int64_t last) const {
    const int width = size_of(type);
    if (places.is_contiguous()) {
      std::memset(out + first * width, 0, static_cast<std::size_t>((last - first) * width));
    } else {
      for (std::int64_t index = first; index < last; ++index) {
        field_writer(out + places.offset(index) * width, 0, 8 * width).put(0);
      }
    }
    scale_cursor<Space> units(values);
    walker.for_chunk(first, last, [&](std::int64_t position, std::int64_t index) {
      std::byte* const target = out + places.offset(index) * width;
      if (!values.is_quantized()) {
        field_writer(target, 0, 8 * width).put(values.raw(position));
        return;
      }
      const auto op = op_for<decode_op>(values.params().grid(), type);
      const auto code = static_cast<std::int32_t>(values.raw(position));
      const unit_scale scale = units.scale_at(index);
      store_as(type, target,
               type == dtype::float64 ? op.template apply<double>(scale, code)
                                      : op.template apply<float>(scale, code));
    });
  }
};

template <class Space>
bitmask_check<Space> check_of(const bitmask_view<Space>& view) {
  return {view};
}
template <class Space>
two_of_four_check<Space> check_of(const two_of_four_view<Space>& view) {
  return {view};
}
template <class Space>
csr_check<Space> check_of(const csr_view<Space>& view) {
  return {view};
}

inline namespace SECATEUR_BASELINE {

template <class Executor, class Space>
void require_packed_reachable(Executor& ex, const packed_layout<Space>& view) {
  backend<Executor>::require_reachable(
      ex, tensor_view<const std::byte, Space>(view.space(), view.values().data(),
                                              shape{view.values().byte_count()}));
}

template <class Executor, class View>
void unpack_into(Executor& ex, const View& view, std::byte* out, const layout& places, dtype type,
                 bool as_codes) {
  using space = typename View::space_type;
  detail::require_packed_reachable(ex, view);
  typename backend<Executor>::scratch scratch(ex);
  const auto walker = [&] {
    if constexpr (std::same_as<View, bitmask_view<space>>) {
      backend<Executor>::require_reachable(ex, view.mask());
      return detail::find_positions(ex, scratch, view.mask());
    } else if constexpr (std::same_as<View, csr_view<space>>) {
      return csr_walker<space>{view};
    } else {
      return two_of_four_walker<space>{view};
    }
  }();
  backend<Executor>::for_each(ex, ceil_div(view.size(), packing_chunk), packing_chunk * 4,
                              unpack_chunk<space, std::remove_const_t<decltype(walker)>>{
                                  walker, view.values(), out, places, type, as_codes});
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

/// A bitmask, 2:4 or CSR tensor, or the view of one.
template <class T>
concept packed_form = requires(const T& packed) { detail::packed_view(packed); };

inline namespace SECATEUR_BASELINE {

/// Writes every element, with +0 for those that are not stored. `out` has the packed shape and any
/// strides. Floats need their own dtype, and are copied bit for bit; codes go to any dtype, as in
/// `dequantize`.
template <executor Executor, packed_form Packed, floating_tensor Out>
void unpack(Executor& ex, const Packed& packed, Out&& out) {
  if constexpr (detail::require_same_space<Executor, Packed, Out>()) {
    const auto view = detail::packed_view(packed);
    const auto output = detail::as_output(detail::bound(ex.space(), out));
    detail::require_same_shape("the packed tensor", view.shape(), "the output", output.shape());
    if (!view.values().is_quantized() && view.values().dtype() != output.dtype()) {
      detail::fail("the packed values are ", view.values().dtype(), " but the output is ",
                   output.dtype());
    }
    detail::backend<Executor>::require_reachable(ex, output);
    detail::unpack_into(ex, view, output.writable_data(), output, output.dtype(), false);
  }
}

/// Writes the code of every element of a quantized tensor, as `convert` did, into a contiguous
/// view of `code_bytes` bytes.
template <executor Executor, packed_form Packed, tensor_like Codes>
void unpack_codes(Executor& ex, const Packed& packed, Codes&& out) {
  if constexpr (detail::require_same_space<Executor, Packed, Codes>()) {
    const auto view = detail::packed_view(packed);
    if (!view.values().is_quantized()) {
      detail::fail("the packed values are ", view.values().dtype(), ", not codes");
    }
    const auto codes = detail::bound_codes<std::byte>(ex.space(), out);
    detail::require_codes(codes, view.values().params().grid(), view.shape());
    detail::backend<Executor>::require_reachable(ex, codes);
    detail::unpack_into(ex, view, reinterpret_cast<std::byte*>(codes.data()),
                        detail::layout(view.shape(), strides::row_major(view.shape())),
                        dtype::float32, true);
  }
}

/// An error unless the offsets, mask or indices of a view are consistent, so that no kernel reads
/// outside its arrays. For memory that came from elsewhere, in either space. It waits.
template <executor Executor, packed_form Packed>
void validate(Executor& ex, const Packed& packed) {
  if constexpr (detail::require_same_space<Executor, Packed>()) {
    const auto check = detail::check_of(detail::packed_view(packed));
    detail::require_packed_reachable(ex, check.view);
    detail::backend<Executor>::require_none(ex, check.count(), check);
    ex.wait();
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
