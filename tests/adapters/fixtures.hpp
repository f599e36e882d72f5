#pragma once

#include <doctest/doctest.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <secateur/adapters/containers.hpp>
#include <secateur/secateur.hpp>

#include "support/errors.hpp"

namespace sec = secateur;

namespace test {

using floats = std::vector<float>;

/// Pruning the lower half by magnitude gives the mask "10100110".
inline floats weights() { return {8, -1, -7, 2, 3, 6, -5, 4}; }
inline floats pruned_weights() { return {8, 0, -7, 0, 0, 6, -5, 0}; }

/// "1" for each kept element.
inline std::string bits_of(const sec::mask<>& mask) {
  std::string text;
  for (std::int64_t index = 0; index < mask.size(); ++index) {
    text += mask.view()[index] ? '1' : '0';
  }
  return text;
}

/// The elements of a floating tensor on the host, in row-major order.
inline floats values_of(const sec::any_tensor& tensor) {
  floats values;
  for (std::int64_t index = 0; index < tensor.size(); ++index) {
    values.push_back(static_cast<float>(tensor.view()[index]));
  }
  return values;
}

/// Prunes the lower half by magnitude in place, and returns the mask.
template <class Tensor>
std::string prune_half(Tensor&& tensor) {
  sec::cpu ex{{.threads = 1}};
  const sec::mask mask = sec::allocate(ex, sec::level{tensor}, sec::sparsity{0.5});
  sec::apply(ex, mask, tensor);
  return bits_of(mask);
}

/// Whether a criterion takes an argument of this type and value category.
template <class T>
concept makes_criterion = requires { sec::level{std::declval<T>()}; };

/// A framework's tensor: it owns its data, and its dtype and device are run-time values.
template <class T = float>
struct dynamic_tensor {
  std::vector<T> values;
  sec::shape shape = {2, 4};
  sec::location where = {};
  sec::storage_type type = sec::storage_type_of<T>;
};

}  // namespace test

template <class T>
struct secateur::adapter<test::dynamic_tensor<T>> {
  static any_tensor view(auto& tensor) {
    return {tensor.where, tensor.values.data(), tensor.type, tensor.shape};
  }
};
