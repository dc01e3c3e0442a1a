add_subdirectory(Checkpoint)
add_subdirectory(Dialect)
add_subdirectory(Transforms)
add_subdirectory(Compiler)
