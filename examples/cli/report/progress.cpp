#include "report/progress.hpp"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <string>

#include "report/text.hpp"

namespace cli {

progress::progress(std::size_t total_bytes)
    : total_(std::max<std::size_t>(total_bytes, 1)), on_terminal_(::isatty(STDERR_FILENO) != 0) {}

void progress::advance(std::size_t bytes, std::string_view doing) {
  done_ = std::min(total_, done_ + bytes);
  const auto now = std::chrono::steady_clock::now();
  if (!on_terminal_ || now < next_draw_) {
    return;
  }
  next_draw_ = now + std::chrono::milliseconds(50);
  constexpr std::size_t width = 30;
  const std::size_t filled = done_ * width / total_;
  // Wrapping is off while the line is drawn, so a long name cannot spill onto the next.
  std::cerr << "\r\033[?7l[" + std::string(filled, '#') + std::string(width - filled, '.') + "] " +
                   std::to_string(done_ * 100 / total_) + "% " + printable(doing) +
                   "\033[K\033[?7h";
  shown_ = true;
}

void progress::clear() {
  if (shown_) {
    std::cerr << "\r\033[K";
    shown_ = false;
  }
}

}  // namespace cli
