find_package(benchmark REQUIRED)

add_executable(secateur_bench main.cpp model.cpp prune.cpp quantize.cpp)
target_link_libraries(secateur_bench PRIVATE secateur::secateur benchmark::benchmark)

add_executable(secateur_exchange exchange.cpp)
target_link_libraries(secateur_exchange PRIVATE secateur::secateur)

if(SECATEUR_ENABLE_CUDA)
  add_executable(secateur_gpu_bench gpu.cu)
  target_compile_options(secateur_gpu_bench PRIVATE -O2) # launches are timed too
  target_link_libraries(secateur_gpu_bench PRIVATE secateur::cuda benchmark::benchmark)
endif()
