#pragma once

#include <secateur/io/file_batch.hpp>

namespace cli {

/// Hands Ctrl-C, SIGTERM and SIGHUP to a thread that cancels the output and ends the process,
/// whatever the other threads are doing. Call it before any of those starts.
void stop_on_signals();

/// The batch that a signal cancels. There is one at a time.
class output_batch : public secateur::io::file_batch {
 public:
  output_batch();
  output_batch(const output_batch&) = delete;
  output_batch& operator=(const output_batch&) = delete;
  ~output_batch();
};

}  // namespace cli
