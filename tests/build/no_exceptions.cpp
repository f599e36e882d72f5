// Built with -fno-exceptions -fno-rtti: a call works, and misuse reaches the host's handler.

#include <cstdio>
#include <cstdlib>

[[noreturn]] void on_error(const char* message) {
  std::printf("handled %s\n", message);
  std::fflush(stdout);
  std::_Exit(0);
}

#define SECATEUR_ERROR_HANDLER on_error
#include <secateur/secateur.hpp>

int main() {
  namespace sec = secateur;
  sec::cpu ex;
  const float values[] = {3, 1, 2};
  const sec::level by{sec::tensor_view{values, {3}}};
  const sec::mask bits = sec::allocate(ex, by, sec::prune_count{1});
  static_cast<void>(sec::allocate(ex, by, sec::prune_count{2 * sec::count_kept(ex, bits)}));
  return 1;
}
