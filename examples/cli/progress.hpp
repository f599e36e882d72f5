#pragma once

#include <chrono>
#include <cstddef>
#include <stdexcept>
#include <string_view>

namespace cli {

struct interrupted : std::runtime_error {
  explicit interrupted(int number)
      : std::runtime_error("interrupted; nothing was written"), signal(number) {}

  int signal;
};

/// Draws a bar on standard error if that is a terminal. It also turns a first Ctrl-C into an
/// `interrupted` exception from the next `advance`, so that staged files are cleared away.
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
