#include "inspect/plot.hpp"

#include <algorithm>
#include <sstream>

#include "report/text.hpp"

namespace cli {
namespace {

std::string xml_text(const std::string& text) {
  std::string result;
  for (const char letter : printable(text)) {
    result += letter == '<'   ? "&lt;"
              : letter == '>' ? "&gt;"
              : letter == '&' ? "&amp;"
                              : std::string(1, letter);
  }
  return result;
}

}  // namespace

std::string draw_bars(const std::string& title, const std::vector<bar>& bars) {
  constexpr double letter = 7.3;  // the width of 12 px monospace
  constexpr double row = 18;
  constexpr double top = 60;
  constexpr double full = 480;
  std::size_t longest = 0;
  for (const bar& one : bars) {
    longest = std::max(longest, display_width(printable(one.label)));
  }
  const double left = 24 + letter * static_cast<double>(std::min<std::size_t>(longest, 120));
  const double bottom = top + row * static_cast<double>(bars.size());
  const double width =
      std::max(left + full + 70, 32 + letter * static_cast<double>(display_width(title)));

  std::ostringstream svg;
  svg.precision(9);
  const auto text = [&](double x, double y, const char* anchor, const std::string& content) {
    svg << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "'>"
        << xml_text(content) << "</text>\n";
  };
  const auto box = [&](double x, double y, double w, double h, const char* colour) {
    svg << "<rect x='" << x << "' y='" << y << "' width='" << w << "' height='" << h << "' fill='"
        << colour << "'/>\n";
  };
  svg << "<svg xmlns='http://www.w3.org/2000/svg' width='" << width << "' height='" << bottom + 16
      << "' font-family='monospace' font-size='12' fill='#222'>\n";
  box(0, 0, width, bottom + 16, "white");
  text(16, 24, "start", title);
  for (int tick = 0; tick <= 100; tick += 25) {
    box(left + full * tick / 100, top - 4, 1, bottom - top + 4, "#ddd");
    text(left + full * tick / 100, top - 10, "middle", std::to_string(tick) + "%");
  }
  double y = top;
  for (const bar& one : bars) {
    text(left - 8, y + 13, "end", one.label);
    box(left, y + 2, full * one.share, row - 4, "#3a7d44");
    text(left + full * one.share + 6, y + 13, "start", percent(one.share));
    y += row;
  }
  svg << "</svg>\n";
  return svg.str();
}

}  // namespace cli
