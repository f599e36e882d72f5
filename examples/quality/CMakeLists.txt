# A project of its own, so that the other examples need no framework. The script `run` configures it.
cmake_minimum_required(VERSION 3.25)
project(secateur_quality CXX)
set(LIBTORCH "" CACHE PATH "The prefix of libtorch")
add_subdirectory(../.. secateur)

add_executable(tickets tickets.cpp)
target_include_directories(tickets SYSTEM PRIVATE
  ${LIBTORCH}/include ${LIBTORCH}/include/torch/csrc/api/include)
# Only the flag, so that the OpenMP runtime is the one beside libtorch, as libstdc++ must be.
target_compile_options(tickets PRIVATE -O1 -Wall -Wextra -fopenmp)
target_link_options(tickets PRIVATE -fopenmp)
target_link_directories(tickets PRIVATE ${LIBTORCH}/lib)
target_link_libraries(tickets PRIVATE secateur::secateur torch_cpu c10)
