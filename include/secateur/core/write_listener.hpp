#pragma once

#include <cstdint>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// How a view tells the framework that owns its data of a write. A view owns nothing and may
/// outlive the handle that it was made from, so it holds a number that the adapter looks up.
struct write_listener {
  void (*notify)(std::uint64_t tensor) = nullptr;
  std::uint64_t tensor = 0;

  void operator()() const {
    if (notify != nullptr) {
      notify(tensor);
    }
  }
};

/// For views that are made from another, and for adapters.
struct listener_access {
  template <class View>
  static write_listener of(const View& view) {
    return view.on_write_;
  }
  template <class View>
  static View with(View view, write_listener listener) {
    view.on_write_ = listener;
    return view;
  }
};

}  // namespace SECATEUR_NAMESPACE::detail
