#pragma once

#include <nanobind/stl/tuple.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include <secateur/io/recipe_file.hpp>
#include <secateur/model/plan/channel_classes.hpp>
#include <secateur/model/plan/queries.hpp>

#include "executors.hpp"

namespace native {

using sec::channel_classes;
using sec::channel_ids;

/// Each tensor is its rows, columns and groups.
inline std::vector<sec::shrink_plan> plans_of(
    channel_classes& self, const std::vector<std::tuple<channel_ids, channel_ids, int>>& tensors,
    const channel_ids& going) {
  std::vector<sec::tensor_channels> all;
  for (const auto& one : tensors) {
    all.push_back(sec::tensor_channels{std::get<0>(one), std::get<1>(one), std::get<2>(one)});
  }
  return self.plans(std::move(all), going);
}

/// For each tensor that a rule selects: that rule's position, and whether it prunes the outputs.
inline std::map<std::string, std::pair<std::size_t, bool>> rules_of(const held_model& model,
                                                                    const std::string& json) {
  const auto matches = sec::match_rules(model.tensors, sec::io::parse_recipe(json));
  std::map<std::string, std::pair<std::size_t, bool>> result;
  for (std::size_t t = 0; t < matches.size(); ++t) {
    if (const auto& one = matches[t]) {
      result[model.tensors.tensors()[t].name] = std::pair(one->rule, one->prunes_outputs);
    }
  }
  return result;
}

inline void shrink_array(const sec::shrink_plan& plan, nb::handle from, nb::handle to) {
  array_holder arrays;
  const sec::any_tensor in = arrays.view(from);
  const sec::any_tensor out = arrays.view(to);
  run_on(in.location(), [&](auto& ex) { sec::shrink(ex, in, plan, out); });
}

inline std::vector<std::uint8_t> nonzero_channels(nb::handle array, int axis, int groups) {
  array_holder arrays;
  const sec::any_tensor values = arrays.view(array);
  return run_on(values.location(),
                [&](auto& ex) { return sec::nonzero_channels(ex, values, axis, groups); });
}

inline void bind_shrinking(nb::module_& scope) {
  using extents = std::vector<std::int64_t>;
  nb::class_<sec::shrink_plan>(scope, "ShrinkPlan")
      .def("shape", [](const sec::shrink_plan& self,
                       const extents& old) { return extents_of(sec::shrunk_shape(old, self)); })
      .def("groups", [](const sec::shrink_plan& self,
                        const extents& old) { return sec::shrunk_groups(old, self); })
      .def("copy", shrink_array);
  nb::class_<channel_classes>(scope, "ChannelClasses")
      .def(nb::init<>())
      .def("size", &channel_classes::size)
      .def("add", &channel_classes::add)
      .def("join", &channel_classes::join)
      .def("leaders", &channel_classes::leaders)
      .def("plans", plans_of);
  scope.def("nonzero_channels", nonzero_channels);
  scope.def("rules_of", rules_of);
}

}  // namespace native
