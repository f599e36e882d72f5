#include "pack/packed_output.hpp"

#include <algorithm>
#include <stdexcept>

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
std::optional<packed_record> pack_sparse(sec::cpu& ex, const stored_tensor& unpacked, const In& in,
                                         int bits, packing how) {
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
  for (const stored_form form : how.forms) {
    try {
      switch (form) {
        case stored_form::bitmask:
          return packed_record(unpacked, sec::pack_bitmask(ex, in, options));
        case stored_form::two_of_four:
          return packed_record(unpacked, sec::pack_two_of_four(ex, in, options));
        case stored_form::csr:
          return packed_record(unpacked, sec::pack_csr(ex, in, options));
        default:
          return {};
      }
    } catch (const sec::error& refusal) {
      // A form that cannot hold the tensor says so before it gathers any value.
      if (form == how.forms.back()) {
        throw std::runtime_error("tensor \"" + unpacked.name +
                                 "\": " + std::string(refusal.cause()));
      }
    }
  }
  return {};
}

std::string description_key(const std::string& name) {
  return std::string(sec::detail::packed_description_prefix) + name;
}

}  // namespace

std::optional<packed_record> pack_smallest(sec::cpu& ex, const stored_tensor& unpacked,
                                           const sec::any_view<>& values, const packing& how) {
  return pack_sparse(ex, unpacked, values, 8 * size_of(values.dtype()), how);
}

packed_record pack_smallest(sec::cpu& ex, const stored_tensor& unpacked,
                            sec::quantized_tensor<> codes, const packing& how) {
  std::optional<packed_record> sparse =
      pack_sparse(ex, unpacked, codes, codes.params().grid().bits(), how);
  return sparse ? std::move(*sparse) : packed_record(unpacked, std::move(codes));
}

std::int64_t add_packed(rewrite& out, const sec::io::safetensors_file& file,
                        const packed_record& tensor) {
  sec::io::metadata& text = out.editor().metadata_of(file);
  // With its old header, a file unpacks to the bytes that it had.
  const auto header = file.header_bytes().subspan(8);
  if (!text.contains(sec::detail::packed_version_key) &&
      header.size() <= sec::io::max_header_bytes / 10) {
    text[sec::detail::packed_header_key].assign(reinterpret_cast<const char*>(header.data()),
                                                header.size());
  }
  tensor.describe_in(text);
  std::int64_t bytes = 0;
  for (const stored_tensor& part : tensor.parts()) {
    out.editor().add(file, part);
    bytes += std::ssize(part.bytes);
  }
  return bytes;
}

void remove_stored(rewrite& out, const packed_model::entry& tensor) {
  for (const stored_tensor* part : tensor.packed->parts()) {
    out.editor().remove(part->name);
  }
  out.editor().metadata_of(*tensor.file).erase(description_key(tensor.unpacked->name));
}

void add_unpacked(sec::cpu& ex, rewrite& out, const packed_model::entry& tensor) {
  out.editor().add(*tensor.file, *tensor.unpacked, [&ex, &out, tensor](const auto& take) {
    std::vector<std::byte> buffer;
    values_of(ex, tensor, buffer);
    take(buffer);
    out.bar().advance(static_cast<std::size_t>(tensor.packed->byte_count()), tensor.unpacked->name);
  });
}

void restore_plain_files(rewrite& out, const safetensors_model& model) {
  for (const sec::io::safetensors_file& file : model.files()) {
    if (!file.metadata().contains(sec::detail::packed_version_key)) {
      continue;
    }
    sec::io::metadata& text = out.editor().metadata_of(file);
    const auto first = text.lower_bound(description_key(""));
    if (first == text.end() || !first->first.starts_with(description_key(""))) {
      out.editor().prefer_header(file, text[sec::detail::packed_header_key]);
      std::erase_if(text, [](const auto& one) { return sec::detail::is_packed_key(one.first); });
    }
  }
}

}  // namespace cli
