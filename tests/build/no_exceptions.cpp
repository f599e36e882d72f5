// Built with -fno-exceptions -fno-rtti: a call works, a bad packed file gives its error back, and
// misuse reaches the host's handler.

#include <cstdio>
#include <cstdlib>
#include <random>

[[noreturn]] void on_error(const char* message) {
  std::printf("handled %s\n", message);
  std::fflush(stdout);
  std::_Exit(0);
}

#define SECATEUR_ERROR_HANDLER on_error
#include <secateur/io/packed_file.hpp>
#include <secateur/secateur.hpp>

namespace sec = secateur;

/// An error that is raised ends the program with a message that the test does not expect.
bool survives_bad_files() {
  using sec::io::packed_file;
  const auto data = std::filesystem::path(__FILE__).parent_path() / "../data";
  const auto sound = packed_file::try_open(data / "packed_v1.safetensors");
  if (!sound || packed_file::try_open(data / "missing") || packed_file::try_open(data)) {
    return false;
  }
  const auto bytes = sound->safetensors().bytes();
  std::mt19937 source(1);
  int refused = 0;
  for (int round = 0; round < 400; ++round) {
    std::string content(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    // A digit for a digit leaves the JSON whole, and so reaches the later checks.
    char& victim = content[source() % content.size()];
    victim = static_cast<char>(victim >= '0' && victim <= '9' ? '0' + source() % 10 : source());
    refused += packed_file::try_from_bytes(content) ? 0 : 1;
  }
  return refused > 200;
}

int main() {
  if (!survives_bad_files()) {
    return 1;
  }
  sec::cpu ex;
  const float values[] = {3, 1, 2};
  const sec::level by{sec::tensor_view{values, {3}}};
  const sec::mask bits = sec::allocate(ex, by, sec::prune_count{1});
  static_cast<void>(sec::allocate(ex, by, sec::prune_count{2 * sec::count_kept(ex, bits)}));
  return 1;
}
