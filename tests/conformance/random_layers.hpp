#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <string>
#include <vector>

#include "conformance/hot_paths.hpp"
#include "conformance/oracle.hpp"
#include "conformance/solver.hpp"

// Seeded layers, and the check that the cases of selection put them to.

namespace test {

inline bool has_units(method by) { return by != method::level && by != method::own; }

inline unit_choice any_unit(random& source, method by, const extents& shape, bool allow_channels) {
  if (!has_units(by) || shape.empty()) {
    return {};
  }
  if (by == method::fpgm || (allow_channels && source.chance(0.5))) {
    return {.axis = static_cast<int>(source.between(0, std::ssize(shape) - 1))};
  }
  unit_choice unit;
  for (std::size_t axis = source.chance(0.2) ? shape.size() : 0; axis < shape.size(); ++axis) {
    unit.block.push_back(source.pick<std::int64_t>({1, 1, 1, 2, 3, 4, 16, 70, shape[axis] + 1}));
  }
  return unit;
}

inline layer make_layer(random& source, const extents& shape, const unit_choice& unit,
                        sec::dtype type, distribution kind) {
  const sec::dtype gradient_type = source.chance(0.8) ? type : any_dtype(source);
  const distribution gradient_kind =
      source.pick({distribution::gaussian, distribution::heavy_ties});
  layer made{tensor(draw(source, kind, shape, type), shape, type, any_arrangement(source), source),
             tensor(draw(source, gradient_kind, shape, gradient_type), shape, gradient_type,
                    any_arrangement(source), source),
             unit, any_flags(source, product(shape))};
  // A gradient that is zero wherever the mask keeps anything would be refused.
  const std::vector<double> gradient = made.gradient.values();
  for (std::int64_t i = 0, seen = 0; i < made.gradient.size() && seen < 3; ++i) {
    if ((made.kept[i] || i == 0) && gradient[i] == 0) {
      made.gradient.set(i, 1);
    }
    seen += made.kept[i] ? 1 : 0;
  }
  return made;
}

inline layer any_layer(random& source, method by, std::int64_t size, sec::dtype type,
                       bool needs_axis) {
  extents shape;
  unit_choice unit;
  do {
    shape = any_extents(source, size);
    unit = any_unit(source, by, shape, !needs_axis);
  } while ((shape.empty() && (needs_axis || by == method::fpgm)) ||
           (by == method::fpgm && shape[unit.axis] > 150));
  return make_layer(source, shape, unit, type, any_distribution(source));
}

/// Contiguous and aligned, with zeros of both signs and the ends of the dtype's range among the
/// values. Some floats have only the bits of a bfloat16.
inline layer dense_layer(random& source, const extents& shape, sec::dtype type, distribution kind,
                         const unit_choice& unit = {}) {
  const bool is_coarse = type == sec::dtype::float32 && source.chance(0.3);
  const sec::dtype drawn = is_coarse ? sec::dtype::bfloat16 : type;
  const tensor weight(tensor(draw(source, kind, shape, drawn), shape, drawn).values(), shape, type);
  const tensor gradient(draw(source, distribution::gaussian, shape, type), shape, type);
  layer made{weight, gradient, unit, any_flags(source, product(shape))};
  const double largest = sec::detail::largest_finite(drawn);
  for (std::int64_t left = unit.axis < 0 ? source.pick({0, 3, 40}) : 0; left > 0; --left) {
    made.weight.set(source.between(0, product(shape) - 1),
                    source.pick({0.0, -0.0, largest, -largest, HUGE_VAL, -HUGE_VAL}));
  }
  return made;
}

inline double any_share(random& source) {
  return source.chance(0.6) ? source.uniform() : source.pick({0.0, 0.001, 0.5, 0.9, 0.999, 1.0});
}

/// Every executor must give the same masks, and the oracle must accept them.
inline void check(const problem& task) {
  const std::string shape =
      task.layers.empty() ? "" : to_string(task.layers[0].weight.view().shape());
  INFO("method ", static_cast<int>(task.by), ", tighten ", task.tighten, ", shape ", shape);
  const std::vector<flags> first = solve(executors()[0].ex, task);
  REQUIRE(fault_in(task, first) == "");
  for (named_executor& one : executors()) {
    INFO(one.name);
    REQUIRE(solve(one.ex, task) == first);
  }
}

}  // namespace test
