#pragma once

#include <cstddef>
#include <cstdint>

#include "secateur/core/range.hpp"
#include "secateur/gpu/operand.cuh"
#include "secateur/gpu/unit_folds.cuh"
#include "secateur/mask/masked.hpp"

// Element ops, each with the scale of its unit: fake quantization, its gradients, and codes.

namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu {

class scale_reader {
 public:
  scale_reader(gpu& ex, const scaled_units& scales)
      : geometry_(scales.units), columns_(scales.columns) {
    state_of(ex).require_pointer(columns_.steps);
  }

  /// The piece is not empty.
  [[nodiscard]] SECATEUR_DEVICE octet<unit_scale> read(piece part) const {
    const unit_place place = geometry_.place_of(part.first);
    if (place.left_in_unit >= part.count) {
      return repeated(columns_[place.unit]);
    }
    if (geometry_.run_length() == 1 && place.left_in_row >= 8) {
      return make_octet([&](int j) { return columns_[place.unit + j]; });
    }
    return gather(part.count,
                  [&](int j) { return columns_[geometry_.place_of(part.first + j).unit]; });
  }

  SECATEUR_DEVICE static octet<unit_scale> repeated(unit_scale scale) {
    return make_octet([&](int /*lane*/) { return scale; });
  }

 private:
  unit_geometry geometry_;
  scale_columns columns_;
};

/// Picks the op's form once for the octet.
template <class Real, class Op, class... Inputs>
SECATEUR_DEVICE auto apply_op(const Op& op, const octet<unit_scale>& scales,
                              const Inputs&... inputs) {
  const auto in_form = [&]<int Form>(std::integral_constant<int, Form> /*unused*/) {
    return make_octet(
        [&](int j) { return op.template in_form<Form, Real>(scales.lane[j], inputs.lane[j]...); });
  };
  return op.form() == 0   ? in_form(std::integral_constant<int, 0>{})
         : op.form() == 1 ? in_form(std::integral_constant<int, 1>{})
         : op.form() == 2 ? in_form(std::integral_constant<int, 2>{})
                          : in_form(std::integral_constant<int, 3>{});
}

/// An op with its tensors, which are all of one dtype.
template <class Real, class Op, std::size_t Count>
struct bound_op {
  template <class... Others>
  bound_op(gpu& ex, const Op& given, const masked_input<device>& in, const Others&... others)
      : op(given), inputs(ex, {{in.values, others...}}), kept(in.kept) {
    state_of(ex).require_pointer(kept);
  }

  /// `scales()` comes after the loads of the tensors, so that the two waits overlap.
  template <class Scales>
  SECATEUR_DEVICE auto operator()(piece part, const Scales& scales) const {
    return inputs.template with_octets<Real>(
        part, kept_lanes(kept, part),
        [&](const auto&... values) { return apply_op<Real>(op, scales(), values...); });
  }

  Op op;
  operand_set<void, Count> inputs;
  const std::uint8_t* kept;
};

/// Unless the view is empty, calls `use(Real{})` with the type in which ops see its elements.
template <class User>
void with_real(const any_view<device>& view, const User& use) {
  if (view.size() > 0 && view.dtype() == dtype::float64) {
    use(double{});
  } else if (view.size() > 0) {
    use(float{});
  }
}

template <class Bound>
struct map_piece {
  Bound op;
  scale_reader scales;
  operand out;
  std::int64_t size;

  SECATEUR_DEVICE void operator()(std::int64_t i) const {
    const piece part = piece_at(i * 8, size);
    out.write(part, op(part, [&] { return scales.read(part); }));
  }
};

template <class Bound>
struct op_fold : sum_fold<> {
  Bound op;
  scale_columns columns;

  [[nodiscard]] SECATEUR_DEVICE double add(double sum, std::int64_t unit, piece part) const {
    const auto terms =
        keep_lanes(op(part, [&] { return scale_reader::repeated(columns[unit]); }), part.lanes());
    unrolled<8>([&](int j) { sum += terms.lane[j]; });
    return sum;
  }
};

/// Eight codes of b bits are b bytes, so threads share none.
struct packed_octets {
  std::byte* data;
  int bits;

  SECATEUR_DEVICE void write(piece part, const octet<std::int32_t>& codes) const {
    std::uint64_t halves[2] = {};
    unrolled<8>([&](int j) {
      halves[j / 4] |= static_cast<std::uint64_t>(codes.lane[j] & 0xffff) << (j % 4 * bits);
    });
    const std::uint64_t low = halves[0] | halves[1] << (4 * bits - 1) << 1U;
    const std::uint64_t high = halves[1] >> (64 - 4 * bits);
    std::byte* const to = data + part.first / 8 * bits;
    if (is_word(part, 8)) {
      write_aligned(to, low);
    } else if (is_word(part, 4)) {
      write_aligned(to, static_cast<std::uint32_t>(low));
    } else {
      rolled((part.count * bits + 7) / 8,
             [&](int i) { to[i] = static_cast<std::byte>((i < 8 ? low : high) >> i % 8 * 8); });
    }
  }

  [[nodiscard]] SECATEUR_DEVICE octet<std::int32_t> read(piece part) const {
    const std::byte* const from = data + part.first / 8 * bits;
    std::uint64_t low = 0;
    std::uint64_t high = 0;
    if (is_word(part, 8)) {
      low = read_aligned<std::uint64_t>(from);
    } else if (is_word(part, 4)) {
      low = read_aligned<std::uint32_t>(from);
    } else {
      rolled((part.count * bits + 7) / 8, [&](int i) {
        const std::uint64_t byte = static_cast<std::uint64_t>(from[i]) << i % 8 * 8;
        low |= i < 8 ? byte : 0;
        high |= i < 8 ? 0 : byte;
      });
    }
    const std::uint64_t halves[2] = {low, low >> (4 * bits - 1) >> 1U | high << (64 - 4 * bits)};
    return make_octet([&](int j) {
      return static_cast<std::int32_t>(halves[j / 4] >> (j % 4 * bits) & ((1U << bits) - 1));
    });
  }

  [[nodiscard]] SECATEUR_DEVICE bool is_word(piece part, int bytes) const {
    return bits == bytes && part.count == 8 && reinterpret_cast<std::uintptr_t>(data) % bytes == 0;
  }
};

template <class Bound>
struct encode_piece {
  Bound op;
  scale_reader scales;
  packed_octets out;
  std::int64_t size;
  fault_sink faults;

  SECATEUR_DEVICE void operator()(std::int64_t i) const {
    const piece part = piece_at(i * 8, size);
    const auto codes = keep_lanes(op(part, [&] { return scales.read(part); }), part.lanes());
    if (const auto missing = lanes_where([&](int j) { return codes.lane[j] >= no_code; })) {
      faults.note(part.first + lowest_lane(missing));
    }
    out.write(part, codes);
  }
};

template <class Real, class Op>
struct decode_piece {
  Op op;
  scale_reader scales;
  packed_octets codes;
  operand out;
  std::int64_t size;

  SECATEUR_DEVICE void operator()(std::int64_t i) const {
    const piece part = piece_at(i * 8, size);
    out.write(part, apply_op<Real>(op, scales.read(part), codes.read(part)));
  }
};

}  // namespace SECATEUR_NAMESPACE::detail::inline SECATEUR_BASELINE::on_gpu
