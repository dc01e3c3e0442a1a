# Builds the package in build/python, where its Python files are links to these.

if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(Extensions.cmake)

set(package ${PROJECT_BINARY_DIR}/python/moe_mlir)
file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/moe_mlir moe_mlir/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry ${entries})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/moe_mlir/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
file(CREATE_LINK ../../lib ${package}/lib SYMBOLIC)

set_target_properties(_runtime _compiler PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
add_custom_target(moe-python DEPENDS _runtime _compiler)
