#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "secateur/core/any_tensor.hpp"
#include "secateur/core/result.hpp"
#include "secateur/core/text.hpp"
#include "secateur/io/limits.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// In the order of `storage_type`.
inline constexpr std::string_view stored_names[] = {
    "F16", "BF16", "F32", "F64", "I8",   "I16",     "I32",     "I64",
    "U8",  "U16",  "U32", "U64", "BOOL", "F8_E4M3", "F8_E5M2", "C64"};

/// 0 for a name that the format does not have.
inline std::uint64_t stored_bits(std::string_view name) {
  constexpr std::pair<std::string_view, std::uint64_t> table[] = {
      {"BOOL", 8},        {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"U8", 8},
      {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
      {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
      {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
      {"I64", 64},        {"U64", 64}};
  for (const auto& [known, bits] : table) {
    if (known == name) {
      return bits;
    }
  }
  return 0;
}

}  // namespace detail

namespace io {

/// The free-form text of a safetensors file.
using metadata = std::map<std::string, std::string>;

/// How a packed file holds a tensor. The three sparse forms hold floats or codes; `codes` is one
/// for every element.
enum class stored_form : std::uint8_t { dense, bitmask, two_of_four, csr, codes };

/// The form's name, such as "bitmask" or "2:4".
inline std::string to_string(stored_form form) {
  constexpr const char* names[] = {"dense", "bitmask", "2:4", "csr", "codes"};
  return names[static_cast<std::size_t>(form)];
}

/// A name from a file, made safe to show on one line: control characters and bidirectional marks
/// become as \u001b, and bytes that are not UTF-8 as \xff. "..." stands for all past `most` bytes.
[[nodiscard]] inline std::string printable(std::string_view text,
                                           std::size_t most = std::string_view::npos) {
  return detail::printable(text, most);
}

/// A tensor of any dtype and rank, as safetensors holds it. It does not own its bytes.
struct stored_tensor {
  std::string name = {};
  std::string dtype = {};  ///< The format's name for it, such as "BF16" or "I64".
  std::vector<std::uint64_t> shape = {};
  std::span<const std::byte> bytes = {};  ///< Row-major, at any alignment.

  /// Refers to the memory of a contiguous view on the host.
  static stored_tensor of(std::string name, const any_tensor& view) {
    if (!view.is_contiguous()) {
      detail::fail("tensor ", detail::in_quotes(name),
                   " must be contiguous to be stored, but has strides ", view.strides());
    }
    if (!view.location().is_host()) {
      detail::fail("tensor ", detail::in_quotes(name),
                   " must be on the host to be stored, but is on ", view.location());
    }
    return {std::move(name),
            std::string(detail::stored_names[static_cast<std::size_t>(view.type())]),
            {view.shape().begin(), view.shape().end()},
            {view.data(), static_cast<std::size_t>(view.size() * size_of(view.type()))}};
  }

  /// The number of elements.
  [[nodiscard]] std::int64_t size() const {
    std::uint64_t count = 1;
    for (const std::uint64_t extent : shape) {
      count *= extent;
    }
    return static_cast<std::int64_t>(count);
  }

  /// The dtype, if it is one that a view can have.
  [[nodiscard]] std::optional<storage_type> type() const {
    const auto* const found = std::ranges::find(detail::stored_names, dtype);
    return found != std::end(detail::stored_names)
               ? std::optional(static_cast<storage_type>(found - detail::stored_names))
               : std::nullopt;
  }

  /// The dtype, if it is one that the library computes with.
  [[nodiscard]] std::optional<secateur::dtype> floating_dtype() const {
    const storage_type found = type().value_or(storage_type::boolean);
    return found <= storage_type::float64 ? std::optional(static_cast<secateur::dtype>(found))
                                          : std::nullopt;
  }

  /// Read-only. An error unless it has a `type()` and a rank of at most 8.
  [[nodiscard]] any_tensor tensor() const {
    const std::optional<storage_type> found = type();
    if (!found) {
      detail::fail("tensor ", detail::in_quotes(name), " is ", dtype, ", which no view can have");
    }
    if (shape.size() > max_rank) {
      detail::fail("tensor ", detail::in_quotes(name), " has ", shape.size(),
                   " axes; a view has at most ", max_rank);
    }
    return {host{}, bytes.data(), *found, shape};
  }

  /// The same, and an error unless the dtype is floating.
  [[nodiscard]] any_view<host> view() const {
    if (!floating_dtype()) {
      detail::fail("tensor ", detail::in_quotes(name), " is ", dtype,
                   ", not F16, BF16, F32 or F64");
    }
    return tensor().view();
  }

  /// As "[64, 3, 7, 7]".
  [[nodiscard]] std::string shape_text() const {
    std::string text = "[";
    for (const std::uint64_t extent : shape) {
      text += (text.size() > 1 ? ", " : "") + std::to_string(extent);
    }
    return text + "]";
  }
};

}  // namespace io

namespace detail {

inline bool name_order(const io::stored_tensor& a, const io::stored_tensor& b) {
  return a.name < b.name;
}

inline std::string too_many_axes() {
  return concat(" has more axes than the limit of ", io::max_stored_rank);
}

/// Whether dtype and shape account for exactly `bytes`. `where` starts the message.
inline problem check_stored_size(const io::stored_tensor& tensor, std::uint64_t bytes,
                                 const std::string& where) {
  const auto refuse = [&](const auto&... parts) {
    return refusal(where, ": tensor ", in_quotes(tensor.name), parts...);
  };
  const std::uint64_t element_bits = stored_bits(tensor.dtype);
  if (element_bits == 0) {
    return refuse(" has the unknown dtype ", in_quotes(tensor.dtype));
  }
  if (tensor.shape.size() > io::max_stored_rank) {
    return refuse(too_many_axes());
  }
  std::uint64_t bits =
      std::count(tensor.shape.begin(), tensor.shape.end(), 0U) > 0 ? 0 : element_bits;
  bool fits = true;
  for (const std::uint64_t extent : tensor.shape) {
    fits = fits && (bits == 0 || extent <= std::numeric_limits<std::uint64_t>::max() / bits);
    bits *= extent;
  }
  if (!fits || bits % 8 != 0 || bits / 8 != bytes) {
    return refuse(" has ", bytes, " bytes, which is not the size of ", tensor.dtype, " ",
                  tensor.shape_text());
  }
  return {};
}

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
