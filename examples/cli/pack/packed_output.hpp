#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <secateur/cpu/executor.hpp>
#include <secateur/io/packed_writer.hpp>

#include "input/packed_model.hpp"
#include "output/rewrite.hpp"

namespace cli {

using sec::detail::packed_record;

/// How a tensor may be packed.
struct packing {
  /// The smallest that can hold it is taken. It is an error if none can.
  std::vector<stored_form> forms;
  /// The elements that a sparse form would store.
  std::int64_t survivors = 0;
  bool keep_negative_zero = false;
};

/// Nothing if the tensor is smallest as it is.
std::optional<packed_record> pack_smallest(sec::cpu& ex, const stored_tensor& unpacked,
                                           const sec::any_view<>& values, const packing& how);
packed_record pack_smallest(sec::cpu& ex, const stored_tensor& unpacked,
                            sec::quantized_tensor<> codes, const packing& how);

/// Adds a tensor to what is written in the place of `file`, and returns the bytes of its parts.
std::int64_t add_packed(rewrite& out, const sec::io::safetensors_file& file,
                        const packed_record& tensor);

/// Takes the parts and descriptions of tensors out of the model that is written.
void remove_stored(rewrite& out, const packed_model::entry& tensor);

/// Adds the tensor as a dense one. It is unpacked only as it is written.
void add_unpacked(sec::cpu& ex, rewrite& out, const packed_model::entry& tensor);

/// Makes a plain file again of each that has no packed tensor left.
void restore_plain_files(rewrite& out, const safetensors_model& model);

}  // namespace cli
