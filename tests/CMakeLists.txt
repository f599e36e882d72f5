find_package(doctest REQUIRED)

option(SECATEUR_TEST_SIMDE "Build the kernels of x86-64 on SIMDe, without their instructions" OFF)

# Kernels and oracles are optimised in any build; the rest builds faster without.
set(long_running $<IF:$<OR:$<CONFIG:Debug>,$<BOOL:${SECATEUR_TEST_SIMDE}>>,-O1,-O2>)
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_FLAGS_DEBUG MATCHES -fsanitize)
  # These checks are slow to compile and to run, and ASan reports most of what they would.
  list(APPEND long_running -fno-sanitize=null,object-size,vptr -fno-unroll-loops)
endif()

file(GLOB kernel_parts ${PROJECT_SOURCE_DIR}/include/secateur/compiled/src/*.c*)
list(FILTER kernel_parts INCLUDE REGEX "_(layers|pruning|quantization)[.]")
set(host_kernel_parts ${kernel_parts})
list(FILTER host_kernel_parts INCLUDE REGEX "[.]cpp$")
set_source_files_properties(${host_kernel_parts} TARGET_DIRECTORY secateur_compiled
  PROPERTIES COMPILE_OPTIONS "${long_running}")

add_library(test_support OBJECT support/main.cpp support/tensor.cpp)
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_compile_options(test_support PRIVATE ${long_running})
target_link_libraries(test_support PUBLIC secateur::compiled doctest::doctest)

# Sets a variable to the files that some patterns match, less any after EXCEPT.
function(find_cases variable)
  cmake_parse_arguments(arg "" "" EXCEPT ${ARGN})
  file(GLOB found CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${arg_UNPARSED_ARGUMENTS})
  list(REMOVE_ITEM found ${arg_EXCEPT})
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# What plain tests/run builds. Tests that need more are labelled slow.
add_custom_target(suites)
# Takes sources, and after SLOW a pattern for the cases that are a test of their own.
function(add_suite name)
  cmake_parse_arguments(arg "" SLOW "" ${ARGN})
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  add_dependencies(suites ${name})
  target_link_libraries(${name} PRIVATE test_support)
  if(arg_SLOW)
    add_test(NAME ${name} COMMAND ${name} "--test-case-exclude=${arg_SLOW}")
    add_test(NAME ${name}_slow COMMAND ${name} "--test-case=${arg_SLOW}")
    set_tests_properties(${name}_slow PROPERTIES LABELS slow)
  else()
    add_test(NAME ${name} COMMAND ${name})
  endif()
endfunction()

set(oracles conformance/oracle.cpp conformance/quant_oracle.cpp)
find_cases(conformance_cases conformance/*.cpp EXCEPT ${oracles})

add_suite(conformance ${conformance_cases} ${oracles} SLOW "large tensors*")
set_source_files_properties(${oracles} PROPERTIES COMPILE_OPTIONS "${long_running}")
add_suite(prepared prepared/layers.cpp)
if(SECATEUR_TEST_SIMDE)
  add_subdirectory(simde)
endif()
find_cases(unit_cases unit/*.cpp)
add_suite(unit ${unit_cases})

find_package(nlohmann_json 3.11 REQUIRED)
find_cases(io_cases io/*.cpp)
add_suite(io ${io_cases})
target_link_libraries(io PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(io PRIVATE SECATEUR_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

set(host_cases model/checkpoints.cpp model/failures.cpp model/recipes.cpp)
find_cases(model_cases model/*.cpp EXCEPT ${host_cases} model/on_mpi.cpp model/on_threads.cpp)
add_library(model_suite OBJECT ${model_cases} ${host_cases})
target_link_libraries(model_suite PUBLIC test_support nlohmann_json::nlohmann_json)
target_compile_definitions(model_suite PRIVATE SECATEUR_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
add_suite(model model/on_threads.cpp)
target_link_libraries(model PRIVATE model_suite)

# The same cases in real processes, for tests/run all.
option(SECATEUR_TEST_MPI "Also build the tests of ranks for MPI" OFF)
if(SECATEUR_TEST_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  add_executable(model_mpi model/on_mpi.cpp support/tensor.cpp)
  target_link_libraries(model_mpi PRIVATE model_suite MPI::MPI_CXX)
endif()

if(TARGET secateur_cli)
  find_cases(cli_cases cli/*.cpp EXCEPT cli/device.cpp)
  add_suite(cli ${cli_cases})
  add_dependencies(cli secateur_cli)
  target_link_libraries(cli PRIVATE nlohmann_json::nlohmann_json)
  target_compile_definitions(cli PRIVATE SECATEUR_BIN="$<TARGET_FILE_DIR:secateur_cli>"
    SECATEUR_HAS_CUDA=$<BOOL:${SECATEUR_ENABLE_CUDA}>
    SECATEUR_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

  add_test(NAME own_criterion COMMAND own_criterion)

  add_subdirectory(../examples/engine engine)
  add_test(NAME engine COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/engine/check.py
    $<TARGET_FILE:engine> $<TARGET_FILE:secateur_cli>)
  if(SECATEUR_BUILD_COMPILED AND NOT CMAKE_CXX_FLAGS_DEBUG MATCHES -fsanitize)
    add_test(NAME from_c COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/c/run ${PROJECT_BINARY_DIR})
    set_tests_properties(from_c PROPERTIES LABELS "scripts;slow")
  endif()
  set_tests_properties(own_criterion engine PROPERTIES LABELS slow)
endif()

# tests/peers loads this from Python.
add_library(bridge MODULE EXCLUDE_FROM_ALL peers/bridge.cpp)
target_link_libraries(bridge PRIVATE secateur::compiled)

add_executable(no_exceptions build/no_exceptions.cpp)
target_link_libraries(no_exceptions PRIVATE secateur::secateur)
target_compile_options(no_exceptions PRIVATE -fno-exceptions -fno-rtti)
add_test(NAME no_exceptions COMMAND no_exceptions)
set_tests_properties(no_exceptions PROPERTIES LABELS slow
  PASS_REGULAR_EXPRESSION "handled secateur: prune_count.4.: the tensor has only 3 units")

# For clang-tidy. tests/build/consumers builds it as a user would.
add_subdirectory(../examples/benchmark_kernel benchmark_kernel EXCLUDE_FROM_ALL)

if(NOT CMAKE_CROSSCOMPILING)
  foreach(script consumers docs errors first_users headers)
    add_test(NAME ${script} COMMAND
      ${CMAKE_CURRENT_SOURCE_DIR}/build/${script} ${PROJECT_SOURCE_DIR} ${CMAKE_CXX_COMPILER})
  endforeach()
  set_tests_properties(first_users headers PROPERTIES LABELS scripts)
  set_tests_properties(consumers docs errors PROPERTIES LABELS "scripts;slow")
endif()

option(SECATEUR_EMULATE_GPU "Run the GPU's tests on an emulator (needs -fsanitize=address)" OFF)
if(SECATEUR_EMULATE_GPU OR SECATEUR_ENABLE_CUDA)
  add_subdirectory(gpu)
endif()

add_subdirectory(reconstruct)
