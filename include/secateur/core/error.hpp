#pragma once

#include <concepts>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "secateur/core/text.hpp"

namespace SECATEUR_NAMESPACE {

/// Misuse or bad data. The message starts with "secateur: " and gives the values at fault. It is
/// one line of UTF-8 that is safe to print, whatever names from a file it quotes.
///
/// Without exceptions the message goes to the function that the macro SECATEUR_ERROR_HANDLER names,
/// which takes a `const char*` and must not return. The default prints it and aborts.
class [[gnu::visibility("default")]] error : public std::runtime_error {
 public:
  [[gnu::cold, gnu::noinline]] explicit error(const std::string& cause)
      : std::runtime_error(detail::printable(cause, std::string_view::npos, "secateur: ")) {}

  /// The message without its prefix, for callers that add context of their own.
  [[nodiscard]] std::string_view cause() const noexcept {
    return std::string_view(what()).substr(std::string_view("secateur: ").size());
  }
};

/// A score is NaN, so its unit has no place in the order. Reports the first such unit.
class [[gnu::visibility("default")]] nan_error : public error {
 public:
  [[gnu::cold, gnu::noinline]] nan_error(std::int64_t tensor, std::int64_t index,
                                         const std::string& name = {})
      : error(
            name.empty()
                ? detail::concat("the score at index ", index, " of tensor ", tensor, " is NaN")
                : detail::concat("the score at index ", index, " of tensor \"", name, "\" is NaN")),
        tensor_(tensor),
        index_(index) {}

  /// With another message.
  nan_error(const error& message, std::int64_t tensor, std::int64_t index)
      : error(message), tensor_(tensor), index_(index) {}

  /// The position of the criterion in its range, or of the tensor in its model; else 0.
  [[nodiscard]] std::int64_t tensor() const noexcept { return tensor_; }
  /// The row-major index in the grid of units.
  [[nodiscard]] std::int64_t index() const noexcept { return index_; }

 private:
  std::int64_t tensor_;
  std::int64_t index_;
};

namespace detail {

#if !defined(__cpp_exceptions) && !defined(_CPPUNWIND)
[[noreturn]] inline void halt(const char* message) {
#ifdef SECATEUR_ERROR_HANDLER
  SECATEUR_ERROR_HANDLER(message);
#else
  std::fprintf(stderr, "%s\n", message);
#endif
  std::abort();
}
#endif

template <class Error>
[[noreturn]] void raise(const Error& failure) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  throw Error(failure);
#else
  halt(failure.what());
#endif
}

[[noreturn, gnu::cold, gnu::noinline]] inline void fail_with(
    std::initializer_list<text_piece> pieces) {
  detail::raise(error(joined(pieces)));
}

template <class... Parts>
[[noreturn]] SECATEUR_INLINE void fail(const Parts&... parts) {
  fail_with({detail::piece_of(parts)...});
}

template <class T>
concept integer = std::integral<T> && !std::same_as<T, bool>;

template <class To, integer From>
constexpr To checked_cast(From value, const char* what) {
  if (!std::in_range<To>(+value)) {
    fail(what, " ", +value, " is out of range");
  }
  return static_cast<To>(value);
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
