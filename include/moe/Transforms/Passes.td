// The passes that do not depend on a target.

#ifndef MOE_TRANSFORMS_PASSES_TD
#define MOE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class MoE_Pass<string name> : Pass<name, "::mlir::ModuleOp"> {
  let dependentDialects = [
    "::moe::MoEDialect", "::mlir::arith::ArithDialect",
    "::mlir::cf::ControlFlowDialect", "::mlir::linalg::LinalgDialect",
    "::mlir::math::MathDialect", "::mlir::scf::SCFDialect",
    "::mlir::tensor::TensorDialect"];
}

def DecomposePass : MoE_Pass<"moe-decompose"> {
  let summary = "Rewrites a layer in primitives and upstream ops";
  let description = [{
    Expands `moe.gate` around its primitives, `moe.mask`, `moe.random` and
    `math.clampf`. Splits `moe.dispatch` into `moe.route` and `moe.gather`, and
    removes exchanges with one rank. Ids and slots that no op of the dialect
    produced pass through `moe.check_index`.
  }];
}

def ConvertToLinalgPass : MoE_Pass<"convert-moe-to-linalg"> {
  let summary = "Lowers a layer to plain upstream ops: the reference";
  let description = [{
    Takes IR from before fusion and leaves `linalg`, `tensor`, `scf`, `arith`,
    `math` and `cf` ops. Errors at run time become `cf.assert`.
  }];
}

def RecordSizesPass : MoE_Pass<"moe-record-sizes"> {
  let summary = "Records which dynamic sizes must agree";
  let description = [{
    Adds the attribute `moe.equal_sizes` to functions, from which the runtime
    checks each call. It runs first, as fusion hides why sizes are related.
  }];
}

def PartitionPass : MoE_Pass<"moe-partition"> {
  let summary = "Turns a layer for one device into each rank's program";
  let description = [{
    Spreads the experts over `expert-parallel` ranks, and cuts each into
    `tensor-parallel` slices. All ranks run the one program that it leaves, whose
    `moe.grid` and `moe.placement` attributes say what each holds. It comes
    before `--moe-differentiate`.
  }];
  let options = [
    Option<"expertParallel", "expert-parallel", "int64_t", "1",
           "The ranks over which the experts are spread">,
    Option<"tensorParallel", "tensor-parallel", "int64_t", "1",
           "The slices into which each expert is cut">,
    Option<"sequenceParallel", "sequence-parallel", "bool", "false",
           "Gives the ranks of an expert's slices different tokens">,
    Option<"fixedTokens", "fixed-tokens", "int64_t", "0",
           "Exchanges this many tokens with each rank, with no host wait; by "
           "default, just those that are routed there">];
}

def SchedulePass : MoE_Pass<"moe-schedule"> {
  let summary = "Orders stages and exchanges so that they overlap";
  let description = [{
    Needs fused IR. Starts each exchange early and waits for it late, and cuts
    the exchanges of `--moe-partition`, and the stages between them, into parts.
    No result changes by a bit. Options other than 0 replace those of the function's
    `moe.pipeline`, which later compilation follows.
  }];
  let options = [
    Option<"chunks", "chunks", "int64_t", "0",
           "The chunks in which a rank takes its received tokens">,
    Option<"groups", "groups", "int64_t", "0",
           "The groups in which a rank takes its experts">,
    Option<"streams", "streams", "int64_t", "0",
           "2 sends rows back on a stream of their own">];
}

def DifferentiatePass : MoE_Pass<"moe-differentiate"> {
  let summary = "Derives a backward pass, by reverse mode";
  let description = [{
    Replaces each public `@f` by `@f_forward`, which also returns the tensors
    `saved.N`, and `@f_backward`. That takes the arguments that it needs, the
    saved tensors and `grad.R` for each result R, and gives `grad.A` for each
    argument A. Lists hold names, or patterns such as `*lora*`.

    Each op on the way needs a `DifferentiableOpInterface`.
  }];
  let options = [
    Option<"function", "function", "std::string", [{""}],
           "The one function to differentiate">,
    ListOption<"wrt", "wrt", "std::string",
               "The arguments that get gradients; by default all floats">,
    ListOption<"of", "of", "std::string",
               "The results that have gradients; by default all floats">,
    ListOption<"accumulate", "accumulate", "std::string",
               "The arguments whose gradients are added to a given f32 one">,
    Option<"recompute", "recompute", "std::string", [{"elementwise"}],
           "The policy of --moe-recompute">,
    Option<"deferWeights", "defer-weights", "bool", "false",
           "Leaves weight gradients to a third function, @f_weight_gradients">];
}

def RecomputePass : MoE_Pass<"moe-recompute"> {
  let summary = "Chooses anew what a forward function saves";
  let description = [{
    Needs the functions that `--moe-differentiate` made. The backward function
    may repeat what the policy allows, and the forward function saves the fewest
    bytes from which it can. No result changes by a bit.
  }];
  let options = [
    Option<"policy", "policy", "std::string", [{"elementwise"}],
           "What may be recomputed: none, activation (elementwise ops that no "
           "product reads) or elementwise">];
}

def NormalizePass : MoE_Pass<"moe-normalize"> {
  let summary = "Rewrites upstream tensor ops as `linalg.generic`";
  let description = [{
    Generalises named and elementwise ops, and makes sums of bf16 or f16 values
    accumulate in f32 and round once. Drops fast-math flags.
  }];
}

def FormMatmulStagesPass : MoE_Pass<"moe-form-matmul-stages"> {
  let summary = "Fuses each product with its gather and its epilogue";
  let description = [{
    Needs decomposed, normalised IR. Each `moe.expert_matmul` and dense matmul
    becomes a `moe.matmul_stage`, which takes in the gather before it, a second
    product of the same rows, and the elementwise ops after it. Each
    `moe.outer_product` takes in a gather, and a cast or a sum after it.
  }];
}

def FormRowStagesPass : MoE_Pass<"moe-form-row-stages"> {
  let summary = "Groups what is left into stages that work row by row";
  let description = [{
    Cuts reductions across tokens into parts. Leaves only stages, views of
    tensors and size computations. Any other op is an error.
  }];
}

def WidenArithmeticPass : MoE_Pass<"moe-widen-arithmetic"> {
  let summary = "Makes stages compute in f32";
  let description = [{
    Arithmetic on bf16 and f16 is done in f32. Inside
    a fused body nothing is rounded to the narrow type, unless it passes through
    `moe.rounded` or a selection (an op with integer results) depends on it.
    Products that one depends on become `batch_invariant`.
  }];
}

def PlanMemoryPass : MoE_Pass<"moe-plan-memory"> {
  let summary = "Places the stages' results in one workspace";
  let description = [{
    Needs fused IR. Gives each stage the attribute `moe.buffers`, with a number
    for each result. Results whose lifetimes do not overlap share a buffer.
    A stage that feeds the next keeps its operands through that one, so that
    the two can share a launch.
    Numbers below the function's count of results name those results.
  }];
}

#endif // MOE_TRANSFORMS_PASSES_TD
