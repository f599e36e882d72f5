#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include <secateur/io/checkpoint.hpp>

// Uses a pruner as a training loop does.

namespace fuzz {

namespace sec = secateur;

/// Float tensors, with gradients, of the shapes that a plan has.
class network {
 public:
  explicit network(const std::vector<sec::tensor_plan>& plan) {
    for (const sec::tensor_plan& one : plan) {
      const auto& made = model.tensors();
      const sec::any_tensor values =
          one.owner < made.size() ? made[one.owner].values : own(one.shape);
      model.add(one.name, values, {one.kind, one.groups, one.bias, own(one.shape)});
    }
  }

  sec::any_tensor own(const sec::shape& extents) {
    std::vector<float>& values = memory_.emplace_back(extents.size());
    for (float& value : values) {
      value = static_cast<float>(++drawn_ * 7919 % 61 - 30) / 16;
    }
    return sec::tensor_view{values.data(), extents};
  }

  sec::model model;

 private:
  std::deque<std::vector<float>> memory_;
  std::int64_t drawn_ = 0;
};

/// A step with a round, if one is left, and the statistics of the next.
inline void train(sec::cpu& ex, sec::pruner& pruning, network& net) {
  const auto batch = [&] {
    for (const sec::tensor_plan& one : pruning.plan()) {
      if (!one.rule) {
        continue;
      }
      const sec::rule& rule = pruning.recipe().rules[*one.rule];
      const sec::any_tensor weight = net.model.at(one.name).values;
      const sec::any_tensor out = net.own(one.shape);
      pruning.evaluate(ex, one.name, weight, out);
      pruning.forward(ex, one.name, weight, out);
      pruning.backward(ex, one.name, weight, out, out);
      if (rule.quantize_activations) {
        pruning.forward_activations(ex, one.name, weight, out);
      }
      if (rule.by.traits().statistic == sec::statistic_of::inputs) {
        pruning.accumulate_inputs(ex, one.name, weight);
      } else if (rule.by.traits().statistic == sec::statistic_of::outputs) {
        pruning.accumulate_outputs(ex, one.name, net.own(sec::shape{2, one.shape[0]}));
      }
    }
    pruning.accumulate(ex, net.model);
  };
  static_cast<void>(pruning.convert(ex, net.model));
  batch();
  if (pruning.is_finished()) {
    pruning.step(ex, net.model);
  } else {
    pruning.next_round(ex, net.model);
  }
  batch();
}

}  // namespace fuzz
