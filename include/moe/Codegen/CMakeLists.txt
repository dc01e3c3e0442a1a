set(LLVM_TARGET_DEFINITIONS Passes.td)
mlir_tablegen(Passes.h.inc -gen-pass-decls -name MoECodegen)
add_public_tablegen_target(MoECodegenIncGen)
add_dependencies(MoEGeneratedHeaders MoECodegenIncGen)
