#include "allocation.hpp"

#include <cmath>
#include <stdexcept>

namespace cli {
namespace {

std::string named(const stored_tensor& tensor) { return "tensor \"" + tensor.name + "\""; }

std::string nan_message(const stored_tensor& weight, const safetensors_model* gradients,
                        std::int64_t unit) {
  for (const stored_tensor* tensor :
       {&weight, gradients != nullptr ? gradients->find(weight.name) : &weight}) {
    const sec::any_view<> values = view_of(*tensor);
    for (std::int64_t i = 0; i < values.size(); ++i) {
      if (std::isnan(values[i])) {
        return (tensor == &weight ? "" : "the gradient of ") + named(weight) +
               " has a NaN at index " + std::to_string(i);
      }
    }
  }
  return named(weight) + " has an infinity that makes the score at index " + std::to_string(unit) +
         " NaN";
}

}  // namespace

void require_prunable(const prune_options& options, const stored_tensor& weight,
                      const safetensors_model* gradients) {
  const std::int64_t rank = std::ssize(weight.shape);
  const int axis = options.axis.value_or(0);
  if (options.by_channels() || options.within == scope::row || options.within == scope::pattern) {
    const std::string subject = named(weight) + " of shape " + weight.shape_text();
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
  if (gradients == nullptr) {
    return;
  }
  const stored_tensor* const gradient = gradients->find(weight.name);
  if (gradient == nullptr) {
    throw std::runtime_error(options.gradients + " has no gradient for " + named(weight) +
                             "; add one or --exclude it");
  }
  if (gradient->shape != weight.shape || !gradient->floating_dtype()) {
    throw std::runtime_error(named(weight) + " has shape " + weight.shape_text() +
                             " but its gradient is " + gradient->dtype + " " +
                             gradient->shape_text());
  }
}

bool prunes_outputs(const prune_options& options, const stored_tensor& weight) {
  return options.by_channels() && options.axis.value_or(0) % std::ssize(weight.shape) == 0;
}

std::vector<sec::mask<>> allocate_masks(engine& device, const prune_options& options,
                                        std::span<const stored_tensor* const> weights,
                                        const safetensors_model* gradients) {
  std::vector<ranked_tensor> tensors;
  for (const stored_tensor* weight : weights) {
    tensors.push_back({view_of(*weight),
                       view_of(gradients != nullptr ? *gradients->find(weight->name) : *weight)});
  }
  try {
    return device.allocate(options, tensors);
  } catch (const sec::nan_error& failure) {
    throw std::runtime_error(nan_message(*weights[static_cast<std::size_t>(failure.tensor())],
                                         gradients, failure.index()));
  }
}

}  // namespace cli
