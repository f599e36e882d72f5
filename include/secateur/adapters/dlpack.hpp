#pragma once

// Frameworks ship copies of this header under other names. Whichever came first serves.
#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "secateur/adapters/element_types.hpp"

#if !defined(DLPACK_MAJOR_VERSION) || DLPACK_MAJOR_VERSION != 1 || DLPACK_MINOR_VERSION < 1
#error "secateur: needs the header of DLPack 1.1 or a later 1.x"
#endif

namespace SECATEUR_NAMESPACE {
namespace detail {

template <class T>
concept managed_dlpack =
    std::same_as<T, DLManagedTensor> || std::same_as<T, DLManagedTensorVersioned>;

/// The code and bits of each `storage_type`.
inline constexpr std::pair<int, int> dlpack_types[] = {
    {kDLFloat, 16}, {kDLBfloat, 16},       {kDLFloat, 32},      {kDLFloat, 64},
    {kDLInt, 8},    {kDLInt, 16},          {kDLInt, 32},        {kDLInt, 64},
    {kDLUInt, 8},   {kDLUInt, 16},         {kDLUInt, 32},       {kDLUInt, 64},
    {kDLBool, 8},   {kDLFloat8_e4m3fn, 8}, {kDLFloat8_e5m2, 8}, {kDLComplex, 64}};

inline location dlpack_location(DLDevice where) {
  if (where.device_type == kDLCPU || where.device_type == kDLCUDAHost) {
    return host{};
  }
  if (where.device_type == kDLCUDAManaged) {
    return device{};  // every GPU can reach it, and its device_id is always 0
  }
  if (where.device_type != kDLCUDA || where.device_id < 0) {
    fail("the DLPack tensor is on device ", where.device_id, " of type ",
         static_cast<int>(where.device_type), ", which is neither the host nor a CUDA GPU");
  }
  return device{where.device_id};
}

/// Read-only if `Byte` is const.
template <class Byte>
any_tensor view_dlpack(const DLTensor& tensor) {
  const DLDataType given = tensor.dtype;
  const auto type = find_storage_type(dlpack_types, {given.code, given.bits});
  if (!type || given.lanes != 1) {
    fail("the DLPack dtype with code ", +given.code, ", ", +given.bits, " bits and ", +given.lanes,
         " lanes is not supported");
  }
  if (tensor.ndim < 0 || tensor.ndim > max_rank) {
    fail("the DLPack tensor has ", tensor.ndim, " axes; a view has from 0 to ", max_rank);
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) {
    fail("the DLPack tensor has ", tensor.ndim, " axes but a null shape");
  }
  const shape extents = leading{tensor.shape, tensor.ndim};
  // An offset must not hide a null pointer from the view, which refuses it.
  Byte* const data =
      tensor.data == nullptr ? nullptr : static_cast<Byte*>(tensor.data) + tensor.byte_offset;
  return {dlpack_location(tensor.device), data, *type, extents,
          tensor.strides == nullptr ? strides::row_major(extents)
                                    : strides(leading{tensor.strides, tensor.ndim})};
}

template <class Managed>
struct dlpack_export {
  Managed managed;
  std::int64_t extents[max_rank];
  std::int64_t steps[max_rank];
  std::shared_ptr<const void> owner;
};

}  // namespace detail

/// Calls a managed tensor's own deleter, if it has one.
struct dlpack_deleter {
  template <detail::managed_dlpack Managed>
  void operator()(Managed* tensor) const noexcept {
    if (tensor->deleter != nullptr) {
      tensor->deleter(tensor);
    }
  }
};

/// Owns a `DLManagedTensorVersioned` or a `DLManagedTensor`. `release()` hands it to a consumer.
template <detail::managed_dlpack Managed = DLManagedTensorVersioned>
using dlpack_ptr = std::unique_ptr<Managed, dlpack_deleter>;

/// Null strides mean row-major. Pinned memory is on the host, and managed memory on any GPU.
template <>
struct adapter<DLTensor> {
  static constexpr bool borrowed = true;

  static any_tensor view(const DLTensor& tensor) { return detail::view_dlpack<std::byte>(tensor); }
};

template <>
struct adapter<DLManagedTensor> {
  static any_tensor view(const DLManagedTensor& tensor) { return tensor.dl_tensor; }
};

/// Read-only if its flag says so. Another major version is an error.
template <>
struct adapter<DLManagedTensorVersioned> {
  static any_tensor view(const DLManagedTensorVersioned& tensor) {
    if (tensor.version.major != DLPACK_MAJOR_VERSION) {
      detail::fail("the tensor is of DLPack ", tensor.version.major, ".", tensor.version.minor,
                   ", but only ", DLPACK_MAJOR_VERSION, ".x can be read");
    }
    return (tensor.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0
               ? detail::view_dlpack<const std::byte>(tensor.dl_tensor)
               : detail::view_dlpack<std::byte>(tensor.dl_tensor);
  }
};

template <detail::managed_dlpack Managed>
struct adapter<std::unique_ptr<Managed, dlpack_deleter>> {
  static any_tensor view(const dlpack_ptr<Managed>& tensor) {
    if (!tensor) {
      detail::fail("the dlpack_ptr is null");
    }
    return *tensor;
  }
};

/// Describes a tensor to another library, with no copy. `owner` is held until the consumer calls
/// the deleter; without one, the caller keeps the data alive. It waits for no stream.
///
/// An error for a GPU without an ordinal, and for a read-only tensor as the legacy
/// `DLManagedTensor`, which has no such flag.
template <detail::managed_dlpack Managed = DLManagedTensorVersioned>
[[nodiscard]] dlpack_ptr<Managed> to_dlpack(const any_tensor& tensor,
                                            std::shared_ptr<const void> owner = nullptr) {
  const location where = tensor.location();
  if (where == device{}) {
    detail::fail("DLPack needs the ordinal of the GPU; make the view with device{ordinal}");
  }
  auto made = std::make_unique<detail::dlpack_export<Managed>>();
  Managed& managed = made->managed;
  if constexpr (std::same_as<Managed, DLManagedTensorVersioned>) {
    managed.version = DLPackVersion{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = tensor.is_writable() ? 0 : DLPACK_FLAG_BITMASK_READ_ONLY;
  } else if (!tensor.is_writable()) {
    detail::fail("a DLManagedTensor cannot be read-only; export a DLManagedTensorVersioned");
  }
  std::copy(tensor.shape().begin(), tensor.shape().end(), made->extents);
  std::copy(tensor.strides().begin(), tensor.strides().end(), made->steps);
  made->owner = std::move(owner);

  const auto [code, bits] = detail::dlpack_types[static_cast<std::size_t>(tensor.type())];
  DLTensor& out = managed.dl_tensor;
  out.data = tensor.size() == 0 ? nullptr : const_cast<std::byte*>(tensor.data());
  out.device = where.is_host() ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, where.gpu().ordinal};
  out.ndim = tensor.rank();
  out.dtype = DLDataType{static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(bits), 1};
  out.shape = made->extents;
  out.strides = made->steps;
  managed.deleter = [](Managed* self) {
    delete static_cast<detail::dlpack_export<Managed>*>(self->manager_ctx);
  };
  managed.manager_ctx = made.release();
  return dlpack_ptr<Managed>(&managed);
}

}  // namespace SECATEUR_NAMESPACE
