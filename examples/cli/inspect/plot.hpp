#pragma once

#include <string>
#include <vector>

namespace cli {

struct bar {
  std::string label;
  double share;
};

/// An SVG page with one horizontal bar for each entry, on a scale from 0 to 100%.
std::string draw_bars(const std::string& title, const std::vector<bar>& bars);

}  // namespace cli
