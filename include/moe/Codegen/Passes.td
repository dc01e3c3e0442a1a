// The passes from stages to the LLVM dialect.

#ifndef MOE_CODEGEN_PASSES_TD
#define MOE_CODEGEN_PASSES_TD

include "mlir/Pass/PassBase.td"

class MoE_TargetPass<string name> : Pass<name, "::mlir::ModuleOp"> {
  let options = [Option<"target", "target", "std::string", "\"cpu\"",
                        "cpu, cpu:ISA, cuda or cuda:sm_NN">];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::LLVM::LLVMDialect",
    "::mlir::math::MathDialect", "::mlir::NVVM::NVVMDialect",
    "::mlir::scf::SCFDialect", "::mlir::vector::VectorDialect"];
}

def AllowApproximationsPass
    : Pass<"moe-allow-approximations", "::mlir::ModuleOp"> {
  let summary = "Lets what is rounded to 16 bits use a quick exp and division";
  let description = [{
    Gives those ops the flag `afn`, which `--moe-expand-math` honours on CUDA.
    Their error of a few f32 places is lost in the rounding. What a selection
    reads is left as it is. It acts on a training step before fusion, and on
    any other function after it.
  }];
}

def GeneratePass : MoE_TargetPass<"moe-generate"> {
  let summary = "Generates a kernel for each stage, and the code that runs them";
  let description = [{
    Needs fused, planned IR. Replaces each public function by the entry points
    of a compiled module, and adds the manifest. CUDA kernels go in a nested
    module. Leaves `scf`, `vector`, `arith`, `math`, `nvvm` and `llvm` ops.
  }];
}

def ExpandMathPass : MoE_TargetPass<"moe-expand-math"> {
  let summary = "Turns math functions and bf16 conversions into arithmetic";
  let description = [{
    Works on `llvm.func` ops. Kernels so stay vectorised and call no library. A function that has no
    expansion is an error.
  }];
}

def EmbedPtxPass : MoE_TargetPass<"moe-embed-ptx"> {
  let summary = "Replaces the nested module of CUDA kernels by its PTX";
  let description = [{ Needs the kernels in the `llvm` and `nvvm` dialects. }];
}

#endif // MOE_CODEGEN_PASSES_TD
