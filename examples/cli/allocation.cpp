#include "allocation.hpp"

#include <cmath>
#include <stdexcept>

#include <secateur/secateur.hpp>

namespace cli {
namespace {

std::string named(const stored_tensor& tensor) { return "tensor \"" + tensor.name + "\""; }

/// Axes beyond the eighth merge into it, which changes no element's row-major index.
sec::any_view<> view_of(stored_tensor tensor) {
  for (; tensor.shape.size() > sec::max_rank; tensor.shape.pop_back()) {
    tensor.shape[tensor.shape.size() - 2] *= tensor.shape.back();
  }
  return tensor.view();
}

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

template <class MakeCriterion>
std::vector<sec::mask<>> allocate_by(sec::cpu& ex, const prune_options& options,
                                     std::span<const stored_tensor* const> weights,
                                     const MakeCriterion& make) {
  std::vector<decltype(make(*weights[0]))> criteria;
  criteria.reserve(weights.size());
  for (const stored_tensor* weight : weights) {
    criteria.push_back(make(*weight));
  }
  std::vector<sec::mask<>> masks;
  if (options.within == scope::row) {
    masks.push_back(
        sec::allocate(ex, criteria[0], sec::per_row{options.sparsity, options.axis.value_or(0)}));
  } else if (options.within == scope::pattern) {
    masks.push_back(sec::allocate(ex, criteria[0],
                                  options.axis ? sec::n_of_m{options.n, options.m, *options.axis}
                                               : sec::n_of_m{options.n, options.m}));
  } else {
    masks = sec::allocate(ex, criteria, sec::global{options.sparsity});
  }
  return masks;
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

std::vector<sec::mask<>> allocate_masks(sec::cpu& ex, const prune_options& options,
                                        std::span<const stored_tensor* const> weights,
                                        const safetensors_model* gradients) {
  const sec::channels channels{options.axis.value_or(0)};
  const auto by = [&](const auto& make) { return allocate_by(ex, options, weights, make); };
  try {
    switch (options.by) {
      case method::l1:
        return by([&](const stored_tensor& w) { return sec::l1{view_of(w), channels}; });
      case method::l2:
        return by([&](const stored_tensor& w) { return sec::l2{view_of(w), channels}; });
      case method::fpgm:
        return by([&](const stored_tensor& w) { return sec::fpgm{view_of(w), channels}; });
      case method::taylor:
        return by([&](const stored_tensor& w) {
          return sec::taylor_fo{view_of(w), view_of(*gradients->find(w.name)),
                                options.by_channels() ? sec::unit{channels} : sec::elements{}};
        });
      case method::level:
        break;
    }
    return by([](const stored_tensor& w) { return sec::level{view_of(w)}; });
  } catch (const sec::nan_error& failure) {
    throw std::runtime_error(nan_message(*weights[static_cast<std::size_t>(failure.tensor())],
                                         gradients, failure.index()));
  }
}

}  // namespace cli
