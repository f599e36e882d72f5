# Copy this folder anywhere, and build it against an installed secateur:
#   cmake -B build -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS=-march=native
#   cmake --build build && build/benchmark_kernel
cmake_minimum_required(VERSION 3.25)
project(benchmark_kernel CXX)
if(NOT TARGET secateur::secateur)
  find_package(secateur 0.2 REQUIRED)
endif()

add_executable(benchmark_kernel main.cpp)
target_link_libraries(benchmark_kernel PRIVATE secateur::secateur)
