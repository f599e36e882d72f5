#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "secateur/core/tensor_view.hpp"
#include "secateur/core/write_listener.hpp"

namespace SECATEUR_NAMESPACE {

class any_tensor;

/// A view whose element type and constness are run-time values, so that one range can mix them.
/// A view made from a const pointer is read-only. Host data may have any alignment.
template <memory_space Space = host>
class any_view : public detail::layout {
 public:
  using space_type = Space;

  template <floating T>
  any_view(const tensor_view<T, Space>& view)
      : any_view(view.space(), view.data(), dtype_of<T>, view.shape(), view.strides()) {}

  template <class T>
  any_view(Space space, T* data, secateur::dtype type, const secateur::shape& extents,
           const secateur::strides& steps)
      : layout(extents, steps),
        data_(reinterpret_cast<const std::byte*>(data)),
        dtype_(type),
        writable_(!std::is_const_v<T>),
        space_(space) {
    require_data(data);
  }
  template <class T>
  any_view(Space space, T* data, secateur::dtype type, const secateur::shape& extents)
      : any_view(space, data, type, extents, secateur::strides::row_major(extents)) {}
  template <class T>
  any_view(T* data, secateur::dtype type, const secateur::shape& extents,
           const secateur::strides& steps)
      : any_view(Space{}, data, type, extents, steps) {}
  template <class T>
  any_view(T* data, secateur::dtype type, const secateur::shape& extents)
      : any_view(Space{}, data, type, extents) {}

  /// From a type with an `adapter`.
  template <detail::adapted_to<any_view> Tensor>
  any_view(Tensor&& tensor) : any_view(detail::adapter_of<Tensor>::view(tensor)) {}
  template <detail::adapted_to<any_view> Tensor>
    requires detail::dangling<Tensor>
  any_view(Tensor&&) = delete;  // the view would outlive this temporary; give it a name

  [[nodiscard]] SECATEUR_HD const std::byte* data() const { return data_; }
  [[nodiscard]] SECATEUR_HD secateur::dtype dtype() const { return dtype_; }
  [[nodiscard]] SECATEUR_HD bool is_writable() const { return writable_; }
  [[nodiscard]] SECATEUR_HD Space space() const { return space_; }

  /// `data()`, to write through. An error if the view is read-only. A framework that counts the
  /// writes to a tensor counts this call as one.
  [[nodiscard]] std::byte* writable_data() const {
    std::byte* const data = checked_data();
    on_write_();
    return data;
  }

  /// The value of the element with this row-major index. Unchecked.
  SECATEUR_HD double operator[](std::int64_t index) const {
    const std::byte* address = data_ + offset(index) * size_of(dtype_);
    switch (dtype_) {
      case secateur::dtype::float16:
        return detail::load<half>(address);
      case secateur::dtype::bfloat16:
        return detail::load<bfloat16>(address);
      case secateur::dtype::float32:
        return detail::load<float>(address);
      case secateur::dtype::float64:
        break;
    }
    return detail::load<double>(address);
  }

  /// The typed view. An error if T is another type, drops const, or needs more alignment.
  template <floating T>
  [[nodiscard]] tensor_view<T, Space> as() const {
    if (dtype_ != dtype_of<T>) {
      detail::fail("a view of ", dtype_, " cannot be read as ", dtype_of<T>);
    }
    if (reinterpret_cast<std::uintptr_t>(data_) % alignof(T) != 0) {
      detail::fail("the data is not aligned for ", dtype_, "; use it as an any_view");
    }
    if constexpr (std::is_const_v<T>) {
      return {space_, reinterpret_cast<T*>(data_), shape(), strides()};
    } else {
      return {space_, reinterpret_cast<T*>(checked_data()), shape(), strides()};
    }
  }

 private:
  friend struct detail::listener_access;
  friend class any_tensor;

  /// From parts that have been checked.
  any_view(const layout& places, const std::byte* data, secateur::dtype type, bool writable,
           Space space, detail::write_listener on_write)
      : layout(places),
        data_(data),
        dtype_(type),
        writable_(writable),
        space_(space),
        on_write_(on_write) {}

  [[nodiscard]] std::byte* checked_data() const {
    if (!writable_) {
      detail::fail("cannot write to a read-only view of shape ", shape());
    }
    return const_cast<std::byte*>(data_);
  }

  const std::byte* data_;
  secateur::dtype dtype_;
  bool writable_;
  Space space_;
  detail::write_listener on_write_;
};

template <class T>
any_view(T*, dtype, const shape&) -> any_view<host>;
template <class T>
any_view(T*, dtype, const shape&, const strides&) -> any_view<host>;

namespace detail {

/// An `any_view`, or a `tensor_view` of a `floating` type.
template <class View>
concept floating_view =
    !adapted<View> && std::is_convertible_v<const View&, any_view<typename View::space_type>>;

/// The element type of a view, or void if it is known only at run time.
template <class View>
struct static_element {
  using type = void;
};
template <class T, class Space>
struct static_element<tensor_view<T, Space>> {
  using type = std::remove_const_t<T>;
};

/// Checks that a view can take a result, and erases its type.
template <floating_view View>
any_view<typename View::space_type> as_output(const View& view) {
  if constexpr (requires { typename View::element_type; }) {
    static_assert(!std::is_const_v<typename View::element_type>,
                  "secateur: cannot write to a view of const elements");
  }
  const any_view<typename View::space_type> output = view;
  static_cast<void>(output.writable_data());
  require_distinct_elements(output);
  return output;
}

/// An element-wise pass may write over its input, or elsewhere, but not over a shifted or
/// transposed image of it. Both have one dtype.
template <class Space>
void require_same_or_apart(const any_view<Space>& input, const any_view<Space>& output) {
  if (input.size() == 0) {
    return;
  }
  bool same = input.data() == output.data();
  for (int axis = 0; axis < input.rank(); ++axis) {
    same = same && (input.extent(axis) == 1 || input.stride(axis) == output.stride(axis));
  }
  if (!same && overlap(input, input.data(), output, output.data(), size_of(input.dtype()))) {
    fail("the output overlaps the input without being the same view");
  }
}

template <class Space>
void require_like(const any_view<Space>& input, const char* name, const any_view<Space>& other) {
  require_same_shape("the input", input.shape(), name, other.shape());
  if (input.dtype() != other.dtype()) {
    fail("the input is ", input.dtype(), " but ", name, " is ", other.dtype());
  }
}

/// Checks that an element-wise pass over `input` can write to `out`.
template <class Space, class Out>
any_view<Space> output_for(const any_view<Space>& input, const Out& out) {
  const any_view<Space> output = as_output(out);
  require_like(input, "the output", output);
  require_same_or_apart(input, output);
  return output;
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
