# Installs the package's binaries, for pip and for the GPU bundle. All but the
# extensions suit any Python, and come from the project's build/ as make's do.

cmake_minimum_required(VERSION 3.22)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(build ${root}build)
execute_process(COMMAND bash cmake/configure.sh check WORKING_DIRECTORY ${root}
  RESULT_VARIABLE failure)
if(failure)
  message(FATAL_ERROR "Building moe-mlir needs the toolchain that is listed above. "
    "In a checkout, `make wheel` installs it and builds a wheel that needs none.")
endif()

load_cache(${build} READ_WITH_PREFIX built_ CMAKE_CXX_COMPILER DLPACK_INCLUDE_DIR)
set(CMAKE_CXX_COMPILER ${built_CMAKE_CXX_COMPILER})
project(MoEPython LANGUAGES CXX)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

function(build_project target)
  cmake_host_system_information(RESULT jobs QUERY NUMBER_OF_LOGICAL_CORES)
  if(DEFINED ENV{CMAKE_BUILD_PARALLEL_LEVEL})
    set(jobs $ENV{CMAKE_BUILD_PARALLEL_LEVEL})
  endif()
  execute_process(COMMAND ${CMAKE_COMMAND} --build ${build} --parallel ${jobs} --target ${target}
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()

build_project(moe-tools)
install(CODE "execute_process(COMMAND \"${CMAKE_COMMAND}\" --install \"${build}/tools/moe-tools\"
  --prefix \"\${CMAKE_INSTALL_PREFIX}/moe_mlir\" COMMAND_ERROR_IS_FATAL ANY)" COMPONENT libraries)

file(GLOB extensions ${build}/python/moe_mlir/_*.${Python_SOABI}.so)
list(LENGTH extensions count)
if(count EQUAL 2)
  build_project(moe-python)
  install(PROGRAMS ${extensions} DESTINATION moe_mlir COMPONENT extensions)
  return()
endif()

function(import_library name file)
  add_library(${name} SHARED IMPORTED)
  set_target_properties(${name} PROPERTIES IMPORTED_LOCATION ${file})
  target_include_directories(${name} INTERFACE ${root}include ${built_DLPACK_INCLUDE_DIR})
  target_compile_features(${name} INTERFACE cxx_std_20)
endfunction()
import_library(moe-runtime ${build}/lib/libmoe-runtime.so.1)
import_library(moe-compiler ${build}/tools/moe-tools/libmoe-compiler.so.1)
target_link_libraries(moe-compiler INTERFACE moe-runtime)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
include(../Extensions.cmake)
install(TARGETS _runtime _compiler DESTINATION moe_mlir COMPONENT extensions)
