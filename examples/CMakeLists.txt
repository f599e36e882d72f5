find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

# All but the engine of --device cuda, which the tests also build on their emulator.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS cli/*.cpp)
list(FILTER sources EXCLUDE REGEX "/no_gpu_engine.cpp$")
add_library(secateur_commands OBJECT ${sources})
target_include_directories(secateur_commands PUBLIC cli)
target_link_libraries(secateur_commands
  PUBLIC secateur::compiled PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(secateur_commands PRIVATE SECATEUR_CLI_VERSION="${PROJECT_VERSION}")

add_executable(secateur_cli)
target_link_libraries(secateur_cli PRIVATE secateur_commands)
set_target_properties(secateur_cli PROPERTIES
  OUTPUT_NAME secateur RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(SECATEUR_INSTALL)
  install(TARGETS secateur_cli)
endif()

add_executable(own_criterion own_criterion.cpp)
target_link_libraries(own_criterion PRIVATE secateur::compiled nlohmann_json::nlohmann_json)

if(SECATEUR_ENABLE_CUDA)
  target_sources(secateur_cli PRIVATE cli/devices/gpu_engine.cu)
  target_link_libraries(secateur_cli PRIVATE secateur::cuda)
  add_executable(own_kernel own_kernel.cu)
  target_link_libraries(own_kernel PRIVATE secateur::cuda secateur::compiled)
else()
  target_sources(secateur_cli PRIVATE cli/devices/no_gpu_engine.cpp)
endif()
