#pragma once

#include <Eigen/Core>

#include <type_traits>

#include "secateur/adapters/element_types.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

template <>
struct own_element<Eigen::half> : std::type_identity<half> {};
template <>
struct own_element<Eigen::bfloat16> : std::type_identity<bfloat16> {};

template <class Derived>
std::bool_constant<(Eigen::DenseBase<Derived>::Flags & Eigen::DirectAccessBit) != 0>
has_eigen_storage(const Eigen::DenseBase<Derived>*);

/// Not an expression, such as a sum, whose elements are computed as they are read.
template <class Dense>
concept stored_by_eigen =
    decltype(detail::has_eigen_storage(static_cast<Dense*>(nullptr)))::value &&
    tensor_element<typename Dense::Scalar>;

template <class Derived>
std::true_type owns_eigen_storage(const Eigen::PlainObjectBase<Derived>*);
// A Ref to const holds a copy of whatever it cannot point to.
template <class Plain, int Options, class Stride>
std::true_type owns_eigen_storage(const Eigen::Ref<const Plain, Options, Stride>*);
std::false_type owns_eigen_storage(const void*);

}  // namespace detail

/// Matrices and arrays, and their maps, refs, blocks and transposes, in either storage order. The
/// shape is [rows, columns], or [size] for what is a vector at compile time.
template <detail::stored_by_eigen Dense>
struct adapter<Dense> {
  static constexpr bool borrowed =
      !decltype(detail::owns_eigen_storage(static_cast<Dense*>(nullptr)))::value;

  template <class MaybeConst>
  static auto view(MaybeConst& dense) {
    if constexpr (Dense::IsVectorAtCompileTime != 0) {
      return detail::view_at(host{}, dense.data(), shape{dense.size()},
                             strides{dense.innerStride()});
    } else {
      return detail::view_at(host{}, dense.data(), shape{dense.rows(), dense.cols()},
                             strides{dense.rowStride(), dense.colStride()});
    }
  }
};

}  // namespace SECATEUR_NAMESPACE
