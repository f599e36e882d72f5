#pragma once

#include <map>
#include <string>

#include <secateur/io/safetensors_file.hpp>

// Whether a file that is in the way could be an earlier result for the same model.

namespace cli {

/// By name, the dtype and shape that each tensor had before it was packed or exported. The dtype
/// of an exported one is not kept, so it is empty.
std::map<std::string, secateur::io::stored_tensor> plain_tensors(
    const secateur::io::safetensors_file& file);

/// Tells another training run of the same architecture from a result of ours, by samples of their
/// values. No command turns the sign of a weight, and training turns some. A result for an older
/// version of the input has such signs too, but it is packed, or has more zeros or fewer levels
/// than the input.
class lineage {
 public:
  /// The two hold the same `plain_tensors`.
  void compare(const secateur::io::safetensors_file& input,
               const secateur::io::safetensors_file& old);

  /// A tensor that shows the old files to be a model of their own. Empty if there is none.
  [[nodiscard]] std::string stranger() const { return is_result_ ? "" : turned_; }

 private:
  std::string turned_;
  bool is_result_ = false;
};

}  // namespace cli
