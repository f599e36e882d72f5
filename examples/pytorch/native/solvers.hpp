#pragma once

#include <nanobind/nanobind.h>

namespace native {

/// The solvers that correct a layer's weights, on PyTorch's linear algebra.
void bind_solvers(nanobind::module_& scope);

}  // namespace native
