#pragma once

#include <charconv>
#include <concepts>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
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
class error : public std::runtime_error {
 public:
  explicit error(const std::string& cause)
      : std::runtime_error("secateur: " + detail::printable(cause)) {}

  /// The message without its prefix, for callers that add context of their own.
  [[nodiscard]] std::string_view cause() const noexcept {
    return std::string_view(what()).substr(std::string_view("secateur: ").size());
  }
};

/// A score is NaN, so its unit has no place in the order. Reports the first such unit.
class nan_error : public error {
 public:
  nan_error(std::int64_t tensor, std::int64_t index, const std::string& name = {})
      : error("the score at index " + std::to_string(index) + " of tensor " +
              (name.empty() ? std::to_string(tensor) : '"' + name + '"') + " is NaN"),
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

template <class Error>
[[noreturn]] void raise(const Error& failure) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  throw Error(failure);
#elif defined(SECATEUR_ERROR_HANDLER)
  SECATEUR_ERROR_HANDLER(failure.what());
  std::abort();
#else
  std::fprintf(stderr, "%s\n", failure.what());
  std::abort();
#endif
}

[[noreturn, gnu::cold, gnu::noinline]] inline void fail_with(const std::string& cause) {
  detail::raise(error(cause));
}

/// One copy serves literals of every length.
[[gnu::noinline]] inline void append_text(std::string& text, const char* part) { text += part; }

template <class Part>
void append_text(std::string& text, const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    char digits[32];
    text.append(digits, std::to_chars(digits, digits + sizeof digits, part).ptr);
  } else if constexpr (std::is_convertible_v<const Part&, std::string_view>) {
    text += std::string_view(part);
  } else {
    text += to_string(part);
  }
}

/// Joins text, numbers and anything that has a `to_string`.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append_text(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  fail_with(concat(parts...));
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
