#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/io/detail/json/cursor.hpp"
#include "secateur/io/detail/model_folder/bounds.hpp"
#include "secateur/io/detail/model_folder/names.hpp"

namespace SECATEUR_NAMESPACE::io {

/// The `model_type`s in the config.json beside a model, which `guess_kinds` takes as the family. It
/// has none if there is no such file, or if that is not a configuration of transformers.
class model_families {
 public:
  /// `entry` is the model's file or index.
  explicit model_families(const std::filesystem::path& entry) {
    const std::filesystem::path path = entry.parent_path() / detail::model_config_name;
    std::error_code missing;
    if (!std::filesystem::is_regular_file(path, missing) ||
        std::filesystem::file_size(path, missing) > max_bytes ||
        !detail::model_bounds(entry).may_read(path.filename())) {
      return;
    }
    const std::string text = detail::with_finite_numbers(
        std::string(detail::without_byte_order_mark(detail::mapped_file(path).text())));
    detail::json_cursor json(text);
    found_parts found;
    std::string family = read_object(json, {}, found);
    json.finish();
    if (!json.ok()) {
      return;
    }
    family_ = std::move(family);
    for (const auto& [place, type] : found) {
      const std::string& key = place.second.back();
      const std::string stem = key.substr(0, key.rfind("_config"));
      if (stem == "text" || stem == "llm") {
        parts_.push_back({"language_model", type, place.first});
      }
      if (!stem.empty()) {
        parts_.push_back({stem, type, place.first});
      }
    }
  }

  /// That of the innermost part of the model that holds the tensor, or empty.
  [[nodiscard]] std::string_view of(std::string_view tensor) const {
    // A part's module may lie under one more, such as "model".
    const part* best = nullptr;
    std::size_t start = 0;
    for (int level = 0; level <= max_depth + 1 && start < tensor.size(); ++level) {
      for (const part& one : parts_) {
        if (level >= one.depth && level <= one.depth + 1 &&
            (best == nullptr || one.depth > best->depth) &&
            tensor.substr(start).starts_with(one.stem)) {
          best = &one;
        }
      }
      start = std::min(tensor.find('.', start), tensor.size()) + 1;
    }
    return best != nullptr ? best->family : family_;
  }

 private:
  static constexpr std::size_t max_bytes = 8 << 20;
  static constexpr std::size_t max_parts = 64;
  static constexpr int max_depth = 3;

  /// A nested configuration, such as "decoder" or "text_config".
  struct part {
    std::string stem;  ///< What the name of its module starts with.
    std::string family;
    int depth = 0;
  };

  /// Families by their depth and the keys that lead to them.
  using found_parts = std::map<std::pair<int, std::vector<std::string>>, std::string>;

  /// Returns the object's own family.
  static std::string read_object(detail::json_cursor& json, const std::vector<std::string>& keys,
                                 found_parts& found) {
    const auto depth = static_cast<int>(keys.size());
    std::string family;
    json.members([&](const std::string& key) {
      const detail::json_kind kind = json.peek();
      if (kind == detail::json_kind::text && key == "model_type") {
        family = json.text();
      } else if (kind == detail::json_kind::object && depth < max_depth) {
        std::vector<std::string> inner = keys;
        inner.push_back(key);
        if (std::string type = read_object(json, inner, found); !type.empty()) {
          found[{depth, std::move(inner)}] = std::move(type);
        }
        if (found.size() > max_parts) {
          found.erase(std::prev(found.end()));
        }
      } else {
        json.skip();
      }
    });
    return family;
  }

  std::string family_;
  std::vector<part> parts_;
};

}  // namespace SECATEUR_NAMESPACE::io
