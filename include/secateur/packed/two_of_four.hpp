#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "secateur/packed/packing.hpp"

namespace SECATEUR_NAMESPACE {

template <memory_space Space>
class two_of_four_view;

namespace detail {

inline problem check_groups_of_four(const shape& extents) {
  if (extents.rank() == 0 || extents[extents.rank() - 1] % 4 != 0) {
    return refusal("2:4 needs a last axis that is a multiple of 4, but the shape is ", extents);
  }
  return {};
}

struct bad_nibble {
  std::int64_t group;
  int first;
  int second;

  [[nodiscard]] error failure() const {
    return refusal("group ", group, " of a 2:4 tensor has the indices ", first, " and ", second,
                   ", which do not ascend");
  }
  [[noreturn]] void raise() const { detail::raise(failure()); }
};

template <class Space>
struct two_of_four_check {
  two_of_four_view<Space> view;

  [[nodiscard]] std::int64_t count() const { return view.size() / 4; }
  [[nodiscard]] SECATEUR_HD bad_nibble report(std::int64_t group) const {
    return {group, static_cast<int>(view.index_of(2 * group) % 4),
            static_cast<int>(view.index_of(2 * group + 1) % 4)};
  }
  [[nodiscard]] SECATEUR_HD bool is_bad(std::int64_t group) const {
    return view.index_of(2 * group) >= view.index_of(2 * group + 1);
  }
};

struct crowded_group {
  std::int64_t first;
  std::int64_t survivors;

  [[noreturn]] void raise() const {
    fail("the tensor is not 2:4 along its last axis: ", survivors, " of the 4 elements from index ",
         first, " survive");
  }
};

/// Looks at one word of a mask at a time.
template <class Space>
struct crowding_check {
  mask_view<Space> kept;

  /// Bit 2 of each nibble that has three or four bits set.
  [[nodiscard]] SECATEUR_HD std::uint64_t crowded(std::int64_t word) const {
    std::uint64_t counts = kept.word(word);
    counts -= counts >> 1U & 0x5555555555555555U;
    counts = (counts & 0x3333333333333333U) + (counts >> 2U & 0x3333333333333333U);
    return (counts + 0x1111111111111111U) & 0x4444444444444444U;
  }
  [[nodiscard]] SECATEUR_HD bool is_bad(std::int64_t word) const { return crowded(word) != 0; }
  [[nodiscard]] SECATEUR_HD crowded_group report(std::int64_t word) const {
    const std::int64_t first = word * 64 + lowest_one(crowded(word)) - 2;
    return {first, count_between(kept, first, first + 4)};
  }
};

template <class Space>
struct gather_pairs {
  dense_values<Space> source;
  mask_view<Space> kept;
  std::byte* values_out;
  std::byte* indices_out;

  SECATEUR_HD void operator()(std::int64_t chunk) const {
    const std::int64_t start = chunk * packing_chunk;
    field_writer values(values_out, start / 2, source.values.bits());
    field_writer indices(indices_out, start / 2, 2);
    scale_cursor<Space> units(source.values);
    const std::int64_t end = at_most(start + packing_chunk, kept.size());
    for (std::int64_t first = start; first < end; first += 4) {
      const unsigned survivors = kept.data()[first / 8] >> (first & 4) & 15U;
      unsigned chosen = survivors;
      while ((chosen & (chosen - 1)) == 0) {
        chosen |= chosen + 1;  // the lowest free place holds a zero
      }
      for (; chosen != 0; chosen &= chosen - 1) {
        const int place = lowest_one(chosen);
        values.put((survivors >> place & 1U) != 0 ? source.raw(first + place)
                                                  : units.zero_at(first + place));
        indices.put(static_cast<std::uint64_t>(place));
      }
    }
    values.finish();
    indices.finish();
  }
};

}  // namespace detail

/// Two values for every four neighbours along the last axis, and a nibble that gives their places:
/// the lower in its low two bits. Groups follow in row-major order, the first in the low nibble of
/// a byte. This is the logical order of `mma.sp::ordered_metadata` in the PTX manual, before any
/// kernel's own interleaving. Trivially copyable.
template <memory_space Space = host>
class two_of_four_view : public detail::packed_layout<Space> {
 public:
  /// `indices` are ceil(size / 8) bytes, and `values` are size / 2. This checks the sizes but
  /// trusts the contents; for a file's, see `try_from` and `validate`.
  two_of_four_view(Space space, const shape& extents, std::span<const std::byte> indices,
                   const packed_values<Space>& values)
      : detail::packed_layout<Space>(space, extents, values),
        indices_(reinterpret_cast<const std::uint8_t*>(indices.data())) {
    detail::raise_if(check_sizes(extents, indices, values));
  }

  /// Checks the contents too, and returns any error.
  static result<two_of_four_view> try_from(const shape& extents, std::span<const std::byte> indices,
                                           const packed_values<Space>& values)
    requires std::same_as<Space, host>
  {
    if (detail::problem found = check_sizes(extents, indices, values)) {
      return *found;
    }
    return detail::if_sound<detail::two_of_four_check<Space>>(
        two_of_four_view(Space{}, extents, indices, values));
  }

  /// The nibbles, two to a byte.
  [[nodiscard]] SECATEUR_HD const std::uint8_t* indices() const { return indices_; }
  /// The row-major index of the element whose value is at this position. Unchecked.
  [[nodiscard]] SECATEUR_HD std::int64_t index_of(std::int64_t position) const {
    return (position >> 1) * 4 + (indices_[position >> 2] >> (position & 3) * 2 & 3);
  }
  /// The bytes of the indices and the values together.
  [[nodiscard]] std::int64_t byte_count() const {
    return detail::ceil_div(this->size(), 8) + this->values().byte_count();
  }

 private:
  static detail::problem check_sizes(const shape& extents, std::span<const std::byte> indices,
                                     const packed_values<Space>& values) {
    detail::problem found = detail::check_groups_of_four(extents);
    if (!found && values.size() != extents.size() / 2) {
      return detail::refusal("a 2:4 tensor of shape ", extents, " has ", extents.size() / 2,
                             " values, not ", values.size());
    }
    if (!found) {
      found = detail::check_array("indices", indices, detail::field_bytes(extents.size(), 1), 1,
                                  extents);
    }
    return found ? found : detail::packed_layout<Space>::check_values(extents, values);
  }

  const std::uint8_t* indices_;
};

/// Owns what a `two_of_four_view` shows. It never changes, so copies share their memory.
template <memory_space Space = host>
class two_of_four_tensor : public detail::packed_owner<Space> {
 public:
  /// Valid while this tensor, or a copy of it, lives.
  [[nodiscard]] two_of_four_view<Space> view() const {
    const detail::packed_parts<Space>& own = this->parts();
    return {this->space(), own.extents, own.bytes_of(own.pattern), own.values()};
  }

  /// A copy in the space of `ex`.
  template <executor Executor, class Copy = two_of_four_tensor<typename Executor::space_type>>
  [[nodiscard]] SECATEUR_INLINE Copy to(Executor& ex) const {
    return detail::packed_access::copy<Copy>(ex, this->parts());
  }

 private:
  friend struct detail::packed_access;
  two_of_four_tensor() = default;
};

inline namespace SECATEUR_BASELINE {

/// Packs a tensor in which at most two of every four neighbours along the last axis survive; any
/// other is an error that gives the first index. A group with fewer stores zeros in its lowest free
/// places. For a convolution, pass a view with the input channels last. It waits for the executor.
template <executor Executor, packable In>
[[nodiscard]] auto pack_two_of_four(Executor& ex, const In& in, pack_options options = {}) {
  if constexpr (detail::require_same_space<Executor, In>()) {
    using space = typename Executor::space_type;
    using ops = detail::backend<Executor>;
    detail::packer<Executor> work(ex, in, options);
    const std::int64_t size = work.parts.extents.size();
    detail::raise_if(detail::check_groups_of_four(work.parts.extents));
    const mask_view<space> kept = work.kept();
    ops::require_none(ex, detail::word_count(size), detail::crowding_check<space>{kept});
    work.parts.count = size / 2;
    auto indices = ops::make_buffer(ex, detail::field_bytes(size, 1));
    ops::for_each(ex, detail::ceil_div(size, detail::packing_chunk), detail::packing_chunk * 8,
                  detail::gather_pairs<space>{work.source(), kept, work.make_values(),
                                              static_cast<std::byte*>(indices.data())});
    ex.wait();
    work.parts.pattern = std::move(indices);
    return detail::packed_access::own<two_of_four_tensor<space>>(std::move(work.parts));
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
