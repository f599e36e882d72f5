#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "secateur/mask/mask.hpp"
#include "secateur/quant/convert.hpp"

namespace SECATEUR_NAMESPACE {

/// Why a layer's weights were only zeroed and rounded.
enum class fallback : std::uint8_t {
  none,
  saw_nothing,       ///< There was no token, or every input was zero.
  would_not_factor,  ///< Not under any damping, or the sums had overflowed.
  no_better,         ///< The corrected weights had the larger error.
};

inline std::string to_string(fallback reason) {
  constexpr const char* names[] = {"none", "saw_nothing", "would_not_factor", "no_better"};
  return names[static_cast<std::size_t>(reason)];
}

/// How solving one layer went.
struct layer_report {
  /// |(Q - T) X| / |T X| over the statistic's tokens X, for the written weights Q. T is the weight
  /// as it was or, under an aim, the dense weight that meets it. NaN if nothing could be measured.
  double error = std::numeric_limits<double>::quiet_NaN();
  /// The same for zeroing and rounding alone. It is never the smaller.
  double plain_error = std::numeric_limits<double>::quiet_NaN();
  /// As used. Few tokens and failed factorisations raise them.
  double damping = 0;
  double own_damping = 0;

  std::int64_t tokens = 0;
  /// Features that were zero in every token. Their weights are rounded, and are the first to go.
  std::int64_t dead_inputs = 0;
  /// Whether there were fewer tokens than other features.
  bool few_tokens = false;
  int failed_factorisations = 0;
  fallback fell_back = fallback::none;

  /// One line with all that was unusual, or nothing.
  [[nodiscard]] std::string note() const {
    std::string text;
    const auto add = [&text](bool applies, const auto&... parts) {
      if (applies) {
        text += detail::concat(text.empty() ? "" : "; ", parts...);
      }
    };
    const bool is_blind = fell_back == fallback::saw_nothing;
    add(is_blind, "saw no input");
    add(few_tokens, "only ", tokens, tokens == 1 ? " token" : " tokens", ", so damped further");
    add(dead_inputs > 0 && !is_blind, dead_inputs,
        dead_inputs == 1 ? " dead input" : " dead inputs");
    add(fell_back == fallback::would_not_factor, "the statistic would not factor");
    add(failed_factorisations > 0 && fell_back != fallback::would_not_factor,
        "factored only with damping ", damping);
    add(fell_back == fallback::no_better, "correcting did not lower the error");
    add(fell_back != fallback::none, "weights only zeroed and rounded");
    return text;
  }
};

/// What describes a solved layer's weight.
template <memory_space Space = host>
struct reconstruction {
  /// If the goal had a budget or a mask. Pruned weights were written as +0.
  std::optional<mask<Space>> kept;
  /// If the goal had a grid or parameters. The weights were written by `dequantize` from it.
  std::optional<quantized_tensor<Space>> quantized;
  layer_report report;
};

}  // namespace SECATEUR_NAMESPACE
