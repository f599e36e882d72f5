#pragma once

#include <cstdint>
#include <map>
#include <string>

#include <secateur/io/safetensors_file.hpp>

// Whether a file that is in the way could be an earlier result for the same model.

namespace cli {

/// By name, the dtype and shape that each tensor had before it was packed or exported. The dtype
/// of an exported one is not kept, so it is empty.
std::map<std::string, secateur::io::stored_tensor> plain_tensors(
    const secateur::io::safetensors_file& file);

/// Tells a model of its own from a result of ours, by samples of their values. No command turns the
/// sign of a weight, as training does, or fills in zeros and levels, as the original of a pruned or
/// quantized input would have to. A result for an older version of the input has such signs too,
/// but it is packed, or most of its matrices have more zeros or fewer levels than the input's.
class lineage {
 public:
  /// The old file holds none but the input's `plain_tensors`.
  void compare(const secateur::io::safetensors_file& input,
               const secateur::io::safetensors_file& old);

  /// A tensor that shows the old files to be a model of their own. Empty if there is none.
  [[nodiscard]] std::string stranger() const {
    return is_packed_ || results_ > strangers_ ? "" : stranger_;
  }

 private:
  std::string stranger_;
  bool is_packed_ = false;
  /// The matrices that look so.
  std::int64_t results_ = 0;
  std::int64_t strangers_ = 0;
};

}  // namespace cli
