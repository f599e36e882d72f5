#include "pack/packed_output.hpp"

#include <algorithm>
#include <stdexcept>
#include <variant>

#include <secateur/cpu/backend.hpp>

namespace cli {
namespace {

/// What a form adds to a file, with an estimate for its entries in the header. Scales are left
/// out, since every form has the same.
std::int64_t cost_of(stored_form form, const stored_tensor& unpacked, const sec::shape& extents,
                     int bits, std::int64_t survivors) {
  const auto bytes = [bits](std::int64_t count) {
    return count / 8 * bits + (count % 8 * bits + 7) / 8;
  };
  const std::int64_t entry = std::ssize(unpacked.name) + 80;
  const std::int64_t offsets = (extents.rank() < 2 ? 1 : extents[0]) + 1;
  const std::int64_t pattern = (extents.size() + 7) / 8;
  switch (form) {
    case stored_form::bitmask:
      return bytes(survivors) + pattern + 8 * offsets + 4 * entry;
    case stored_form::two_of_four:
      return bytes(extents.size() / 2) + pattern + 3 * entry;
    case stored_form::csr:
      return bytes(survivors) + 4 * (survivors + offsets) + 4 * entry;
    case stored_form::codes:
      return bytes(extents.size()) + 2 * entry;
    case stored_form::dense:
      break;
  }
  return bytes(extents.size());
}

/// Nothing if the smallest form is not a sparse one.
template <class In>
std::optional<stored_size> write_sparse(sec::cpu& ex, rewrite& out, const stored_tensor& unpacked,
                                        const In& in, int bits, packing how) {
  const auto cost = [&](stored_form form) {
    return cost_of(form, unpacked, in.shape(), bits, how.survivors);
  };
  if (how.forms.size() > 1 && how.survivors > in.shape().size() / 2) {
    std::erase(how.forms, stored_form::two_of_four);
  }
  std::sort(how.forms.begin(), how.forms.end(), [&](stored_form a, stored_form b) {
    return std::pair(cost(a), a) < std::pair(cost(b), b);
  });
  const sec::pack_options options{.keep_negative_zero = how.keep_negative_zero};
  std::variant<std::monostate, sec::bitmask_tensor<>, sec::two_of_four_tensor<>, sec::csr_tensor<>>
      made;
  for (const stored_form form : how.forms) {
    try {
      if (form == stored_form::bitmask) {
        made = sec::pack_bitmask(ex, in, options);
      } else if (form == stored_form::two_of_four) {
        made = sec::pack_two_of_four(ex, in, options);
      } else if (form == stored_form::csr) {
        made = sec::pack_csr(ex, in, options);
      }
    } catch (const sec::error& refusal) {
      // A form that cannot hold the tensor says so before it gathers any value.
      if (form == how.forms.back()) {
        throw std::runtime_error(named(unpacked.name) + ": " + std::string(refusal.cause()));
      }
      continue;
    }
    const auto write = [&]<class Packed>(Packed& tensor) -> std::optional<stored_size> {
      if constexpr (std::is_same_v<Packed, std::monostate>) {
        return {};
      } else {
        return stored_size{form, out.writer().pack(unpacked.name, std::move(tensor))};
      }
    };
    return std::visit(write, made);
  }
  return {};
}

}  // namespace

std::optional<stored_size> write_smallest(sec::cpu& ex, rewrite& out, const stored_tensor& unpacked,
                                          const sec::any_view<>& values, const packing& how) {
  return write_sparse(ex, out, unpacked, values, 8 * size_of(values.dtype()), how);
}

stored_size write_smallest(sec::cpu& ex, rewrite& out, const stored_tensor& unpacked,
                           sec::quantized_tensor<> codes, const packing& how) {
  const std::optional<stored_size> sparse =
      write_sparse(ex, out, unpacked, codes, codes.params().grid().bits(), how);
  return sparse
             ? *sparse
             : stored_size{stored_form::codes, out.writer().pack(unpacked.name, std::move(codes))};
}

void write_unpacked(sec::cpu& ex, rewrite& out, const packed_model::entry& tensor) {
  out.writer().replace_later(tensor.unpacked->name, [&ex, &out, tensor] {
    std::vector<std::byte> buffer;
    values_of(ex, tensor, buffer);
    out.bar().advance(static_cast<std::size_t>(tensor.packed->byte_count()), tensor.unpacked->name);
    return buffer;
  });
}

}  // namespace cli
