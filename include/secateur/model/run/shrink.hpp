#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "secateur/model/plan/wiring.hpp"
#include "secateur/model/run/pruner.hpp"

// A smaller dense model from one whose channels are pruned.

namespace SECATEUR_NAMESPACE {

/// A model without its pruned channels. It owns its tensors.
struct shrunk_model {
  /// Every tensor, smaller or not, with its optimizer state and its new `groups`.
  snapshot tensors;
  /// By name, what stayed of each tensor that is smaller.
  std::map<std::string, shrink_plan> plans;
};

namespace detail {

/// The model as it will be, but with the old pointers, which still tell shared weights apart.
inline model shrunk_layout(const model& given, const wiring& wired,
                           const std::map<std::string, shrink_plan>& plans) {
  model result;
  for (std::size_t t = 0; t < wired.tensors.size(); ++t) {
    const model_tensor& one = given.tensors()[t];
    model_tensor& made = result.add(one.name, one.values, one);
    made.kind = wired.tensors[t].kind;
    made.groups = wired.tensors[t].groups;
    const layer_axes& axes = wired.tensors[t].axes;
    made.axes = axes != axes_of(made.kind, one.values.rank()) ? std::optional(axes) : std::nullopt;
    if (const auto plan = plans.find(one.name); plan != plans.end()) {
      const checked_cut cut(one.values.shape(), plan->second);
      const auto narrow = [&](any_tensor& part) {
        if (part.shape() == one.values.shape()) {
          part = any_tensor(part.location(), part.data(), part.type(), cut.result, part.strides());
        } else if (part.size() > 1) {
          fail(named(one.name), " has optimizer state of shape ", part.shape(),
               ", which cannot shrink with it");
        }
      };
      narrow(made.values);
      for (auto& state : made.state) {
        narrow(state.second);
      }
      made.groups = cut.groups;
    }
  }
  return result;
}

inline namespace SECATEUR_BASELINE {

template <class Executor>
struct shrink_part {
  Executor& ex;
  const model& before;
  const std::map<std::string, shrink_plan>& plans;

  any_buffer operator()(const model_part& part) const {
    const model_tensor& old = before.at(part.tensor.name);
    const any_tensor& from = part.state != nullptr ? old.state.at(*part.state) : old.values;
    if (from.shape() == part.values.shape()) {
      return capture_part<Executor>{ex, false}(part);
    }
    auto bytes = backend<Executor>::make_buffer(ex, bytes_in(part.values));
    secateur::shrink(ex, from, plans.at(old.name),
                     shaped_like(part.values, bytes.space(), bytes.data()));
    return any_buffer(std::move(bytes));
  }
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// A copy of a masked model without the channels that are zero in every weight of their coupling
/// and that a consumer reads. It computes what the model does, if the consumers are all there are.
/// Of the recipe only the couplings and layers count.
///
/// Zero channels stay where groups would be unequal or a tensor empty. It is an error if a bias or
/// another coupled vector is not zero in a channel that goes, or if a layer that has no channel
/// left cuts every path from the model's input to its output.
template <executor Executor>
[[nodiscard]] shrunk_model shrink(Executor& ex, const model& tensors, const recipe& given,
                                  const std::vector<consumer>& consumers) {
  detail::wiring wired(tensors, given, consumers);
  std::vector<std::vector<std::uint8_t>> nonzero(wired.tensors.size());
  for (std::size_t t = 0; t < nonzero.size(); ++t) {
    if (wired.is_maker[t] || wired.must_be_zero[t]) {
      const model_tensor& one = tensors.tensors()[t];
      nonzero[t] = detail::about_tensor(one.name, [&] {
        return secateur::nonzero_channels(ex, one.values, wired.output_axis(t),
                                          wired.tensors[t].groups);
      });
    }
  }
  shrunk_model result;
  std::vector<shrink_plan> plans = wired.plans(nonzero);
  for (std::size_t t = 0; t < plans.size(); ++t) {
    const tensor_plan& one = wired.tensors[t];
    if (one.is_floating && one.shape.rank() > 0 && shrunk_shape(one.shape, plans[t]) != one.shape) {
      result.plans.emplace(one.name, std::move(plans[t]));
    }
  }
  result.tensors =
      detail::snapshot_access::make(detail::shrunk_layout(tensors, wired, result.plans),
                                    detail::shrink_part<Executor>{ex, tensors, result.plans});
  ex.wait();
  return result;
}

/// The same by a pruner's masks and recipe. It masks a copy, and only reads the model.
template <executor Executor>
[[nodiscard]] shrunk_model shrink(Executor& ex, const model& tensors, pruner& pruning,
                                  const std::vector<consumer>& consumers) {
  snapshot masked(ex, tensors);
  pruning.apply(ex, masked.view());
  return secateur::shrink(ex, masked.view(), pruning.recipe(), consumers);
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
