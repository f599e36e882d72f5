#include "signals.hpp"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <string_view>

namespace cli {
namespace {

// None of these has a destructor to run, so the thread may use them while the process exits.
sigset_t stopping_signals;
pthread_mutex_t output_lock = PTHREAD_MUTEX_INITIALIZER;
output_batch* current_output = nullptr;
bool has_had_output = false;
bool has_written = false;

/// Standard error may be a pipe that nobody reads.
void say_without_waiting(std::string_view text) {
  pollfd ready{STDERR_FILENO, POLLOUT, 0};
  if (::poll(&ready, 1, 100) == 1 && ready.revents == POLLOUT) {
    [[maybe_unused]] const ssize_t ignored = ::write(STDERR_FILENO, text.data(), text.size());
  }
}

/// The last process to hold a removed file waits while the disk frees it, which for thousands of
/// files or a huge one takes seconds. A child that does nothing but outlive us takes that on.
void leave_files_to_a_child() {
  int ends[2];
  if (::pipe(ends) == 0 && ::fork() == 0) {
    for (const int number : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO, ends[1]}) {
      ::close(number);
    }
    pollfd parent_is_gone{ends[0], POLLIN, 0};
    ::poll(&parent_is_gone, 1, -1);
    ::_exit(0);
  }
}

void* await_signal(void* /*unused*/) {
  int number = 0;
  while (::sigwait(&stopping_signals, &number) != 0) {
  }
  // It stays locked. A thread that finds its batch cancelled then gets no further than the batch's
  // destructor, and reports no error.
  ::pthread_mutex_lock(&output_lock);
  const bool is_written = current_output != nullptr ? !current_output->cancel() : has_written;
  if (::isatty(STDERR_FILENO) != 0) {
    say_without_waiting("\r\033[K");  // the progress bar
  }
  say_without_waiting(is_written ? "secateur: interrupted after the output was written whole\n"
                                 : "secateur: interrupted; nothing was written\n");
  if (has_had_output) {
    leave_files_to_a_child();
  }
  ::pthread_sigmask(SIG_UNBLOCK, &stopping_signals, nullptr);
  std::raise(number);
  ::_exit(128 + number);  // as the first process of a container, which such signals do not end
}

}  // namespace

void stop_on_signals() {
  sigemptyset(&stopping_signals);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction now{};
    if (::sigaction(number, nullptr, &now) == 0 && now.sa_handler != SIG_IGN) {  // as under nohup
      sigaddset(&stopping_signals, number);
    }
  }
  ::pthread_sigmask(SIG_BLOCK, &stopping_signals, nullptr);
  if (pthread_t thread{}; ::pthread_create(&thread, nullptr, await_signal, nullptr) == 0) {
    ::pthread_detach(thread);
  } else {
    // A signal then ends the process at once, and the next run clears up.
    ::pthread_sigmask(SIG_UNBLOCK, &stopping_signals, nullptr);
  }
}

output_batch::output_batch() {
  ::pthread_mutex_lock(&output_lock);
  current_output = this;
  has_had_output = true;
  ::pthread_mutex_unlock(&output_lock);
}

output_batch::~output_batch() {
  ::pthread_mutex_lock(&output_lock);
  has_written = !cancel();
  current_output = nullptr;
  ::pthread_mutex_unlock(&output_lock);
}

}  // namespace cli
