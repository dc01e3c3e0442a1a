# test_cpu.py builds these for itself. This gives the linter their flags.
add_library(IntegrationDriver OBJECT EXCLUDE_FROM_ALL Inputs/Driver.c Inputs/EmulateTiles.c)
target_include_directories(IntegrationDriver PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(IntegrationDriver PRIVATE -ffreestanding)
