#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <secateur/cpu/executor.hpp>

#include "input/packed_model.hpp"
#include "output/rewrite.hpp"

namespace cli {

/// How a tensor may be packed.
struct packing {
  /// The smallest that can hold it is taken. It is an error if none can.
  std::vector<stored_form> forms;
  /// The elements that a sparse form would store.
  std::int64_t survivors = 0;
  bool keep_negative_zero = false;
};

struct stored_size {
  stored_form form;
  std::int64_t bytes;
};

/// Writes the tensor in its smallest form, unless that is dense: it then gives nothing.
std::optional<stored_size> write_smallest(sec::cpu& ex, rewrite& out, const stored_tensor& unpacked,
                                          const sec::any_view<>& values, const packing& how);
stored_size write_smallest(sec::cpu& ex, rewrite& out, const stored_tensor& unpacked,
                           sec::quantized_tensor<> codes, const packing& how);

/// Makes it a dense tensor. It is unpacked only as it is written.
void write_unpacked(sec::cpu& ex, rewrite& out, const packed_model::entry& tensor);

}  // namespace cli
