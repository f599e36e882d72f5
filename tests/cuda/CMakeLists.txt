# A user's project: tests/cuda/check builds it against the installed library.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX CUDA)
find_package(secateur REQUIRED)
add_executable(consumer kernels.cu main.cpp)
target_link_libraries(consumer secateur::cuda)
