#include "prune/allocation.hpp"

#include <cmath>
#include <stdexcept>

#include "report/text.hpp"

namespace cli {
namespace {

sec::rule rule_for(const prune_options& options) {
  sec::rule result;
  result.by = options.by;
  result.seed = options.seed.value_or(0);
  if (options.by_channels()) {
    result.unit = options.axis ? sec::rule_unit(sec::channels{*options.axis})
                               : sec::rule_unit(sec::output_channels{});
  }
  switch (options.within) {
    case scope::tensor:
      result.budget = sec::sparsity{options.sparsity};
      break;
    case scope::global:
      result.budget = sec::global{options.sparsity};
      break;
    case scope::row:
      result.budget = options.axis ? sec::per_row{options.sparsity, *options.axis}
                                   : sec::per_row{options.sparsity};
      break;
    case scope::pattern:
      result.budget = options.axis ? sec::n_of_m{options.n, options.m, *options.axis}
                                   : sec::n_of_m{options.n, options.m};
      break;
  }
  return result;
}

/// The library gives the index of a unit, and the user needs that of the element.
void require_no_nan(const std::string& subject, const sec::any_view<>& values) {
  for (std::int64_t i = 0; i < values.size(); ++i) {
    if (std::isnan(values[i])) {
      throw std::runtime_error(subject + " has a NaN at index " + std::to_string(i));
    }
  }
}

void require_gradient(const prune_options& options, const model_source& gradients,
                      const std::string& name, const stored_tensor& like) {
  const stored_tensor* const gradient = gradients.find(name);
  if (gradient == nullptr) {
    throw std::runtime_error(options.gradients + " has no gradient for " + named(name) +
                             "; add one or --exclude it");
  }
  if (gradient->shape != like.shape || !gradient->floating_dtype()) {
    throw std::runtime_error(named(name) + " has shape " + like.shape_text() +
                             " but its gradient is " + gradient->dtype + " " +
                             gradient->shape_text());
  }
}

/// A criterion that compares the channels of one layer, as FPGM does, takes no stack.
bool is_split(const prune_options& options, const layer& weight) {
  return options.by.traits().units == sec::ranked_units::channels && !options.axis &&
         weight.axes().batch;
}

std::string expert_name(const layer& stack, std::int64_t expert) {
  return stack.name + " (expert " + std::to_string(expert) + ")";
}

sec::model_masks<> rank_layers(engine& device, const prune_options& options,
                               std::span<const layer> weights, const model_roles& roles,
                               const model_source* gradients) {
  layer_model model(gradients);
  sec::recipe all;
  std::vector<std::string>& names = all.rules.emplace_back(rule_for(options)).names;
  for (const layer& weight : weights) {
    model.add(weight);
    model.compute(weight);
    if (weight.bias != nullptr) {
      model.add(roles.of(*weight.bias));
    }
    if (weight.scales != nullptr) {
      layer scales = roles.of(*weight.scales);
      scales.bias = weight.scales_bias;
      model.add(scales);
      if (scales.bias != nullptr) {
        model.add(roles.of(*scales.bias));
      }
      all.siblings.emplace(weight.name, scales.name);
    }
    if (!is_split(options, weight)) {
      names.push_back(weight.name);
      continue;
    }
    for (std::int64_t expert = 0; expert < weight.extents[0]; ++expert) {
      model.add_expert(weight, expert, names.emplace_back(expert_name(weight, expert)));
    }
  }
  try {
    return device.prune(all, model.tensors());
  } catch (const sec::error& failure) {
    std::string cause(failure.cause());
    for (std::size_t i = 0; i < weights.size() && cause.find("NaN") != std::string::npos; ++i) {
      const sec::model_tensor& one = model.tensors().at(weights[i].name);
      require_no_nan(named(one.name), one.values.view());
      if (one.gradient) {
        require_no_nan("the gradient of " + named(one.name), one.gradient->view());
      }
    }
    // The user wrote no rule.
    if (constexpr std::string_view rule = "rule 1"; cause.starts_with(rule)) {
      cause.replace(0, rule.size(), "the command");
    }
    if (const std::size_t at = cause.find("the rule has may_empty"); at != std::string::npos) {
      cause.replace(at, std::string_view("the rule").size(), "a recipe's rule");
    }
    throw std::runtime_error(cause);
  }
}

void join_experts(sec::cpu& ex, const layer& stack, std::map<std::string, sec::mask<>>& masks) {
  const int axis = stack.axes().output;
  const std::int64_t outputs = stack.extents[axis];
  std::vector<float> kept(static_cast<std::size_t>(stack.extents[0] * outputs));
  for (std::int64_t expert = 0; expert < stack.extents[0]; ++expert) {
    const sec::mask<> bits = std::move(masks.at(expert_name(stack, expert)));
    for (const std::int64_t output : sec::kept_channels(ex, bits, sec::channels{axis - 1})) {
      kept[static_cast<std::size_t>(expert * outputs + output)] = 1;
    }
  }
  const auto spread = [&](const sec::shape& extents, const sec::strides& steps) {
    return sec::to_mask(ex, sec::any_view<>{kept.data(), sec::dtype::float32, extents, steps});
  };
  masks.emplace(stack.name, spread(stack.extents, {outputs, axis == 1 ? 1 : 0, axis == 2 ? 1 : 0}));
  if (stack.bias != nullptr) {
    const sec::shape extents = extents_of(*stack.bias);
    masks.emplace(stack.bias->name, spread(extents, sec::strides::row_major(extents)));
  }
}

}  // namespace

void require_prunable(const prune_options& options, const layer& weight,
                      const model_source* gradients) {
  const stored_tensor& tensor = *weight.tensor;
  const std::int64_t rank = std::ssize(tensor.shape);
  const int axis = options.axis.value_or(0);
  if (options.by_channels() || options.within == scope::row || options.within == scope::pattern) {
    const std::string subject = named(weight.name) + " of shape " + tensor.shape_text();
    if (axis < -rank || axis >= rank) {
      throw std::runtime_error(subject + " has no axis " + std::to_string(axis) +
                               "; --exclude it or change --axis");
    }
    if (rank == 1 && options.within == scope::row) {
      throw std::runtime_error(subject + " is a vector, so --scope row has nothing to rank in it");
    }
    if (rank > sec::max_rank && (axis < 0 || axis >= sec::max_rank - 1)) {
      throw std::runtime_error(subject + " has more than 8 axes, so --axis must be from 0 to 6");
    }
  }
  require_known_layout(weight, rule_for(options));
  if (gradients == nullptr) {
    return;
  }
  if (weight.gain != nullptr && gradients->find(weight.name) == nullptr) {
    require_gradient(options, *gradients, tensor.name, tensor);
    require_gradient(options, *gradients, weight.gain->name, *weight.gain);
  } else {
    require_gradient(options, *gradients, weight.name, tensor);
  }
}

std::int64_t outputs_ranked(const prune_options& options, const layer& weight) {
  if (!options.by_channels()) {
    return 0;
  }
  const sec::rule by_outputs{.by = "l1", .budget = sec::sparsity{0}};
  const sec::tiling outputs(weight.extents, plan_alone(weight, by_outputs).pruned_in.value());
  const bool ranked =
      !options.axis || sec::tiling(weight.extents, sec::channels{*options.axis}) == outputs;
  return ranked ? outputs.grid().size() : 0;
}

std::map<std::string, sec::mask<>> masks_of(sec::cpu& ex, engine& device,
                                            const prune_options& options,
                                            std::span<const layer> weights,
                                            const model_roles& roles,
                                            const model_source* gradients) {
  auto masks = rank_layers(device, options, weights, roles, gradients).masks;
  for (const layer& weight : weights) {
    if (is_split(options, weight)) {
      join_experts(ex, weight, masks);
    }
  }
  return masks;
}

}  // namespace cli
