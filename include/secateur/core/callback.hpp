#pragma once

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// Stands for any callable, which must outlive it. What takes one is built once, not for each
/// lambda.
template <class Signature>
class callback;

template <class Result, class... Parameters>
class callback<Result(Parameters...)> {
 public:
  template <class Function>
  callback(const Function& function)
      : function_(&function), call_([](const void* erased, Parameters... arguments) -> Result {
          return (*static_cast<const Function*>(erased))(arguments...);
        }) {}

  Result operator()(Parameters... arguments) const { return call_(function_, arguments...); }

 private:
  const void* function_;
  Result (*call_)(const void*, Parameters...);
};

}  // namespace SECATEUR_NAMESPACE::detail
