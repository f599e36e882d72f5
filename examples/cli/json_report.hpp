#pragma once

#include <cstddef>
#include <deque>
#include <ostream>
#include <string>

#include <nlohmann/json.hpp>

namespace cli {

/// The "tensors" of a JSON report. They are kept as text, which is a fifth of the room of objects.
class json_rows {
 public:
  void push_back(const nlohmann::ordered_json& entry) {
    rows_.push_back(text_of(entry));
    rows_.back().shrink_to_fit();
  }
  [[nodiscard]] std::size_t size() const { return rows_.size(); }

  /// Prints an object of these and then the members of `rest`, which has some.
  void print(std::ostream& out, const nlohmann::ordered_json& rest) const {
    out << "{\n  \"tensors\": [";
    std::string indented;
    for (const std::string& row : rows_) {
      indented = &row == &rows_.front() ? "\n    " : ",\n    ";
      for (const char character : row) {
        indented.append(1, character).append(character == '\n' ? 4 : 0, ' ');
      }
      out << indented;
    }
    out << (rows_.empty() ? "]," : "\n  ],") << text_of(rest).substr(1) << '\n';
  }

 private:
  static std::string text_of(const nlohmann::ordered_json& value) {
    return value.dump(2, ' ', true, nlohmann::json::error_handler_t::replace);
  }

  std::deque<std::string> rows_;
};

}  // namespace cli
