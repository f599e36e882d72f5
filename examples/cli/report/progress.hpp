#pragma once

#include <chrono>
#include <cstddef>
#include <string_view>

namespace cli {

/// Draws a bar on standard error if that is a terminal.
class progress {
 public:
  explicit progress(std::size_t total_bytes);
  progress(const progress&) = delete;
  progress& operator=(const progress&) = delete;
  ~progress() { clear(); }

  void advance(std::size_t bytes, std::string_view doing);
  void clear();

 private:
  std::size_t total_;
  std::size_t done_ = 0;
  bool on_terminal_;
  bool shown_ = false;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace cli
