#include "report/text.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace cli {

std::string named(const std::string& tensor) { return "tensor \"" + tensor + '"'; }

std::size_t display_width(std::string_view text) {
  return static_cast<std::size_t>(
      std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xc0) != 0x80; }));
}

std::string percent(double share) {
  if (std::isnan(share)) {
    return "-";
  }
  if (share > 0 && share < 0.0005) {
    return "<0.1%";
  }
  if (share < 1 && share >= 0.9995) {
    return ">99.9%";
  }
  char text[32];
  std::snprintf(text, sizeof text, "%.1f%%", 100 * share);
  return text;
}

std::string grouped(std::int64_t count) {
  std::string digits = std::to_string(count);
  for (std::size_t end = digits.size(); end > 3; end -= 3) {
    digits.insert(end - 3, 1, ',');
  }
  return digits;
}

std::string counted(std::int64_t count, const std::string& noun) {
  return grouped(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string listed(const std::vector<std::string>& names) {
  const std::size_t shown = names.size() > 9 ? 8 : names.size();
  std::string text;
  for (std::size_t i = 0; i < shown; ++i) {
    text += (i == 0 ? "" : i + 1 == names.size() ? " and " : ", ") + names[i];
  }
  const auto more = static_cast<std::int64_t>(names.size() - shown);
  return more == 0 ? text : text + " and " + grouped(more) + " more";
}

void print(std::ostream& out, const table& rows, std::size_t text_columns) {
  print(out, rows.size(), [&](std::size_t i) { return rows[i]; }, text_columns, 0);
}

void print(std::ostream& out, std::size_t count,
           const std::function<std::vector<std::string>(std::size_t)>& row_at,
           std::size_t text_columns, std::size_t trailing) {
  std::vector<std::size_t> widths(row_at(0).size());
  for (std::size_t i = 0; i < count; ++i) {
    const std::vector<std::string> row = row_at(i);
    for (std::size_t column = 0; column < row.size(); ++column) {
      // One absurd name should not push every other line off the screen.
      widths[column] = std::max(widths[column],
                                std::min<std::size_t>(display_width(printable(row[column])), 100));
    }
  }
  for (std::size_t i = 0; i < count; ++i) {
    const std::vector<std::string> row = row_at(i);
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string cell = printable(row[column]);
      const std::string padding(widths[column] - std::min(widths[column], display_width(cell)),
                                ' ');
      const bool left = column < text_columns || column + trailing >= widths.size();
      line.append(column > 0 ? "  " : "").append(left ? cell + padding : padding + cell);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    out << line << '\n';
  }
}

}  // namespace cli
