#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>

#include "secateur/core/any_view.hpp"
#include "secateur/core/location.hpp"

namespace SECATEUR_NAMESPACE {

/// What a tensor holds. The library computes with the first four, and copies and saves them all.
enum class storage_type : std::uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  boolean,
  float8_e4m3,
  float8_e5m2,
  complex64,
};

constexpr std::int64_t size_of(storage_type type) {
  constexpr std::int64_t sizes[] = {2, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 1, 1, 1, 8};
  return sizes[static_cast<std::size_t>(type)];
}

inline std::string to_string(storage_type type) {
  constexpr const char* names[] = {"float16", "bfloat16",    "float32",     "float64",
                                   "int8",    "int16",       "int32",       "int64",
                                   "uint8",   "uint16",      "uint32",      "uint64",
                                   "bool",    "float8_e4m3", "float8_e5m2", "complex64"};
  return names[static_cast<std::size_t>(type)];
}

/// The same floating type, among all those that a tensor may store.
constexpr storage_type storage_type_for(dtype type) { return static_cast<storage_type>(type); }

/// That of a `floating` type, of bool or of an integer type. A `std::byte` is a uint8.
template <class T>
  requires floating<T> || std::is_integral_v<T> || std::is_same_v<const T, const std::byte>
inline constexpr storage_type storage_type_of = [] {
  if constexpr (floating<T>) {
    return storage_type_for(dtype_of<T>);
  } else {
    const auto narrowest = std::is_signed_v<T> ? storage_type::int8 : storage_type::uint8;
    return std::is_same_v<const T, const bool>
               ? storage_type::boolean
               : static_cast<storage_type>(static_cast<int>(narrowest) +
                                           std::countr_zero(sizeof(T)));
  }
}();

/// A view whose element type, constness and location are all run-time values, as those of a
/// framework's tensors are. Every view converts to it, and `view` checks the way back.
class any_tensor : public detail::layout {
 public:
  using space_type = secateur::location;

  /// Read-only if `data` points to const.
  template <class T>
  any_tensor(secateur::location where, T* data, storage_type type, const secateur::shape& extents,
             const secateur::strides& steps)
      : layout(extents, steps),
        data_(reinterpret_cast<const std::byte*>(data)),
        type_(type),
        writable_(!std::is_const_v<T>),
        location_(where) {
    require_data(data);
  }
  template <class T>
  any_tensor(secateur::location where, T* data, storage_type type, const secateur::shape& extents)
      : any_tensor(where, data, type, extents, secateur::strides::row_major(extents)) {}

  template <class T, class Space>
  any_tensor(const tensor_view<T, Space>& view)
      : any_tensor(view.space(), view.data(), storage_type_of<T>, view.shape(), view.strides()) {}
  template <class Space>
  any_tensor(const any_view<Space>& view)
      : layout(view),
        data_(view.data()),
        type_(storage_type_for(view.dtype())),
        writable_(view.is_writable()),
        location_(view.space()),
        on_write_(detail::listener_access::of(view)) {}

  /// From a type with an `adapter`.
  template <detail::adapted_to<any_tensor> Tensor>
  any_tensor(Tensor&& tensor) : any_tensor(detail::adapter_of<Tensor>::view(tensor)) {}
  template <detail::adapted_to<any_tensor> Tensor>
    requires detail::dangling<Tensor>
  any_tensor(Tensor&&) = delete;  // the view would outlive this temporary; give it a name

  [[nodiscard]] const std::byte* data() const { return data_; }
  [[nodiscard]] storage_type type() const { return type_; }
  [[nodiscard]] bool is_writable() const { return writable_; }
  [[nodiscard]] secateur::location location() const { return location_; }

  /// `data()`, to write through. An error if the view is read-only. A framework that counts the
  /// writes to a tensor counts this call as one.
  [[nodiscard]] std::byte* writable_data() const {
    std::byte* const data = checked_data();
    on_write_();
    return data;
  }

  /// The type, if it is one that the library computes with.
  [[nodiscard]] std::optional<dtype> floating_dtype() const {
    return type_ <= storage_type::float64 ? std::optional(static_cast<dtype>(type_)) : std::nullopt;
  }

  /// The view for an executor with this `space()`. An error, which names both places, if the
  /// tensor is elsewhere, or if its type is not floating.
  template <memory_space Space = host>
  [[nodiscard]] any_view<Space> view(Space space = {}) const {
    space = checked(space);
    if (type_ > storage_type::float64) {
      detail::fail("the data is ", type_, ", not float16, bfloat16, float32 or float64");
    }
    return {*this, data_, static_cast<dtype>(type_), writable_, space, on_write_};
  }

  /// The typed view, also of bool or integers. An error if the tensor is elsewhere, or if T is
  /// another type, drops const, or needs more alignment.
  template <class T, memory_space Space = host>
  [[nodiscard]] tensor_view<T, Space> as(Space space = {}) const {
    space = checked(space);
    if (type_ != storage_type_of<T>) {
      detail::fail("a tensor of ", type_, " cannot be read as ", storage_type_of<T>);
    }
    if (reinterpret_cast<std::uintptr_t>(data_) % alignof(T) != 0) {
      detail::fail("the data is not aligned for ", type_);
    }
    if constexpr (std::is_const_v<T>) {
      return {space, reinterpret_cast<T*>(data_), shape(), strides()};
    } else {
      return {space, reinterpret_cast<T*>(checked_data()), shape(), strides()};
    }
  }

 private:
  friend struct detail::listener_access;

  [[nodiscard]] std::byte* checked_data() const {
    if (!writable_) {
      detail::fail("cannot write to a read-only view of shape ", shape());
    }
    return const_cast<std::byte*>(data_);
  }

  template <class Space>
  [[nodiscard]] Space checked(Space space) const {
    if (!location_.may_be(space)) {
      detail::fail("the data is on ", location_, " but the executor is on ",
                   secateur::location(space));
    }
    if constexpr (std::is_same_v<Space, device>) {
      space = space.ordinal == device::current ? location_.gpu() : space;
    }
    return space;
  }

  const std::byte* data_;
  storage_type type_;
  bool writable_;
  secateur::location location_;
  detail::write_listener on_write_;
};

}  // namespace SECATEUR_NAMESPACE
