#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <secateur/model/describe/name_index.hpp>

#include "arrays.hpp"

namespace native {

/// An index with its own copy of the names.
class held_names {
 public:
  explicit held_names(std::vector<std::string> names)
      : names_(std::move(names)),
        index_(std::vector<std::string_view>(names_.begin(), names_.end())) {}
  held_names(const held_names&) = delete;
  held_names& operator=(const held_names&) = delete;
  ~held_names() = default;

  std::vector<std::string> matching(const std::string& glob) {
    std::vector<std::string> found;
    for (const std::size_t i : index_.matching(glob)) {
      found.push_back(names_[i]);
    }
    return found;
  }

 private:
  std::vector<std::string> names_;
  sec::name_index index_;
};

inline void bind_globs(nb::module_& scope) {
  nb::class_<held_names>(scope, "Names")
      .def(nb::init<std::vector<std::string>>())
      .def("matching", &held_names::matching);
}

}  // namespace native
