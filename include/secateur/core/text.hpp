#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE::detail {

struct character {
  char32_t code = 0;
  std::size_t bytes = 0;  ///< 0 if the text does not start with valid UTF-8.
};

inline character first_character(std::string_view text) {
  if (text.empty()) {
    return {};
  }
  const char32_t lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) {
    return {lead, 1};
  }
  const std::size_t bytes = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc0 || lead > 0xf4 || text.size() < bytes) {
    return {};
  }
  char32_t code = lead & (0x7fU >> bytes);
  for (std::size_t i = 1; i < bytes; ++i) {
    const char32_t next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0U) != 0x80) {
      return {};
    }
    code = code << 6U | (next & 0x3fU);
  }
  const char32_t least = bytes == 2 ? 0x80 : bytes == 3 ? 0x800 : 0x10000;
  const bool valid = code >= least && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
  return valid ? character{code, bytes} : character{};
}

inline void append_utf8(std::string& text, char32_t code) {
  const unsigned more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(more == 0 ? code : (0xff80U >> more | code >> 6 * more) & 0xffU);
  for (unsigned left = more; left > 0; --left) {
    text += static_cast<char>(0x80U | (code >> 6 * (left - 1) & 0x3fU));
  }
}

/// Whether a character commands a terminal, reorders or breaks a line, cannot be seen, or may not
/// be in XML.
inline bool is_unprintable(char32_t code) {
  const auto within = [code](char32_t first, char32_t last) {
    return code >= first && code <= last;
  };
  return code < 0x20 || within(0x7f, 0x9f) || code == 0x61c || code == 0x200b ||
         within(0x200e, 0x200f) || within(0x2028, 0x202e) || within(0x2060, 0x206f) ||
         code == 0xfeff || within(0xfff9, 0xfffb) || within(0xfffe, 0xffff);
}

/// Text that is safe to show: unprintable characters become as \u001b, and bytes that are not
/// UTF-8 as \xff. Past `most` bytes of the input, "..." stands for the rest.
inline std::string printable(std::string_view text, std::size_t most = std::string_view::npos) {
  std::string shown;
  std::size_t at = 0;
  while (at < text.size() && at < most) {
    const character next = first_character(text.substr(at));
    if (next.bytes > 0 && !is_unprintable(next.code)) {
      shown += text.substr(at, next.bytes);
    } else {
      const char32_t code = next.bytes > 0 ? next.code : static_cast<unsigned char>(text[at]);
      shown += next.bytes > 0 ? "\\u" : "\\x";
      for (unsigned digit = next.bytes > 0 ? 4 : 2; digit > 0; --digit) {
        shown += "0123456789abcdef"[code >> 4 * (digit - 1) & 0xfU];
      }
    }
    at += next.bytes > 0 ? next.bytes : 1;
  }
  return at < text.size() ? shown + "..." : shown;
}

/// Text from a file, for a message.
inline std::string in_quotes(std::string_view text) { return '"' + printable(text, 256) + '"'; }

}  // namespace SECATEUR_NAMESPACE::detail
