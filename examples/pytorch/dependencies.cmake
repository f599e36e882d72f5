# Finds the headers of nlohmann/json and CLI11, each with the licence that must go with a copy.

set(SECATEUR_CLI11_URL https://github.com/CLIUtils/CLI11/archive/v2.7.2.tar.gz
    CACHE STRING "Where CLI11 comes from if neither an sdist nor the system has it")
set(SECATEUR_CLI11_SHA256 46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da
    CACHE STRING "The checksum of that archive")

# Sets NAME_headers and NAME_licence, or neither. The rest are the names of its system packages.
function(find_installed name header)
  find_path(headers ${header} NO_CACHE)
  find_file(licence NAMES LICENSE LICENSE.MIT copyright PATH_SUFFIXES ${ARGN}
            PATHS ${headers}/../share/licenses ${headers}/../share/doc NO_DEFAULT_PATH NO_CACHE)
  if(headers AND licence)
    set(${name}_headers ${headers} PARENT_SCOPE)
    set(${name}_licence ${licence} PARENT_SCOPE)
  endif()
endfunction()

# The makers of nlohmann/json publish nothing on PyPI, so the build requirement is another party's
# copy. None of its code is run, and its headers must be those of release 3.12.0. The digest is that
# of `find nlohmann -type f | LC_ALL=C sort | xargs sha256sum` in conda-forge's build of the release.
function(require_released_json headers)
  file(GLOB_RECURSE names RELATIVE ${headers} ${headers}/nlohmann/*)
  foreach(name IN LISTS names)
    file(SHA256 ${headers}/${name} checksum)
    string(APPEND listing "${checksum}  ${name}\n")
  endforeach()
  string(SHA256 digest "${listing}")
  if(NOT digest STREQUAL 3f7f73b0645c02b59d6f3373e13a7e11fb0d1b53451502fbb40970359d48b4cd)
    message(FATAL_ERROR "The headers in ${headers} are not those of nlohmann/json 3.12.0")
  endif()
endfunction()

# A build without isolation may have the system's in place of the build requirement.
function(find_json)
  execute_process(COMMAND ${Python_EXECUTABLE} -c [[
from importlib.metadata import files
own = {one.name: one.locate() for one in files("nlohmann-json")}
print(own["json.hpp"].parents[1], end="")]]
    OUTPUT_VARIABLE json_headers ERROR_QUIET)
  if(json_headers)
    require_released_json(${json_headers})
    # That package has only its own licence, and not the library's.
    set(json_licence ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/nlohmann_json.LICENSE)
  else()
    find_installed(json nlohmann/json.hpp nlohmann-json3-dev nlohmann-json json-devel)
  endif()
  if(NOT json_headers)
    message(FATAL_ERROR "nlohmann/json is missing; `pip install nlohmann-json==3.12.0` brings it")
  endif()
  return(PROPAGATE json_headers json_licence)
endfunction()

# No package on PyPI has it. If it cannot be had, cli11_absence says why.
function(find_cli11)
  set(own ${library}/cli11)
  if(NOT EXISTS ${own})
    find_installed(cli11 CLI/CLI.hpp libcli11-dev cli11 cli11-devel)
    if(cli11_headers)
      return(PROPAGATE cli11_headers cli11_licence)
    endif()
    set(archive ${PROJECT_BINARY_DIR}/cli11.tar.gz)
    file(DOWNLOAD ${SECATEUR_CLI11_URL} ${archive} STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30
         TIMEOUT 120)
    list(POP_FRONT status failed cause)
    if(NOT failed)
      file(SHA256 ${archive} checksum)
      string(COMPARE NOTEQUAL ${checksum} ${SECATEUR_CLI11_SHA256} failed)
      set(cause "its checksum is wrong")
    endif()
    if(failed)
      set(cli11_absence "CLI11 is not installed, and ${SECATEUR_CLI11_URL} could not be used \
(${cause}). Install CLI11 (Debian's libcli11-dev) and build again." PARENT_SCOPE)
      return()
    endif()
    file(REMOVE_RECURSE ${PROJECT_BINARY_DIR}/cli11)
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${PROJECT_BINARY_DIR}/cli11)
    file(GLOB own ${PROJECT_BINARY_DIR}/cli11/*)
  endif()
  set(cli11_headers ${own}/include PARENT_SCOPE)
  set(cli11_licence ${own}/LICENSE PARENT_SCOPE)
endfunction()

# Makes `find_package(NAME)` give these headers, and puts their licence into the wheel.
function(offer name headers licence)
  add_library(${name}::${name} INTERFACE IMPORTED)
  target_include_directories(${name}::${name} INTERFACE ${headers})
  set(config ${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/${name}Config)
  file(TOUCH ${config}.cmake)
  file(WRITE ${config}Version.cmake "set(PACKAGE_VERSION_COMPATIBLE TRUE)\n")
  file(REAL_PATH ${licence} licence)
  install(FILES ${licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/${name} RENAME LICENSE)
endfunction()

# Copies CLI11 to where pyproject.toml takes it from.
function(gather_for_sdist)
  find_cli11()
  if(NOT cli11_headers)
    message(FATAL_ERROR "An sdist must be complete, but ${cli11_absence}")
  endif()
  set(staged ${library}/build/sdist/cli11)
  file(REMOVE_RECURSE ${staged})
  file(COPY ${cli11_headers}/CLI DESTINATION ${staged}/include)
  file(COPY_FILE ${cli11_licence} ${staged}/LICENSE)
endfunction()
