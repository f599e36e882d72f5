#include <csignal>
#include <exception>
#include <iostream>
#include <new>

#include <secateur/core/error.hpp>

#include "commands.hpp"
#include "report/text.hpp"
#include "signals.hpp"

namespace {

int report(std::string_view cause, int status) {
  std::cerr << "secateur: " << cli::printable(cause) << '\n';
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  // A limit on file size then fails a write, as a full disk does, and the output is cleared away.
  std::signal(SIGXFSZ, SIG_IGN);
  cli::stop_on_signals();
  try {
    std::visit(
        []<class Options>(const Options& options) {
          if constexpr (!std::is_same_v<Options, std::monostate>) {
            cli::run(options);
          }
        },
        cli::parse_arguments(argc, argv));
    return std::cout.flush() ? 0 : report("cannot write the report to standard output", 1);
  } catch (const cli::usage_error& failure) {
    return report(failure.what(), 2);
  } catch (const secateur::error& failure) {
    return report(failure.cause(), 1);
  } catch (const std::bad_alloc&) {
    return report("out of memory", 1);
  } catch (const std::exception& failure) {
    return report(failure.what(), 1);
  }
}
