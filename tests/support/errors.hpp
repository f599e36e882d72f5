#pragma once

#include <doctest/doctest.h>

#include <string>

#include <secateur/core/error.hpp>

namespace test {

/// The message of the sec::error that `call` throws, or "no error".
template <class Call>
std::string error_from(const Call& call) {
  try {
    call();
  } catch (const secateur::error& failure) {
    return failure.what();
  }
  return "no error";
}

}  // namespace test

/// Checks that an expression throws a sec::error whose message holds `text`.
#define CHECK_ERROR(text, ...)                                                                \
  do {                                                                                        \
    const std::string error_text = test::error_from([&] { static_cast<void>(__VA_ARGS__); }); \
    CHECK_MESSAGE(error_text.find(text) != std::string::npos, error_text);                    \
  } while (false)
