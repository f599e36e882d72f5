#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdio>

#include <secateur/gpu/runtime.cuh>

int main(int argc, char** argv) {
  try {
    secateur::detail::require_gpu({});
  } catch (const secateur::error& failure) {
    std::printf("skipped: %s\n", failure.what());
    return 77;
  }
  return doctest::Context(argc, argv).run();
}
