#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>

#include "secateur/core/location.hpp"
#include "secateur/prune/budgets.hpp"

// Values as people type them, in recipes and on command lines. Each gives nothing for other text.

namespace SECATEUR_NAMESPACE::io {

/// All of the text, as one number.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [end, code] = std::from_chars(text.data(), text.data() + text.size(), value);
  return code == std::errc{} && end == text.data() + text.size() ? std::optional(value)
                                                                 : std::nullopt;
}

/// "0.5" or "50%", from 0 to 1.
inline std::optional<double> parse_share(std::string text) {
  if (text.ends_with('%')) {
    // An exponent, not a division, so that 12.3% is the same double as 0.123.
    text.resize(text.find_last_not_of(' ', text.size() - 2) + 1);
    text += "e-2";
  }
  const std::optional<double> share = parse_number<double>(text);
  return share >= 0.0 && share <= 1.0 ? share : std::nullopt;
}

/// "2:4".
inline std::optional<n_of_m> parse_pattern(std::string_view text) {
  const std::size_t colon = text.find(':');
  const int n = parse_number<int>(text.substr(0, colon)).value_or(-1);
  const int m = colon < text.size() ? parse_number<int>(text.substr(colon + 1)).value_or(0) : 0;
  return n >= 0 && n <= m && m >= 1 && m <= n_of_m::max_m ? std::optional(n_of_m{n, m})
                                                          : std::nullopt;
}

/// "cpu", "cuda:1", or "cuda" for GPU 0.
inline std::optional<location> parse_location(std::string_view text) {
  if (text == "cpu" || text == "cuda") {
    return text == "cpu" ? location(host{}) : device{0};
  }
  const int ordinal =
      text.starts_with("cuda:") ? parse_number<int>(text.substr(5)).value_or(-1) : -1;
  return ordinal >= 0 ? std::optional<location>(device{ordinal}) : std::nullopt;
}

}  // namespace SECATEUR_NAMESPACE::io
