#pragma once

#include <doctest/doctest.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

#include <secateur/model.hpp>

#include "support/errors.hpp"
#include "support/executors.hpp"

namespace test {

using numbers = std::vector<double>;

/// Tensors that the test and its executor both reach, and the model of them.
struct network {
  network() = default;
  network(const network&) = delete;

  sec::any_tensor own(const std::string& name, tensor values) {
    return memory.insert_or_assign(name, std::move(values)).first->second.view();
  }
  sec::model_tensor& add(const std::string& name, tensor values, sec::tensor_options options = {}) {
    return model.add(name, own(name, std::move(values)), std::move(options));
  }
  sec::model_tensor& add(const std::string& name, const numbers& values, const extents& shape,
                         sec::tensor_options options = {}) {
    return add(name, tensor(values, shape), std::move(options));
  }

  numbers read(executor& ex, const std::string& name) const {
    ex.wait();
    return memory.at(name).values();
  }
  void write(executor& ex, const std::string& name, const numbers& values) {
    ex.wait();
    for (std::size_t i = 0; i < values.size(); ++i) {
      memory.at(name).set(static_cast<std::int64_t>(i), values[i]);
    }
  }

  std::map<std::string, tensor> memory;
  sec::model model;
};

inline sec::tensor_options layer_of(sec::layer_kind kind, std::int64_t groups = 1,
                                    std::string bias = {}) {
  return {kind, groups, std::move(bias)};
}

inline sec::rule rule_of(sec::any_budget budget, sec::any_criterion by = {},
                         std::vector<std::string> names = {}) {
  sec::rule made;
  made.names = std::move(names);
  made.by = std::move(by);
  made.budget = budget;
  return made;
}

inline sec::recipe recipe_of(sec::rule only, sec::schedule timing = {}) {
  sec::recipe made;
  made.rules.push_back(std::move(only));
  made.schedule = timing;
  return made;
}

/// As "0011".
inline std::string mask_text(executor& ex, sec::pruner& pruning, const std::string& name) {
  return to_text(on_host(pruning.mask_of(ex, name)).view());
}

}  // namespace test
