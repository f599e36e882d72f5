#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/TensorBase.h>

#include <concepts>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <unordered_map>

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

/// The version counters of the tensors that views were made from. A view may outlive its handle, as
/// one from `detach()`, so the counter is kept here until no tensor shares it.
class torch_versions {
 public:
  /// An inference tensor has no counter, and gets no listener.
  static write_listener listener_for(const at::TensorBase& tensor) {
    const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
    if (!counter.enabled()) {
      return {};
    }
    // It is one shared pointer, and has no other way to tell whether two are the same.
    std::uintptr_t address = 0;
    static_assert(sizeof counter == sizeof address);
    std::memcpy(&address, static_cast<const void*>(&counter), sizeof address);

    torch_versions& all = instance();
    const std::lock_guard lock(all.mutex_);
    auto found = all.numbers_.find(address);
    if (found == all.numbers_.end()) {
      all.forget_unused();
      all.counters_.emplace(++all.last_, counter);
      found = all.numbers_.emplace(address, all.last_).first;
    }
    return {bump, found->second};
  }

 private:
  /// Never destroyed, since a static object's destructor may still write to a tensor.
  static torch_versions& instance() {
    static auto* const all = new torch_versions;
    return *all;
  }

  static void bump(std::uint64_t number) {
    torch_versions& all = instance();
    const std::lock_guard lock(all.mutex_);
    if (const auto found = all.counters_.find(number); found != all.counters_.end()) {
      found->second.bump();
    }
  }

  /// Only when their number has doubled, so that it costs each a constant time.
  void forget_unused() {
    if (numbers_.size() >= 2 * survivors_ + 64) {
      std::erase_if(numbers_, [&](const auto& one) {
        return counters_.at(one.second).unique() && counters_.erase(one.second) > 0;
      });
      survivors_ = numbers_.size();
    }
  }

  std::mutex mutex_;
  std::unordered_map<std::uintptr_t, std::uint64_t> numbers_;
  std::unordered_map<std::uint64_t, c10::VariableVersion> counters_;
  std::uint64_t last_ = 0;
  std::size_t survivors_ = 0;
};

}  // namespace detail

/// A dense `at::Tensor` on the CPU or on CUDA. It is writable even if the handle is const, as in
/// libtorch. A call that writes to it bumps its version counter, as an in-place operation does.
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
    return detail::listener_access::with(
        any_tensor(where, tensor.mutable_data_ptr(), *type, tensor.sizes(), tensor.strides()),
        detail::torch_versions::listener_for(tensor));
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
