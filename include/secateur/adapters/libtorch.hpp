#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/TensorBase.h>

#include <concepts>
#include <cstdint>

#include "secateur/adapters/element_types.hpp"
#include "secateur/cpu/executor.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// In the order of `storage_type`.
inline constexpr c10::ScalarType torch_types[] = {
    c10::kHalf, c10::kBFloat16,      c10::kFloat,       c10::kDouble,
    c10::kChar, c10::kShort,         c10::kInt,         c10::kLong,
    c10::kByte, c10::kUInt16,        c10::kUInt32,      c10::kUInt64,
    c10::kBool, c10::kFloat8_e4m3fn, c10::kFloat8_e5m2, c10::kComplexFloat};

}  // namespace detail

/// A dense `at::Tensor` on the CPU or on CUDA. It is writable even if the handle is const, as in
/// libtorch. Autograd does not see a write, just as it does not see one through `.data`.
template <class Tensor>
  requires std::derived_from<Tensor, at::TensorBase>
struct adapter<Tensor> {
  static any_tensor view(const at::TensorBase& tensor) {
    if (!tensor.defined()) {
      detail::fail("the torch tensor is undefined, as a gradient is before backward");
    }
    if (!tensor.is_cpu() && !tensor.is_cuda()) {
      detail::fail("the torch tensor is on ", tensor.device().str(), ", not on cpu or cuda");
    }
    if (tensor.layout() != c10::kStrided || tensor.is_nested()) {
      detail::fail("the torch tensor is sparse, nested or otherwise not dense");
    }
    if (tensor.is_neg() || tensor.is_conj()) {
      detail::fail(
          "the torch tensor does not hold the values that it shows; call resolve_neg or "
          "resolve_conj first");
    }
    const auto type = detail::find_storage_type(detail::torch_types, tensor.scalar_type());
    if (!type) {
      detail::fail("the torch dtype ", c10::toString(tensor.scalar_type()), " is not supported");
    }
    const location where = tensor.is_cpu() ? location{} : device{tensor.device().index()};
    return {where, tensor.mutable_data_ptr(), *type, tensor.sizes(), tensor.strides()};
  }
};

namespace libtorch {

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
cpu_options threads() = delete;  // add -fopenmp, or at::parallel_for would use only one thread
#else
/// Options for a `cpu` or an `executor_set` that runs on libtorch's threads and starts none. Work
/// is split for as many as libtorch has now.
[[nodiscard]] inline cpu_options threads() {
  cpu_options options;
  options.threads = at::get_num_threads();
  options.pool = [](int count, cpu_task task) {
    at::parallel_for(0, count, 1, [task](std::int64_t first, std::int64_t last) {
      for (std::int64_t index = first; index < last; ++index) {
        task(static_cast<int>(index));
      }
    });
  };
  return options;
}
#endif

}  // namespace libtorch
}  // namespace SECATEUR_NAMESPACE
