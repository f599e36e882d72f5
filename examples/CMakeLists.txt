find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

add_executable(secateur_cli
  cli/allocation.cpp cli/arguments.cpp cli/inspect.cpp cli/main.cpp cli/plot.cpp cli/progress.cpp
  cli/prune.cpp cli/quantize.cpp cli/selection.cpp cli/statistics.cpp cli/text.cpp)
target_link_libraries(secateur_cli PRIVATE
  secateur::secateur CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(secateur_cli PRIVATE SECATEUR_CLI_VERSION="${PROJECT_VERSION}")
set_target_properties(secateur_cli PROPERTIES
  OUTPUT_NAME secateur RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
install(TARGETS secateur_cli)
