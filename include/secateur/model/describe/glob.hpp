#pragma once

#include <cstddef>
#include <string_view>

#include "secateur/core/text.hpp"

// The globs of recipes, of the command and of the Python package.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// The first character of a text that is not empty. A byte that is not UTF-8 is one of its own.
inline character glob_character(std::string_view text) {
  const auto byte = static_cast<char32_t>(static_cast<unsigned char>(text[0]));
  const character found = byte < 0x80 ? character{byte, 1} : first_character(text);
  return found.bytes > 0 ? found : character{0x110000 + byte, 1};
}

/// That of the list in brackets that starts a glob which is not empty, or else 1.
inline std::size_t wildcard_length(std::string_view glob) {
  const std::size_t first = glob.starts_with("[!") || glob.starts_with("[^") ? 2 : 1;
  const std::size_t close = glob[0] == '[' ? glob.find(']', first + 1) : std::string_view::npos;
  return close == std::string_view::npos ? 1 : close + 1;
}

/// How much of the glob, which is not empty, one character uses up; 0 if it does not match.
inline std::size_t match_character(std::string_view glob, char32_t code) {
  const std::size_t close = wildcard_length(glob) - 1;
  if (close == 0) {
    const character own = glob_character(glob);
    return own.code == '?' || own.code == code ? own.bytes : 0;
  }
  const std::size_t first = glob[1] == '!' || glob[1] == '^' ? 2 : 1;
  bool listed = false;
  for (std::size_t i = first; i < close;) {
    const character low = glob_character(glob.substr(i));
    character high = low;
    if (i += low.bytes; i + 1 < close && glob[i] == '-') {
      high = glob_character(glob.substr(i + 1));
      i += 1 + high.bytes;
    }
    listed = listed || (code >= low.code && code <= high.code);
  }
  return listed == (first == 1) ? close + 1 : 0;
}

}  // namespace detail

/// Whether the glob is the name, or matches all of it. `*` stands for any text, dots included, `?`
/// for one character of UTF-8, and `[a-c]` for one that is listed, or with `!` or `^` first for one
/// that is not. Anything else stands for itself, a backslash too; `[*]` is a star.
[[nodiscard]] inline bool matches_glob(std::string_view glob, std::string_view name) {
  if (glob == name) {
    return true;
  }
  // Only the latest star ever needs to take more.
  std::size_t after_star = 0;
  std::size_t star_end = 0;
  std::size_t at = 0;
  for (std::size_t i = 0; i < name.size();) {
    const detail::character next = detail::glob_character(name.substr(i));
    if (at < glob.size() && glob[at] == '*') {
      after_star = ++at;
      star_end = i;
    } else if (const std::size_t used =
                   at < glob.size() ? detail::match_character(glob.substr(at), next.code) : 0) {
      at += used;
      i += next.bytes;
    } else if (after_star > 0) {
      at = after_star;
      i = star_end += detail::glob_character(name.substr(star_end)).bytes;
    } else {
      return false;
    }
  }
  return glob.find_first_not_of('*', at) == std::string_view::npos;
}

}  // namespace SECATEUR_NAMESPACE
