#pragma once

#include <thrust/host_vector.h>
#include <thrust/iterator/iterator_traits.h>
#include <thrust/memory.h>
#include <thrust/system/cpp/execution_policy.h>

#include <concepts>
#include <type_traits>

#include "secateur/adapters/element_types.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class Vector>
concept thrust_vector =
    std::derived_from<Vector, thrust::detail::vector_base<typename Vector::value_type,
                                                          typename Vector::allocator_type>> &&
    tensor_element<typename Vector::value_type>;

}  // namespace detail

/// Thrust's vectors are tensors of rank 1. Device and universal vectors are in the `device` space,
/// unless Thrust's device system is one of those that run on the CPU.
template <detail::thrust_vector Vector>
struct adapter<Vector> {
  template <class MaybeConst>
  static auto view(MaybeConst& values) {
    using system = typename thrust::iterator_system<typename Vector::iterator>::type;
    // The OpenMP and TBB systems derive from the C++ one.
    using space =
        std::conditional_t<std::is_base_of_v<thrust::cpp::execution_policy<system>, system>, host,
                           device>;
    return detail::view_at(space{}, thrust::raw_pointer_cast(values.data()), shape{values.size()},
                           strides{1});
  }
};

}  // namespace SECATEUR_NAMESPACE
