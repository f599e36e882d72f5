#include "input/layer_model.hpp"

#include <secateur/model/run/pruner.hpp>

#include "input/weight_norm.hpp"

namespace cli {
namespace {

sec::any_tensor values_in(const layer& one) {
  const stored_tensor& tensor = *one.tensor;
  if (const auto type = tensor.floating_dtype()) {
    return sec::any_view{tensor.bytes.data(), *type, one.extents};
  }
  return tensor.type()
             ? sec::any_tensor(sec::host{}, tensor.bytes.data(), *tensor.type(), one.extents)
             : sec::any_tensor(sec::host{}, tensor.bytes.data(), sec::storage_type::uint8,
                               {tensor.bytes.size()});
}

}  // namespace

void layer_model::add(const layer& weight) {
  sec::tensor_options options;
  if (weight.tensor->floating_dtype()) {
    options.kind = weight.kind;
    options.groups = weight.groups;
    options.bias = weight.bias != nullptr ? weight.bias->name : "";
  }
  const stored_tensor* const gradient =
      gradients_ != nullptr ? gradients_->find(weight.name) : nullptr;
  if (gradient != nullptr && gradient->floating_dtype() && gradient->size() > 0) {
    const bool fits = gradient->shape == weight.tensor->shape;
    options.gradient = sec::any_view{gradient->bytes.data(), gradient->floating_dtype().value(),
                                     fits ? weight.extents : extents_of(*gradient)};
  }
  model_.add(weight.name, values_in(weight), options);
  if (weight.gain != nullptr) {
    // As a shared weight, it answers to the name that the file has too.
    model_.add(weight.tensor->name, values_in(weight), options);
  }
}

void layer_model::add_expert(const layer& stack, std::int64_t expert, const std::string& name) {
  const sec::any_view<> all = model_.at(stack.name).values.view();
  const sec::shape extents(all.extent(1), all.extent(2));
  sec::tensor_options options;
  options.kind =
      stack.axes().output == 1 ? sec::layer_kind::linear : sec::layer_kind::transposed_linear;
  model_.add(name,
             sec::any_view{all.data() + expert * extents.size() * size_of(all.dtype()), all.dtype(),
                           extents},
             options);
}

const stored_tensor* layer_model::gradient_like(const std::string& name,
                                                const stored_tensor& like) const {
  const stored_tensor* const found = gradients_ != nullptr ? gradients_->find(name) : nullptr;
  return found != nullptr && found->floating_dtype() && found->shape == like.shape ? found
                                                                                   : nullptr;
}

void layer_model::compute(const layer& weight) {
  if (weight.gain == nullptr) {
    return;
  }
  const normed_layer normed(*weight.tensor, *weight.gain);
  sec::model_tensor& own = model_.at(weight.name);
  const std::byte* const values = computed_.emplace_back(normed.weight()).data();
  own.values = sec::any_view{values, weight.tensor->floating_dtype().value(), weight.extents};
  const stored_tensor* const of_direction = gradient_like(weight.tensor->name, *weight.tensor);
  const stored_tensor* const of_gain = gradient_like(weight.gain->name, *weight.gain);
  if (!own.gradient && of_direction != nullptr && of_gain != nullptr) {
    const std::byte* const gradient =
        computed_.emplace_back(normed.gradient(*of_direction, *of_gain)).data();
    own.gradient = sec::any_view{gradient, sec::dtype::float64, weight.extents};
  }
  sec::model_tensor& alias = model_.at(weight.tensor->name);
  alias.values = own.values;
  alias.gradient = own.gradient;
}

sec::tensor_plan plan_alone(layer weight, sec::rule given) {
  weight.bias = weight.gain = nullptr;
  given.names = {weight.name};
  layer_model alone(nullptr);
  alone.add(weight);
  return sec::plan_for(alone.tensors(), {{given}})[0];
}

}  // namespace cli
