# A project of its own, so that the other tests need no framework. The script `run` configures it.
cmake_minimum_required(VERSION 3.25)
project(adapter_tests CXX)
set(FRAMEWORKS "" CACHE PATH "The prefix of DLPack, CCCL and ggml")
set(LIBTORCH "" CACHE PATH "The prefix of libtorch")

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(SECATEUR_ENABLE_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 90)
  endif()
  enable_language(CUDA)
endif()
add_subdirectory(../.. secateur)
enable_testing()

find_package(doctest REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
add_compile_options(-Wall -Wextra)
add_compile_definitions(DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE ${LIBTORCH}/include)
target_link_libraries(libtorch INTERFACE ${LIBTORCH}/lib/libtorch_cpu.so ${LIBTORCH}/lib/libc10.so)
# conda-forge's libtorch needs the libstdc++ that is beside it.
target_link_directories(libtorch INTERFACE ${LIBTORCH}/lib)

# The page's code: `cpp` blocks, and `c++` blocks, which need a framework.
set(page ${CMAKE_CURRENT_SOURCE_DIR}/../../docs/adapters.md)
add_custom_command(OUTPUT page.inc DEPENDS ${page} VERBATIM
  COMMAND sed -nE -e [[s/^int main\(/void example(/]] -e [[/^```c(pp|\+\+)$/,/^```$/{/^```/!p}]] ${page} > page.inc)

# The GPUs are the emulator's. It needs ASan's runtime, which also finds leaks.
add_library(support OBJECT ../emulator/runtime.cpp ../emulator/threads.cpp ../support/main.cpp)
target_include_directories(support PUBLIC ../emulator/include ..)
target_compile_features(support PUBLIC cxx_std_20)
target_link_options(support PUBLIC -fsanitize=address)
target_link_libraries(support PUBLIC doctest::doctest)

# CCCL cannot share a file with the emulator's CUDA headers.
add_library(with_cccl OBJECT containers.cpp mdspan.cpp)
target_include_directories(with_cccl PRIVATE ..)
target_include_directories(with_cccl SYSTEM PRIVATE ${FRAMEWORKS}/include/cccl)
target_compile_definitions(with_cccl PRIVATE THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP)
# Where it finds a toolkit's headers, CCCL leaves an unused function that calls the CUDA runtime.
target_compile_options(with_cccl PRIVATE -ffunction-sections)
target_link_options(with_cccl INTERFACE -Wl,--gc-sections)
target_link_libraries(with_cccl PRIVATE secateur::secateur doctest::doctest)

add_executable(adapters calls.cpp devices.cpp dlpack.cpp eigen.cpp ggml.cpp libtorch.cpp page.cpp
  page.inc)
target_include_directories(adapters SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR} ${FRAMEWORKS}/include)
# Only the flag, so that the OpenMP runtime is the one beside libtorch.
target_compile_options(adapters PRIVATE -fopenmp)
target_link_options(adapters PRIVATE -fopenmp)
target_link_libraries(adapters PRIVATE support with_cccl secateur::secateur libtorch Eigen3::Eigen
  ${FRAMEWORKS}/lib/libggml-base.so ${FRAMEWORKS}/lib/libggml-cpu.so)
# One file each, so that each kernel is compiled once.
set_target_properties(adapters support with_cccl PROPERTIES UNITY_BUILD ON)
add_test(NAME adapters COMMAND adapters)

if(SECATEUR_ENABLE_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_executable(adapters_cuda cuda.cu ../gpu/main.cpp)
  target_include_directories(adapters_cuda PRIVATE ..)
  target_link_libraries(adapters_cuda PRIVATE secateur::cuda doctest::doctest CUDA::cudart_static)
  add_test(NAME adapters_cuda COMMAND adapters_cuda)
  set_tests_properties(adapters_cuda PROPERTIES SKIP_RETURN_CODE 77)

  if(EXISTS ${LIBTORCH}/lib/libtorch_cuda.so)
    target_sources(adapters_cuda PRIVATE libtorch_cuda.cu)
    # libtorch_cuda only registers kernels, so the linker would drop it.
    target_link_libraries(adapters_cuda PRIVATE libtorch -Wl,--no-as-needed
      ${LIBTORCH}/lib/libtorch_cuda.so ${LIBTORCH}/lib/libc10_cuda.so)
  else()
    # A libtorch for CPUs has the CUDA headers, but nothing to link.
    file(CONFIGURE OUTPUT libtorch_stream.cpp CONTENT "#include <secateur/adapters/libtorch.cuh>\n")
    add_library(libtorch_stream OBJECT ${CMAKE_CURRENT_BINARY_DIR}/libtorch_stream.cpp)
    target_compile_definitions(libtorch_stream PRIVATE C10_CUDA_NO_CMAKE_CONFIGURE_FILE)
    target_link_libraries(libtorch_stream PRIVATE secateur::secateur libtorch CUDA::toolkit)
  endif()
endif()
