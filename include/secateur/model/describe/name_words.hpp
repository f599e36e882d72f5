#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "secateur/model/describe/tensor_name.hpp"

// Takes the names of tensors apart.

namespace SECATEUR_NAMESPACE::detail {

using name_list = std::initializer_list<std::string_view>;

inline bool is_one_of(std::string_view text, name_list names) {
  return std::find(names.begin(), names.end(), text) != names.end();
}

inline bool starts_with_any(std::string_view text, name_list starts) {
  return std::any_of(starts.begin(), starts.end(), [&](auto one) { return text.starts_with(one); });
}

inline bool ends_with_any(std::string_view name, name_list endings) {
  return std::any_of(endings.begin(), endings.end(),
                     [&](auto parts) { return ends_with_parts(name, parts); });
}

/// The runs of letters in a name, in lower case. One in camel case also gives its parts.
class name_words {
 public:
  explicit name_words(std::string_view text) {
    const auto is_capital = [](char c) { return c >= 'A' && c <= 'Z'; };
    const auto is_small = [](char c) { return c >= 'a' && c <= 'z'; };
    std::size_t run = 0;
    for (std::size_t i = 0; i < text.size(); ++i) {
      if (!is_capital(text[i]) && !is_small(text[i])) {
        continue;
      }
      const bool starts_run = i == 0 || (!is_capital(text[i - 1]) && !is_small(text[i - 1]));
      if (starts_run) {
        run = words_.size();
        words_.emplace_back();
      } else if (is_capital(text[i]) && is_small(text[i - 1])) {
        words_.emplace_back();
      }
      const auto lower = static_cast<char>(text[i] | ' ');
      words_[run] += lower;
      if (run + 1 < words_.size()) {
        words_.back() += lower;
      }
    }
  }

  [[nodiscard]] bool has(name_list names) const {
    return std::any_of(words_.begin(), words_.end(),
                       [&](const std::string& word) { return is_one_of(word, names); });
  }
  [[nodiscard]] bool end_in(name_list names) const {
    return !words_.empty() && is_one_of(words_.back(), names);
  }

 private:
  std::vector<std::string> words_;
};

/// The number of a part such as "3".
inline std::optional<int> index_in(std::string_view part) {
  std::uint16_t index = 0;
  const auto [end, fault] = std::from_chars(part.data(), part.data() + part.size(), index);
  return fault == std::errc{} && end == part.data() + part.size() ? std::optional<int>(index)
                                                                  : std::nullopt;
}

/// A module's name without the parts that PEFT adds at its end.
inline std::string_view outside_adapters(std::string_view module) {
  if (last_part(parent_of(module)) == "modules_to_save") {
    return parent_of(parent_of(module));
  }
  while (ends_with_any(module, {"base_layer", "original_module"})) {
    module = parent_of(module);
  }
  return module;
}

/// A name without those that wrappers of the whole model put before it.
inline std::string_view inside_wrappers(std::string_view name) {
  for (std::size_t before = 0; before != name.size();) {
    before = name.size();
    for (const std::string_view wrapper :
         {"module.", "_orig_mod.", "_fsdp_wrapped_module.", "base_model.model."}) {
      name.remove_prefix(name.starts_with(wrapper) ? wrapper.size() : 0);
    }
  }
  return name;
}

}  // namespace SECATEUR_NAMESPACE::detail
