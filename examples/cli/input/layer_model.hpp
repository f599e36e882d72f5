#pragma once

#include <cstddef>
#include <deque>
#include <vector>

#include <secateur/model/describe/model.hpp>

#include "input/roles.hpp"

namespace cli {

/// Tensors of a file as a pruner takes them.
class layer_model {
 public:
  /// `gradients` may be null.
  explicit layer_model(const model_source* gradients) : gradients_(gradients) {}

  /// Under `weight.name`. Its bias must be added too.
  void add(const layer& weight);
  /// One expert of a stack as a layer of its own, with no bias or gradient.
  void add_expert(const layer& stack, std::int64_t expert, const std::string& name);
  /// Gives a normed weight its values and gradient, which takes memory. Until then it only has
  /// their shape. Other tensors need no such call, and are not changed by it.
  void compute(const layer& weight);

  [[nodiscard]] const sec::model& tensors() const { return model_; }

 private:
  [[nodiscard]] const stored_tensor* gradient_like(const std::string& name,
                                                   const stored_tensor& like) const;

  const model_source* gradients_;
  sec::model model_;
  std::deque<std::vector<std::byte>> computed_;
};

/// Where a rule's units and scales lie in the layer, if it names that and there is no bias.
sec::tensor_plan plan_alone(layer weight, sec::rule given);

}  // namespace cli
