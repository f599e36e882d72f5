find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

# All but the engine of --device cuda, which the tests also build on their emulator.
add_library(secateur_commands OBJECT
  cli/allocation.cpp cli/apply.cpp cli/arguments.cpp cli/cpu_engine.cpp cli/export.cpp
  cli/families.cpp cli/inspect.cpp cli/layer_model.cpp cli/lineage.cpp
  cli/main.cpp cli/masked_output.cpp cli/overwriting.cpp cli/pack.cpp cli/packed_model.cpp
  cli/packed_output.cpp cli/plot.cpp cli/progress.cpp cli/prune.cpp cli/quantize.cpp
  cli/quantized_output.cpp cli/recipe.cpp cli/rewrite.cpp cli/roles.cpp cli/selection.cpp
  cli/signals.cpp cli/statistics.cpp cli/text.cpp cli/weight_norm.cpp)
target_link_libraries(secateur_commands
  PUBLIC secateur::secateur PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(secateur_commands PRIVATE SECATEUR_CLI_VERSION="${PROJECT_VERSION}")

add_executable(secateur_cli)
target_link_libraries(secateur_cli PRIVATE secateur_commands)
set_target_properties(secateur_cli PROPERTIES
  OUTPUT_NAME secateur RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(SECATEUR_INSTALL)
  install(TARGETS secateur_cli)
endif()

if(SECATEUR_ENABLE_CUDA)
  target_sources(secateur_cli PRIVATE cli/gpu_engine.cu)
  target_link_libraries(secateur_cli PRIVATE secateur::cuda)
  add_executable(own_kernel own_kernel.cu)
  target_link_libraries(own_kernel PRIVATE secateur::cuda)
else()
  target_sources(secateur_cli PRIVATE cli/no_gpu_engine.cpp)
endif()
