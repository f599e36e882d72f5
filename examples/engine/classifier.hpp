#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <secateur/cpu/backend.hpp>
#include <secateur/io/packed_file.hpp>
#include <secateur/packed/multiply.hpp>

#include "dense.hpp"

namespace engine {

namespace sec = secateur;

/// Linear layers with a ReLU between them, from the tensors "0.weight", "0.bias", "1.weight" and so
/// on. Bitmask weights are used where they lie in the mapped file.
class classifier {
 public:
  /// Whatever could make a later call fail is checked here, since that would end the program.
  static sec::result<classifier> open(const std::string& path, std::size_t pixels) {
    sec::result<sec::io::packed_file> file = sec::io::packed_file::try_open(path);
    if (!file) {
      return file.error();
    }
    classifier made(std::move(file).value(), pixels);
    for (int i = 0; i == 0 || made.file_.find(std::to_string(i) + ".weight") != nullptr; ++i) {
      if (const std::string fault = made.add_layer(std::to_string(i)); !fault.empty()) {
        return sec::error((path + ": layer " + std::to_string(i) + " ").append(fault));
      }
    }
    return made;
  }

  /// The bytes that the file has for its tensors.
  [[nodiscard]] std::int64_t byte_count() const {
    std::int64_t bytes = 0;
    for (const sec::io::packed_tensor& tensor : file_.tensors()) {
      bytes += tensor.byte_count();
    }
    return bytes;
  }

  /// The most likely class. Only the first call with an executor allocates, for its scratch.
  std::ptrdiff_t classify(sec::cpu& ex, thread_pool& pool, std::span<const std::uint8_t> image) {
    std::transform(image.begin(), image.end(), input_.data(),
                   [](std::uint8_t pixel) { return static_cast<float>(pixel) / 255; });
    padded_floats* in = &input_;
    for (layer& one : layers_) {
      float* const out = one.output.data();
      if (const auto* const packed = std::get_if<sec::bitmask_view<>>(&one.weights)) {
        sec::multiply(ex, *packed, sec::tensor_view{in->data(), {in->size()}},
                      sec::tensor_view{out, {one.output.size()}});
      } else if (const auto* const dense = std::get_if<dense_matrix>(&one.weights)) {
        dense->multiply(pool, *in, one.output);
      }
      const bool is_last = &one == &layers_.back();
      for (std::size_t i = 0; i < one.bias.size(); ++i) {
        out[i] = is_last ? out[i] + one.bias[i] : std::max(out[i] + one.bias[i], 0.0F);
      }
      in = &one.output;
    }
    return std::max_element(in->data(), in->data() + in->size()) - in->data();
  }

 private:
  struct layer {
    std::variant<sec::bitmask_view<>, dense_matrix> weights;
    std::vector<float> bias;
    padded_floats output;
  };

  classifier(sec::io::packed_file file, std::size_t pixels)
      : file_(std::move(file)), input_(pixels) {}

  static bool is_dense_float(const sec::io::packed_tensor& tensor) {
    return tensor.form() == sec::io::stored_form::dense && tensor.dtype() == "F32";
  }

  /// Returns what is wrong with it, if anything.
  std::string add_layer(const std::string& name) {
    const sec::io::packed_tensor* const weight = file_.find(name + ".weight");
    const sec::io::packed_tensor* const bias = file_.find(name + ".bias");
    if (weight == nullptr || bias == nullptr) {
      return "needs a weight and a bias";
    }
    if (!is_dense_float(*bias) || bias->shape().size() != 1 || bias->size() == 0) {
      return "needs a dense F32 vector for its bias";
    }
    const auto rows = static_cast<std::size_t>(bias->size());
    const std::size_t columns = layers_.empty() ? input_.size() : layers_.back().output.size();
    if (weight->shape() != std::vector<std::uint64_t>{rows, columns}) {
      return "needs a weight of shape [" + std::to_string(rows) + ", " + std::to_string(columns) +
             "]";
    }
    std::vector<float> offsets(rows);
    std::memcpy(offsets.data(), bias->dense().bytes.data(), rows * sizeof(float));
    if (is_dense_float(*weight)) {
      layers_.push_back({dense_matrix(weight->dense().bytes.data(), rows, columns),
                         std::move(offsets), padded_floats(rows)});
    } else if (weight->form() == sec::io::stored_form::bitmask &&
               weight->bitmask().rows() == bias->size() && sec::can_multiply(weight->bitmask())) {
      layers_.push_back({weight->bitmask(), std::move(offsets), padded_floats(rows)});
    } else {
      return "is " + weight->dtype() + " stored as " + to_string(weight->form()) +
             ", but this engine runs dense F32, and the bitmask weights that multiply takes";
    }
    return {};
  }

  sec::io::packed_file file_;
  padded_floats input_;
  std::vector<layer> layers_;
};

}  // namespace engine
