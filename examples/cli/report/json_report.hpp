#pragma once

#include <cstddef>
#include <deque>
#include <ostream>
#include <string>

#include <nlohmann/json.hpp>

namespace cli {

inline std::string report_text(const nlohmann::ordered_json& value) {
  return value.dump(2, ' ', true, nlohmann::json::error_handler_t::replace);
}

/// Prints an object of "tensors" and then the members of `rest`, which has some. `text_of(i)` gives
/// the `report_text` of each tensor in turn.
template <class Text>
void print_json(std::ostream& out, std::size_t count, const Text& text_of,
                const nlohmann::ordered_json& rest) {
  out << "{\n  \"tensors\": [";
  std::string indented;
  for (std::size_t i = 0; i < count; ++i) {
    indented = i == 0 ? "\n    " : ",\n    ";
    for (const char character : text_of(i)) {
      indented += character;
      if (character == '\n') {
        indented += "    ";
      }
    }
    out << indented;
  }
  out << (count == 0 ? "]," : "\n  ],") << report_text(rest).substr(1) << '\n';
}

/// The "tensors" of a report that is printed later. As text they take far less room than objects.
class json_rows {
 public:
  void push_back(const nlohmann::ordered_json& entry) {
    rows_.emplace_back(report_text(entry)).shrink_to_fit();
  }
  [[nodiscard]] std::size_t size() const { return rows_.size(); }

  void print(std::ostream& out, const nlohmann::ordered_json& rest) const {
    print_json(out, size(), [this](std::size_t i) { return rows_[i]; }, rest);
  }

 private:
  std::deque<std::string> rows_;
};

}  // namespace cli
