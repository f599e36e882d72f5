cmake_minimum_required(VERSION 3.25)
set(outer_version "${CMAKE_PROJECT_VERSION}")
project(secateur VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "Pruning and fake quantization of neural networks at the speed of memory")
# CMake gives a parent that states no version ours, and CPack would put it on the parent's packages.
if(NOT PROJECT_IS_TOP_LEVEL AND outer_version STREQUAL "")
  foreach(part "" _MAJOR _MINOR _PATCH _TWEAK)
    unset(CMAKE_PROJECT_VERSION${part} CACHE)
  endforeach()
endif()

option(SECATEUR_BUILD_TESTS "Build the tests (needs doctest and nlohmann/json)" OFF)
option(SECATEUR_BUILD_BENCH "Build the benchmarks (the GPU's need Google Benchmark)" OFF)
option(SECATEUR_BUILD_EXAMPLES "Build the secateur command (needs CLI11 and nlohmann/json)" OFF)
option(SECATEUR_BUILD_COMPILED "Build secateur::compiled, which is shared under BUILD_SHARED_LIBS" OFF)
option(SECATEUR_ENABLE_CUDA "Build the CUDA sources among those (needs nvcc)" OFF)
option(SECATEUR_INSTALL "Install the headers and the CMake package" ${PROJECT_IS_TOP_LEVEL})

find_package(Threads REQUIRED)

add_library(secateur INTERFACE)
add_library(secateur::secateur ALIAS secateur)
target_compile_features(secateur INTERFACE cxx_std_20)
target_link_libraries(secateur INTERFACE Threads::Threads)
target_include_directories(secateur INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

# For targets with .cu files. It depends on the user's CMake, so the installed package runs it too.
set(define_cuda_target [[
if(NOT TARGET secateur::cuda)
  add_library(secateur::cuda INTERFACE IMPORTED GLOBAL)
  target_link_libraries(secateur::cuda INTERFACE secateur::secateur)
  if(CMAKE_VERSION VERSION_LESS 3.25.2) # does not know that nvcc has C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  else()
    target_compile_features(secateur::cuda INTERFACE cuda_std_20)
  endif()
endif()
]])
cmake_language(EVAL CODE "${define_cuda_target}")

if(SECATEUR_ENABLE_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 90)
  endif()
  enable_language(CUDA)
endif()

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# Unless it is asked for, it is built only for a target that links it, and is not installed.
file(GLOB compiled_sources include/secateur/compiled/src/*.cpp)
add_library(secateur_compiled ${compiled_sources})
add_library(secateur::compiled ALIAS secateur_compiled)
target_link_libraries(secateur_compiled PUBLIC secateur)
target_compile_definitions(secateur_compiled PUBLIC SECATEUR_COMPILED)
# It needs exceptions inside, whatever a parent has chosen. Neither link-time optimisation nor UBSan
# may see that the types on the two sides of its boundary differ in name.
target_compile_options(secateur_compiled PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-fexceptions -fno-lto -fno-sanitize=vptr>
  $<$<COMPILE_LANG_AND_ID:CXX,Clang,AppleClang>:-fno-sanitize=function>)
set_target_properties(secateur_compiled PROPERTIES
  EXPORT_NAME compiled EXCLUDE_FROM_ALL $<NOT:$<BOOL:${SECATEUR_BUILD_COMPILED}>>
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden
  UNITY_BUILD OFF INTERPROCEDURAL_OPTIMIZATION OFF)
if(SECATEUR_ENABLE_CUDA)
  file(GLOB compiled_sources include/secateur/compiled/src/*.cu)
  target_sources(secateur_compiled PRIVATE ${compiled_sources})
  target_compile_definitions(secateur_compiled PUBLIC SECATEUR_COMPILED_CUDA)
  target_link_libraries(secateur_compiled PRIVATE $<BUILD_INTERFACE:secateur::cuda>)
endif()

# GNUInstallDirs writes to the cache, which a parent project shares.
if(SECATEUR_INSTALL)
  include(CMakePackageConfigHelpers)
  include(GNUInstallDirs)
  set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/secateur)
  target_include_directories(secateur INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  install(DIRECTORY include/secateur TYPE INCLUDE)
  if(PROJECT_IS_TOP_LEVEL)
    install(FILES LICENSE TYPE DOC)
  else()
    install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/secateur)
  endif()
  install(TARGETS secateur EXPORT secateur-targets)
  set(any_architecture ARCH_INDEPENDENT)
  if(SECATEUR_BUILD_COMPILED)
    install(TARGETS secateur_compiled EXPORT secateur-targets)
    set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/secateur)
    set(any_architecture)
    # For programs in C, whose compilers do not link the C++ runtime. It holds wherever it is moved.
    set(pc_dir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
    file(RELATIVE_PATH to_include ${pc_dir} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
    set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
    list(FILTER runtime INCLUDE REGEX "^(.*c[+][+].*|m)$")
    list(TRANSFORM runtime PREPEND -l)
    list(JOIN runtime " " runtime)
    file(CONFIGURE OUTPUT secateur.pc @ONLY CONTENT [[
Name: secateur
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${pcfiledir}/@to_include@
Libs: -L${pcfiledir}/.. -lsecateur_compiled @runtime@ -pthread
]])
    install(FILES ${PROJECT_BINARY_DIR}/secateur.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
  endif()
  install(EXPORT secateur-targets NAMESPACE secateur:: DESTINATION ${package_dir})
  file(CONFIGURE OUTPUT secateur-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/secateur-targets.cmake)
@define_cuda_target@]])
  write_basic_package_version_file(secateur-config-version.cmake
    COMPATIBILITY SameMajorVersion ${any_architecture})
  install(FILES ${PROJECT_BINARY_DIR}/secateur-config.cmake
                ${PROJECT_BINARY_DIR}/secateur-config-version.cmake DESTINATION ${package_dir})
endif()

# The rest concerns only the project's own programs.
if(SECATEUR_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(SECATEUR_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(SECATEUR_BUILD_BENCH)
  add_subdirectory(bench)
endif()
