#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "secateur/compiled/boundary.hpp"

// The library's side of the boundary.

namespace SECATEUR_NAMESPACE::detail {

/// Is offered the functions of a part, and runs the one that a request names.
class server {
 public:
  /// `list(server&)` makes the offers. Keys are constants, so each costs one comparison.
  template <class List>
  static bool answer(const secateur_compiled::request& call, std::exception_ptr& thrown,
                     std::string& message, const List& list) noexcept {
    try {
      server one(call);
      list(one);
      if (!one.has_run_) {
        fail("secateur::compiled was built from other headers than this program, or with other ",
             "checks in the C++ library; build both alike");
      }
      return true;
    } catch (const std::exception& failure) {
      thrown = std::current_exception();
      try {
        message = failure.what();
      } catch (const std::bad_alloc&) {
        message.clear();
      }
    } catch (...) {
      thrown = std::current_exception();
    }
    return false;
  }

  template <class Result, class... Parameters>
  SECATEUR_INLINE void offer(function_name name, Result (*function)(Parameters...)) {
    if (call_.key == name.key<Result, Parameters...>()) {
      has_run_ = true;
      run(function, std::index_sequence_for<Parameters...>{});
    }
  }

 private:
  explicit server(const secateur_compiled::request& call) : call_(call) {}

  template <class Result, class... Parameters, std::size_t... Index>
  void run(Result (*function)(Parameters...), std::index_sequence<Index...> /*unused*/) const {
    if constexpr (std::is_void_v<Result>) {
      function(argument<Parameters>(Index)...);
    } else {
      static_cast<std::optional<Result>*>(call_.result)
          ->emplace(function(argument<Parameters>(Index)...));
    }
  }

  template <class Parameter>
  [[nodiscard]] Parameter& argument(std::size_t index) const {
    return *static_cast<std::remove_reference_t<Parameter>*>(call_.arguments[index]);
  }

  secateur_compiled::request call_;
  bool has_run_ = false;
};

}  // namespace SECATEUR_NAMESPACE::detail
