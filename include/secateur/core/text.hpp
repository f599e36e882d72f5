#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

#include "secateur/core/config.hpp"

namespace SECATEUR_NAMESPACE::detail {

[[gnu::noinline]] inline void append(std::string& text, std::string_view more) { text += more; }

// Text is joined from pieces whose types are erased, so that each message costs little to compile.

struct text_piece {
  const void* value;
  void (*append)(std::string& text, const void* value);
};

template <class Part>
void append_part(std::string& text, const void* value) {
  const Part& part = *static_cast<const Part*>(value);
  char digits[32];
  if constexpr (std::is_floating_point_v<Part>) {
    append(text, {digits, std::to_chars(digits, digits + sizeof digits, part).ptr});
  } else if constexpr (std::is_signed_v<Part>) {
    std::snprintf(digits, sizeof digits, "%jd", std::intmax_t{part});
    append(text, digits);
  } else if constexpr (std::is_unsigned_v<Part>) {
    std::snprintf(digits, sizeof digits, "%ju", std::uintmax_t{part});
    append(text, digits);
  } else if constexpr (std::is_convertible_v<const Part&, std::string_view>) {
    append(text, part);
  } else {
    append(text, to_string(part));
  }
}

inline void append_literal(std::string& text, const void* letters) {
  append(text, static_cast<const char*>(letters));
}

template <class Part>
text_piece piece_of(const Part& part) {
  static_assert(!std::is_same_v<Part, bool>, "a message says what a flag means");
  if constexpr (std::is_convertible_v<const Part&, const char*>) {
    return {static_cast<const char*>(part), append_literal};
  } else {
    return {&part, append_part<Part>};
  }
}

[[gnu::noinline]] inline std::string joined(std::initializer_list<text_piece> pieces) {
  std::string text;
  for (const text_piece& piece : pieces) {
    piece.append(text, piece.value);
  }
  return text;
}

/// Joins text, numbers and anything that has a `to_string`.
template <class... Parts>
std::string concat(const Parts&... parts) {
  return joined({detail::piece_of(parts)...});
}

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
[[gnu::noinline]] inline std::string printable(std::string_view text,
                                               std::size_t most = std::string_view::npos,
                                               std::string_view before = {}) {
  std::string shown;
  append(shown, before);
  std::size_t at = 0;
  while (at < text.size() && at < most) {
    const character next = first_character({text.data() + at, text.size() - at});
    if (next.bytes > 0 && !is_unprintable(next.code)) {
      append(shown, {text.data() + at, next.bytes});
    } else {
      const unsigned code = next.bytes > 0 ? next.code : static_cast<unsigned char>(text[at]);
      char escape[16];
      std::snprintf(escape, sizeof escape, next.bytes > 0 ? "\\u%04x" : "\\x%02x", code);
      append(shown, escape);
    }
    at += next.bytes > 0 ? next.bytes : 1;
  }
  append(shown, at < text.size() ? "..." : "");
  return shown;
}

/// Text from a file, for a message.
inline std::string in_quotes(std::string_view text) { return '"' + printable(text, 256) + '"'; }

}  // namespace SECATEUR_NAMESPACE::detail
