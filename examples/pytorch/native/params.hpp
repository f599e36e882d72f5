#pragma once

#include <cstddef>
#include <variant>

#include "executors.hpp"

// Scales and zero points, between Python and the spaces.

namespace native {

/// A copy, with the executor, of what a variant holds.
template <class Executor, class Variant>
auto moved_to(Executor& ex, const Variant& held) {
  return std::visit([&](const auto& one) { return one.to(ex); }, held);
}

/// From arrays on the host.
inline sec::quant_params<> params_from(const sec::any_grid& grid, const sec::unit& by,
                                       const sec::shape& extents, nb::handle scales,
                                       nb::handle zero_points, double tensor_scale) {
  array_holder arrays;
  const sec::any_view<> steps = arrays.view(scales).view();
  sec::cpu home{sec::cpu_options{1}};
  return grid.is_integer()
             ? sec::quant_params<>(home, grid, by, extents, steps, arrays.view(zero_points).view())
             : sec::quant_params<>(home, grid, by, extents, steps, sec::nvfp4_scale{tensor_scale});
}

template <class T>
nb::bytearray bytes_in(const sec::tensor_view<const T>& values) {
  return nb::bytearray(values.data(), static_cast<std::size_t>(values.size()) * sizeof(T));
}

inline nb::tuple describe(const sec::quant_params<>& params) {
  return nb::make_tuple(to_string(params.grid()), extents_of(params.units().block()),
                        extents_of(params.units().grid()), bytes_in(params.scales()),
                        bytes_in(params.zero_points()), params.tensor_scale()[0]);
}

}  // namespace native
