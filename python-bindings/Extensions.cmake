# Builds the extensions on the targets moe-runtime and moe-compiler, for the
# Python that has been found. There are two, so that running loads no compiler.

if(NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind 3.1 REQUIRED CONFIG)

set(src ${CMAKE_CURRENT_LIST_DIR}/src)
nanobind_add_module(_runtime NB_SUPPRESS_WARNINGS
  ${src}/Call.cpp ${src}/Communicator.cpp ${src}/Module.cpp ${src}/Tensor.cpp)
nanobind_add_module(_compiler NB_SUPPRESS_WARNINGS ${src}/Compiler.cpp)
target_link_libraries(_runtime PRIVATE moe-runtime)
target_link_libraries(_compiler PRIVATE moe-compiler)
foreach(extension _runtime _compiler)
  target_link_options(${extension} PRIVATE LINKER:--version-script=${src}/Exports.map)
  set_target_properties(${extension} PROPERTIES
    INSTALL_RPATH $ORIGIN/lib BUILD_WITH_INSTALL_RPATH ON)
endforeach()
