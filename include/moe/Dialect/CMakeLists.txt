set(LLVM_TARGET_DEFINITIONS MoEOps.td)
mlir_tablegen(MoEDialect.h.inc -gen-dialect-decls -dialect=moe)
mlir_tablegen(MoEDialect.cpp.inc -gen-dialect-defs -dialect=moe)
mlir_tablegen(MoEEnums.h.inc -gen-enum-decls)
mlir_tablegen(MoEEnums.cpp.inc -gen-enum-defs)
mlir_tablegen(MoEAttributes.h.inc -gen-attrdef-decls -attrdefs-dialect=moe)
mlir_tablegen(MoEAttributes.cpp.inc -gen-attrdef-defs -attrdefs-dialect=moe)
mlir_tablegen(MoEOps.h.inc -gen-op-decls)
mlir_tablegen(MoEOps.cpp.inc -gen-op-defs)
add_public_tablegen_target(MoEOpsIncGen)
add_dependencies(MoEGeneratedHeaders MoEOpsIncGen)

# The reference page is committed, so that it can be read without a build.
tablegen(MLIR dialect.md -gen-dialect-doc -dialect=moe)
add_custom_target(dialect-doc DEPENDS dialect.md)
add_custom_target(update-dialect-doc
  COMMAND ${CMAKE_COMMAND} -E copy dialect.md ${PROJECT_SOURCE_DIR}/docs/dialect.md)
add_dependencies(update-dialect-doc dialect-doc)
