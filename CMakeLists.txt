cmake_minimum_required(VERSION 3.22)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # The sloppiness lets ccache serve files that use a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env
    CCACHE_BASEDIR=${CMAKE_CURRENT_SOURCE_DIR}
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
    ${CCACHE})
endif()

project(MoE VERSION 0.1.0 LANGUAGES C CXX)

option(MOE_BUILD_TESTS "Build the tests, the GPU emulator and the Python package" ON)
set(MOE_SANITIZERS "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

add_compile_options(-Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers)
if(MOE_SANITIZERS)
  add_compile_options(-fsanitize=${MOE_SANITIZERS} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${MOE_SANITIZERS})
endif()

include(cmake/MoECompiler.cmake)
include(cmake/MoEStaticUpstream.cmake)

add_subdirectory(include/moe)
add_subdirectory(lib)
add_subdirectory(tools)
add_subdirectory(examples)
if(MOE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(python-bindings)
  add_subdirectory(test)
  add_subdirectory(tools/gpu-bundle EXCLUDE_FROM_ALL)
endif()
