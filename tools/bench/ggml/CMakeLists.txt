# Builds ggml's CPU back end for this machine, with the settings that llama.cpp
# gives it. `make bench` configures this apart from the rest of the project.

cmake_minimum_required(VERSION 3.22)
project(GgmlPeer LANGUAGES C CXX)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(BUILD_SHARED_LIBS ON)
set(GGML_NATIVE ON CACHE BOOL "")
set(GGML_LLAMAFILE ON CACHE BOOL "")
add_subdirectory(${GGML_SOURCE} ggml)
