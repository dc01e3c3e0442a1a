set(LLVM_TARGET_DEFINITIONS Passes.td)
mlir_tablegen(Passes.h.inc -gen-pass-decls -name MoETransforms)
add_public_tablegen_target(MoEPassesIncGen)
add_dependencies(MoEGeneratedHeaders MoEPassesIncGen)
