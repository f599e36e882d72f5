# The conformance suite and the tests of this folder, for a real GPU or for the emulator.

set(device_cases ${conformance_cases} ${model_cases} gpu/devices.cpp gpu/placement.cpp
  gpu/scratch.cpp gpu/streams.cpp)
set(host_parts model/on_threads.cpp gpu/main.cpp)
list(TRANSFORM device_cases PREPEND ${PROJECT_SOURCE_DIR}/tests/)
list(TRANSFORM host_parts PREPEND ${PROJECT_SOURCE_DIR}/tests/)

set(slow_parts ${oracles} support/tensor.cpp)
list(TRANSFORM slow_parts PREPEND ${PROJECT_SOURCE_DIR}/tests/)

function(add_gpu_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu)
endfunction()

function(add_gpu_suite name)
  add_library(${name}_oracles OBJECT ${slow_parts})
  target_include_directories(${name}_oracles PUBLIC ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${name}_oracles PUBLIC SECATEUR_TEST_GPU DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
  target_compile_options(${name}_oracles PRIVATE ${long_running})
  target_link_libraries(${name}_oracles PUBLIC ${runtime} secateur::compiled doctest::doctest)
  add_executable(${name} ${device_cases} ${host_parts} ${ARGN})
  target_link_libraries(${name} PRIVATE ${name}_oracles nlohmann_json::nlohmann_json)
  add_gpu_test(${name}_selection ${name} --source-file=*selection.cpp)
  add_gpu_test(${name}_others ${name} --source-file-exclude=*selection.cpp)
endfunction()

function(add_command_suite name command)
  add_executable(${name}_cli ../cli/device.cpp ../gpu/main.cpp ../support/tensor.cpp)
  add_dependencies(${name}_cli ${command})
  target_include_directories(${name}_cli PRIVATE ..)
  target_compile_definitions(${name}_cli PRIVATE SECATEUR_BIN="$<TARGET_FILE_DIR:${command}>")
  target_link_libraries(${name}_cli PRIVATE
    ${runtime} secateur::compiled doctest::doctest nlohmann_json::nlohmann_json)
  add_gpu_test(${name}_cli ${name}_cli)
endfunction()

if(SECATEUR_EMULATE_GPU)
  set(runtime emulated_library)
  add_subdirectory(../emulator emulator)
endif()

if(SECATEUR_ENABLE_CUDA)
  find_package(CUDAToolkit REQUIRED)
  set(runtime CUDA::cudart_static)
  if(CMAKE_UNITY_BUILD) # CMake does this for CUDA only from 3.31 on
    list(TRANSFORM device_cases REPLACE .+ "#include \"\\0\"\n")
    string(JOIN "" includes ${device_cases})
    set(device_cases ${CMAKE_CURRENT_BINARY_DIR}/device_cases.cu)
    file(CONFIGURE OUTPUT ${device_cases} CONTENT "${includes}")
  endif()
  set_source_files_properties(${device_cases} PROPERTIES LANGUAGE CUDA)
  add_gpu_suite(gpu)
  # CI makes warnings errors.
  foreach(target gpu secateur_compiled)
    target_compile_options(${target} PRIVATE
      $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-warn-spills$<COMMA>-warn-lmem-usage>)
  endforeach()
  target_link_libraries(gpu PRIVATE secateur::cuda)

  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    add_executable(gpu_nccl nccl.cpp main.cpp)
    target_include_directories(gpu_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    target_link_libraries(gpu_nccl PRIVATE
      secateur::secateur doctest::doctest ${runtime} ${NCCL_LIBRARY})
    add_gpu_test(gpu_nccl gpu_nccl)
    add_dependencies(gpu gpu_nccl)
  endif()

  if(TARGET secateur_cli)
    add_command_suite(gpu secateur_cli)
    add_gpu_test(own_kernel own_kernel)
    set_tests_properties(own_kernel PROPERTIES SKIP_REGULAR_EXPRESSION "no GPU")
  endif()
endif()
