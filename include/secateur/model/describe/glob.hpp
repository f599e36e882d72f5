#pragma once

#include <cstddef>
#include <string_view>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// That of the list in brackets that starts a glob which is not empty, or else 1.
inline std::size_t wildcard_length(std::string_view glob) {
  const std::size_t first = glob.starts_with("[!") || glob.starts_with("[^") ? 2 : 1;
  const std::size_t close = glob[0] == '[' ? glob.find(']', first + 1) : std::string_view::npos;
  return close == std::string_view::npos ? 1 : close + 1;
}

/// How much of the glob, which is not empty, one character uses up; 0 if it does not match.
inline std::size_t match_character(std::string_view glob, char character) {
  const std::size_t close = wildcard_length(glob) - 1;
  if (close == 0) {
    return glob[0] == '?' || glob[0] == character ? 1 : 0;
  }
  const std::size_t first = glob[1] == '!' || glob[1] == '^' ? 2 : 1;
  bool listed = false;
  for (std::size_t i = first; i < close; ++i) {
    const char low = glob[i];
    i += i + 2 < close && glob[i + 1] == '-' ? 2 : 0;
    listed = listed || (character >= low && character <= glob[i]);
  }
  return listed == (first == 1) ? close + 1 : 0;
}

/// Whether the glob is the name, or matches all of it: * any bytes, ? one, and [a-c] one that is
/// listed, or with ! or ^ first one that is not.
inline bool matches_glob(std::string_view glob, std::string_view name) {
  if (glob == name) {
    return true;
  }
  // Only the latest star ever needs to take more.
  std::size_t after_star = 0;
  std::size_t star_end = 0;
  std::size_t at = 0;
  for (std::size_t i = 0; i < name.size();) {
    if (at < glob.size() && glob[at] == '*') {
      after_star = ++at;
      star_end = i;
    } else if (const std::size_t used =
                   at < glob.size() ? match_character(glob.substr(at), name[i]) : 0) {
      at += used;
      ++i;
    } else if (after_star > 0) {
      at = after_star;
      i = ++star_end;
    } else {
      return false;
    }
  }
  return glob.find_first_not_of('*', at) == std::string_view::npos;
}

}  // namespace SECATEUR_NAMESPACE::detail
