#include <doctest/doctest.h>

#include <secateur/cpu/instruction_set.hpp>

// tests/simde/run gives this case a processor that has neither.
TEST_CASE("through SIMDe the suites run the AVX2 and AVX-512 kernels") {
  CHECK(secateur::is_supported(secateur::instruction_set::avx2));
  CHECK(secateur::is_supported(secateur::instruction_set::avx512));
}
