add_custom_target(MoEGeneratedHeaders)
include_directories(${PROJECT_SOURCE_DIR}/include ${MLIR_INCLUDE_DIRS})

add_subdirectory(Dialect)
add_subdirectory(Transforms)
add_subdirectory(Codegen)
