find_package(doctest REQUIRED)

add_library(test_support OBJECT support/main.cpp support/tensor.cpp)
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_support PUBLIC secateur::secateur doctest::doctest)

function(add_suite name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_suite(conformance
  conformance/problem.cpp conformance/accumulator.cpp conformance/masks.cpp conformance/oracle.cpp
  conformance/selection.cpp)
add_suite(unit unit/executor.cpp unit/numbers.cpp unit/pruning.cpp unit/views.cpp)
