find_package(GTest REQUIRED)

# `lit build/test/DIR/FILE.mlir` runs one test.
find_program(MOE_LIT NAMES lit llvm-lit HINTS ${LLVM_TOOLS_BINARY_DIR} REQUIRED)
configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
add_custom_target(check-moe-lit
  COMMAND ${MOE_LIT} --succinct --verbose ${CMAKE_CURRENT_BINARY_DIR}
  USES_TERMINAL)
add_dependencies(check-moe-lit moe-opt moe-import dialect-doc)
add_subdirectory(Reference)
add_subdirectory(Runtime)
add_subdirectory(CAPI)
add_subdirectory(Checkpoint)
add_subdirectory(Integration)
add_subdirectory(Tools)
