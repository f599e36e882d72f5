#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "secateur/core/any_view.hpp"
#include "secateur/core/executor.hpp"

// Gradients or inputs that are all zero give every unit the same score, so that units would go in
// index order. This finds the selections that did that.

namespace SECATEUR_NAMESPACE::detail {

enum class finding : std::uint8_t {
  nothing,   ///< Only zeros, but no unit goes that was there.
  blind,     ///< Only zeros, and a unit goes.
  informed,  ///< Something other than zero.
};

/// Looks at one part of one layer. As a rule its first value settles it.
template <class Space>
struct probe_statistic {
  any_view<Space> values;
  const std::uint64_t* kept_values;
  selection_bits bits;
  std::int64_t layers;
  std::int64_t parts;
  finding* found;

  SECATEUR_HD void operator()(std::int64_t i) const {
    for (std::int64_t v = start(i, values.size()), end = start(i + 1, values.size()); v < end;
         ++v) {
      if (is_set(kept_values, v) && values[v] != 0) {
        found[i] = finding::informed;
        return;
      }
    }
    bool loses = false;
    for (std::int64_t u = start(i, bits.units), end = start(i + 1, bits.units); u < end && !loses;
         ++u) {
      loses = is_set(bits.kept_units, u) && !is_set(bits.result, u);
    }
    found[i] = loses ? finding::blind : finding::nothing;
  }

  [[nodiscard]] SECATEUR_HD std::int64_t start(std::int64_t i, std::int64_t size) const {
    const std::int64_t each = size / layers;
    return i / parts * each + each / parts * (i % parts);
  }
  [[nodiscard]] SECATEUR_HD static bool is_set(const std::uint64_t* words, std::int64_t i) {
    return words == nullptr || (words[i / 64] >> i % 64 & 1U) != 0;
  }
};

/// The findings of a layer's parts, in the executor's space.
struct findings {
  const finding* found;
  std::int64_t parts;

  [[nodiscard]] SECATEUR_HD finding of_layer(std::int64_t layer) const {
    finding most = finding::nothing;
    for (std::int64_t i = layer * parts; i < (layer + 1) * parts && most != finding::informed;
         ++i) {
      most = found[i] > most ? found[i] : most;
    }
    return most;
  }
};

struct blind_choice {
  std::int64_t tensor;

  [[noreturn]] void raise() const {
    fail("the gradients or inputs that rank tensor ", tensor,
         " are all zero, so its scores mean nothing");
  }
};

struct is_blind_choice {
  findings all;
  std::int64_t tensor;

  [[nodiscard]] SECATEUR_HD bool is_bad(std::int64_t layer) const {
    return all.of_layer(layer) == finding::blind;
  }
  [[nodiscard]] SECATEUR_HD blind_choice report(std::int64_t /*layer*/) const { return {tensor}; }
};

inline namespace SECATEUR_BASELINE {

/// For a choice that is made, among units that are not none. `values` has one for each element or
/// for each unit, and the layers lie one after another. It does not wait.
template <class Executor, class Space>
findings probe_choice(Executor& ex, typename backend<Executor>::scratch& scratch,
                      const any_view<Space>& values, const selection_bits& bits,
                      std::int64_t layers) {
  const std::int64_t each = values.size() / layers;
  const std::int64_t parts =
      std::clamp<std::int64_t>(each / 256, 1, std::is_same_v<Space, host> ? 64 : 4096);
  auto* const found = scratch.template take<finding>(layers * parts);
  const std::uint64_t* const kept =
      values.size() == bits.elements ? bits.kept_elements : bits.kept_units;
  backend<Executor>::for_each(ex, layers * parts, 256,
                              probe_statistic<Space>{values, kept, bits, layers, parts, found});
  return {found, parts};
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE::detail
