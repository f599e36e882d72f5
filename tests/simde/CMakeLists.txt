# Every program of this build finds these headers first: an <immintrin.h> made of SIMDe, a <cpuid.h>
# that claims every feature, and copies of the library's */simd/*.hpp that any x86-64 can run.
set(copies ${CMAKE_CURRENT_BINARY_DIR}/include)
target_include_directories(secateur BEFORE INTERFACE
  $<BUILD_INTERFACE:${copies}> $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_options(secateur INTERFACE -Wno-psabi)

file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
  ${PROJECT_SOURCE_DIR}/include/secateur/*/simd/*.hpp)
foreach(header ${headers})
  set(original ${PROJECT_SOURCE_DIR}/include/${header})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} text)
  # No function has a target, so the compiler itself uses nothing beyond SSE2.
  string(REGEX REPLACE [[gnu::target\("[^"]*"\)]] maybe_unused text "${text}")
  # What each asm statement computes. One that is not here fails to compile, or fails tests/simde/run.
  string(REGEX REPLACE [[asm\("" : "\+[xv]"[^;]*]] "" text "${text}")
  string(REGEX REPLACE [[asm\("popcnt[^;]*]] "offset = __builtin_popcountll(offset)" text "${text}")
  string(REGEX REPLACE [[asm\("vexpandps[^;]*]] "out = _mm512_maskz_expand_ps(bits, out)" text "${text}")
  string(REGEX REPLACE [[asm\("vcvtph2ps[^;]*]] "wide = stand_in::from_halves(narrow)" text "${text}")
  file(CONFIGURE OUTPUT ${copies}/${header} @ONLY
    CONTENT "#include <lanes.hpp>\n#line 1 \"@original@\"\n@text@")
endforeach()

target_sources(conformance PRIVATE claims.cpp)
