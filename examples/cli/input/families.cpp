#include "input/families.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include <nlohmann/json.hpp>

#include <secateur/io/detail/json/cursor.hpp>
#include <secateur/io/detail/model_folder/bounds.hpp>

namespace cli {
namespace {

constexpr std::size_t max_config_bytes = 8 << 20;
constexpr std::size_t max_config_parts = 64;
constexpr int max_config_depth = 4;

/// The objects of the file, without their arrays. Anything but an object if it cannot be used.
nlohmann::json read_config(const std::filesystem::path& entry) {
  const std::filesystem::path path = entry.parent_path() / "config.json";
  std::error_code missing;
  if (!std::filesystem::is_regular_file(path, missing) ||
      std::filesystem::file_size(path, missing) > max_config_bytes ||
      !secateur::detail::model_bounds(entry).may_read(path.filename())) {
    return {};
  }
  const std::string text = secateur::detail::with_finite_numbers(
      std::string(secateur::detail::mapped_file(path).text()));
  using event = nlohmann::json::parse_event_t;
  const auto keeps = [](int depth, event kind, const nlohmann::json& /*value*/) {
    return kind != event::array_start && depth <= max_config_depth;
  };
  return nlohmann::json::parse(text, keeps, false);
}

std::string model_type_of(const nlohmann::json& config) {
  const auto type = config.find("model_type");
  return type != config.end() && type->is_string() ? type->get<std::string>() : "";
}

}  // namespace

model_families::model_families(const std::filesystem::path& entry) {
  const nlohmann::json config = read_config(entry);
  if (!config.is_object()) {
    return;
  }
  family_ = model_type_of(config);
  std::deque<std::pair<const nlohmann::json*, int>> open{{&config, 0}};
  for (; !open.empty(); open.pop_front()) {
    const auto [object, depth] = open.front();
    for (const auto& item : object->items()) {
      if (!item.value().is_object() || parts_.size() >= max_config_parts) {
        continue;
      }
      open.emplace_back(&item.value(), depth + 1);
      const std::string stem = item.key().substr(0, item.key().rfind("_config"));
      if (std::string family = model_type_of(item.value()); !family.empty() && !stem.empty()) {
        if (stem == "text" || stem == "llm") {
          parts_.push_back({"language_model", family, depth});
        }
        parts_.push_back({stem, std::move(family), depth});
      }
    }
  }
}

std::string_view model_families::of(std::string_view tensor) const {
  // A part's module may lie under one more, such as "model".
  const part* best = nullptr;
  std::size_t start = 0;
  for (int level = 0; level <= max_config_depth && start < tensor.size(); ++level) {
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

}  // namespace cli
