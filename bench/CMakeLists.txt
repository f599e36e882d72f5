find_package(benchmark REQUIRED)

add_executable(secateur_bench main.cpp prune.cpp quantize.cpp)
target_link_libraries(secateur_bench PRIVATE secateur::secateur benchmark::benchmark)
