# kernels.py loads this.
add_library(rows MODULE inputs.cpp model.cpp prune.cpp quantize.cpp rows.cpp small.cpp)
target_link_libraries(rows PRIVATE secateur::compiled)

add_executable(secateur_exchange exchange.cpp)
target_link_libraries(secateur_exchange PRIVATE secateur::compiled)

# products.py loads this.
find_package(Eigen3 3.4 QUIET NO_MODULE)
find_path(GGML_INCLUDE_DIR ggml-cpu.h)
find_library(GGML_BASE_LIBRARY ggml-base)
find_library(GGML_CPU_LIBRARY ggml-cpu)
if(Eigen3_FOUND AND GGML_CPU_LIBRARY)
  add_library(products MODULE EXCLUDE_FROM_ALL products.cpp eigen_products.cpp ggml_products.cpp)
  target_include_directories(products SYSTEM PRIVATE ${GGML_INCLUDE_DIR})
  target_link_libraries(products PRIVATE
    secateur::compiled Eigen3::Eigen ${GGML_CPU_LIBRARY} ${GGML_BASE_LIBRARY})
  set_source_files_properties(eigen_products.cpp PROPERTIES
    COMPILE_OPTIONS "-O3;-march=native;-DNDEBUG;-Wno-maybe-uninitialized")
endif()

# kernels.py loads this too, when it races peers.
find_package(hwy 1.4 QUIET CONFIG)
if(hwy_FOUND AND GGML_CPU_LIBRARY)
  add_library(peers MODULE EXCLUDE_FROM_ALL quantizer_peers.cpp selection_peers.cpp)
  target_compile_features(peers PRIVATE cxx_std_20)
  target_compile_options(peers PRIVATE -O3 -march=native -DNDEBUG -Wno-maybe-uninitialized)
  target_include_directories(peers SYSTEM PRIVATE ${GGML_INCLUDE_DIR})
  target_link_libraries(peers PRIVATE hwy::hwy_contrib hwy::hwy ${GGML_CPU_LIBRARY} ${GGML_BASE_LIBRARY})
endif()

# reconstruct.py loads this.
find_library(OPENBLAS_LIBRARY openblas)
find_library(LAPACKE_LIBRARY lapacke)
if(OPENBLAS_LIBRARY AND LAPACKE_LIBRARY)
  add_library(solve_layer MODULE EXCLUDE_FROM_ALL reconstruct.cpp)
  target_link_libraries(solve_layer PRIVATE secateur::compiled ${LAPACKE_LIBRARY} ${OPENBLAS_LIBRARY})
endif()

if(SECATEUR_ENABLE_CUDA)
  find_package(benchmark REQUIRED)
  add_executable(secateur_gpu_bench gpu.cu gpu_cub.cu)
  # CUB has a top-k from CCCL 3.2 on, which the tests of the adapters install.
  find_path(CCCL_WITH_TOPK cub/device/device_topk.cuh PATH_SUFFIXES cccl
    HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${PROJECT_SOURCE_DIR}/build/frameworks/include)
  if(CCCL_WITH_TOPK)
    set_source_files_properties(gpu_cub.cu PROPERTIES INCLUDE_DIRECTORIES ${CCCL_WITH_TOPK})
  endif()
  target_compile_options(secateur_gpu_bench PRIVATE -O2) # launches are timed too
  target_link_libraries(secateur_gpu_bench PRIVATE secateur::cuda secateur::compiled benchmark::benchmark)
endif()
