#pragma once

#include <optional>
#include <utility>
#include <variant>

#include "secateur/core/error.hpp"

namespace SECATEUR_NAMESPACE {

/// A value, or the error that stands in its place. The `try_` functions return one for bad data,
/// so that a program without exceptions can refuse a file and go on.
template <class T>
class [[nodiscard]] result {
 public:
  result(T value) : content_(std::in_place_index<0>, std::move(value)) {}
  result(secateur::error failure) : content_(std::in_place_index<1>, std::move(failure)) {}

  [[nodiscard]] bool has_value() const { return content_.index() == 0; }
  explicit operator bool() const { return has_value(); }

  /// Raises the error if there is no value.
  [[nodiscard]] T& value() & { return checked(*this); }
  [[nodiscard]] const T& value() const& { return checked(*this); }
  [[nodiscard]] T value() && { return std::move(checked(*this)); }
  T* operator->() { return &value(); }
  const T* operator->() const { return &value(); }

  /// It is an error to ask this of a result that has a value.
  [[nodiscard]] const secateur::error& error() const {
    if (has_value()) {
      detail::fail("the result has a value, not an error");
    }
    return *std::get_if<1>(&content_);
  }

 private:
  template <class Self>
  static auto& checked(Self& self) {
    if (!self.has_value()) {
      detail::raise(self.error());
    }
    return *std::get_if<0>(&self.content_);
  }

  std::variant<T, secateur::error> content_;
};

namespace detail {

/// What a check returns that must not raise: nothing if all is well.
using problem = std::optional<error>;

/// As `fail`, but gives the error back.
template <class... Parts>
[[gnu::cold, gnu::noinline]] error refusal(const Parts&... parts) {
  return error(concat(parts...));
}

inline void raise_if(const problem& found) {
  if (found) {
    detail::raise(*found);
  }
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
