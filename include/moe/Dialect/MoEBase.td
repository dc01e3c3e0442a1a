// The dialect, and the types and enumerations that its ops share.

#ifndef MOE_DIALECT_MOEBASE_TD
#define MOE_DIALECT_MOEBASE_TD

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/ControlFlowInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def MoE_Dialect : Dialect {
  let name = "moe";
  let cppNamespace = "::moe";
  let summary = "Mixture-of-Experts layers on ordinary tensors";
  let description = [{
    A layer is written with `moe.gate`, `moe.dispatch`, `moe.expert_matmul`,
    `moe.combine` and `moe.all_to_all`, and for training `moe.mask`,
    `moe.random` and `moe.detach`. Activations, the router's projection and
    shared experts are upstream `linalg`, `arith`, `math` and `tensor` ops.
    The other ops here are made by passes, and may change between versions.

    T is the number of tokens, H the hidden size, E the number of experts and
    k the experts per token. Only T, and so the row count R, may be dynamic.

    A *route* is one of a token's k choices. Dispatched rows are ragged: expert
    e owns the `counts[e]` rows that follow those of expert e - 1. Rows that no
    expert owns are *dead*. They come last and never enter a sum.

    The string attribute `moe.name` on a function's argument or result names
    the tensor that it binds to. In an argument's name, `{}` stands for the
    expert's number, and those tensors are stacked.
  }];
  let dependentDialects = ["::mlir::tensor::TensorDialect"];
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
  let hasRegionArgAttrVerify = 1;
  let hasRegionResultAttrVerify = 1;
  let extraClassDeclaration = [{
    static constexpr ::llvm::StringLiteral nameAttrName = "moe.name";
    /// On a function: the earlier part of the same training step.
    static constexpr ::llvm::StringLiteral followsAttrName = "moe.follows";
    static constexpr ::llvm::StringLiteral gridAttrName = "moe.grid";
    static constexpr ::llvm::StringLiteral placementAttrName = "moe.placement";
    static constexpr ::llvm::StringLiteral pipelineAttrName = "moe.pipeline";
    /// On an argument with a dynamic number of rows: the most that it may have.
    static constexpr ::llvm::StringLiteral maxRowsAttrName = "moe.max_rows";
    static constexpr int64_t maxRanks = 1 << 16;
    /// The most experts, so that ids and per-expert tables stay small.
    static constexpr int64_t maxExperts = 1 << 16;
  }];
}

class MoE_Op<string mnemonic, list<Trait> traits = []>
    : Op<MoE_Dialect, mnemonic, traits>;

// An op without effects whose result types follow from its operands.
class MoE_InferredOp<string mnemonic, list<Trait> traits = []>
    : MoE_Op<mnemonic, !listconcat(traits, [Pure, InferTypeOpAdaptor])>;

def MoE_NamesResults
    : DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmResultNames"]>;

def MoE_Float : AnyTypeOf<[F32, BF16, F16], "f32, bf16 or f16">;

// A matrix with any number of rows and a static, positive number of columns.
class MoE_RowsOf<Type element> : Type<
    And<[2DTensorOf<[element]>.predicate,
         CPred<"::llvm::cast<::mlir::ShapedType>($_self).getDimSize(1) > 0">]>,
    "2-D tensor of " # element.summary # " with a static, positive width",
    "::mlir::RankedTensorType">;

class MoE_StaticOf<Type element, list<int> ranks> : Type<
    And<[TensorRankOf<[element], ranks>.predicate,
         CPred<"::llvm::all_of("
               "::llvm::cast<::mlir::ShapedType>($_self).getShape(), "
               "[](int64_t size) { return size > 0; })">]>,
    !interleave(ranks, "-D or ") # "-D tensor of " # element.summary #
        " with static, positive sizes",
    "::mlir::RankedTensorType">;

def MoE_Rows : MoE_RowsOf<MoE_Float>;
def MoE_Indices : MoE_RowsOf<I32>;
def MoE_CallerIds : MoE_RowsOf<AnyTypeOf<[I32, I64], "i32 or i64">>;
def MoE_Counts : MoE_StaticOf<I32, [1]>;
def MoE_PerExpert : MoE_StaticOf<MoE_Float, [1]>;
def MoE_Sources : 1DTensorOf<[I32]>;
def MoE_Mask : 1DTensorOf<[I1, I8, I32, I64]>;

def MoE_Seed : Type<
    And<[1DTensorOf<[I64]>.predicate,
         CPred<"::llvm::cast<::mlir::ShapedType>($_self).getDimSize(0) == 2">]>,
    "tensor<2xi64> of a seed and an offset", "::mlir::RankedTensorType">;
def MoE_Count : 0DTensorOf<[I32]>,
    BuildableType<"::mlir::RankedTensorType::get({}, $_builder.getI32Type())">;

class MoE_Enum<string name, string summary, list<I32EnumAttrCase> cases>
    : I32EnumAttr<name, summary, cases> {
  let cppNamespace = "::moe";
}

def MoE_Score : MoE_Enum<"Score", "how a logit becomes a score", [
  I32EnumAttrCase<"Softmax", 0, "softmax">,
  I32EnumAttrCase<"Sigmoid", 1, "sigmoid">,
  I32EnumAttrCase<"SqrtSoftplus", 2, "sqrt_softplus">]>;

def MoE_GroupScore : MoE_Enum<"GroupScore", "how a group of experts is rated", [
  I32EnumAttrCase<"Max", 0, "max">,
  I32EnumAttrCase<"Top2", 1, "top2">]>;

def MoE_Renormalize : MoE_Enum<"Renormalize", "what divides the chosen scores", [
  I32EnumAttrCase<"None", 0, "none">,
  I32EnumAttrCase<"Sum", 1, "sum">,
  I32EnumAttrCase<"ClampedSum", 2, "clamped_sum">,
  I32EnumAttrCase<"PNorm", 3, "p_norm">]>;

def MoE_Sample : MoE_Enum<"Sample", "which choices are drawn at random", [
  I32EnumAttrCase<"None", 0, "none">,
  I32EnumAttrCase<"AllChoices", 1, "all_choices">,
  I32EnumAttrCase<"LaterChoices", 2, "later_choices">]>;

def MoE_Drop : MoE_Enum<"Drop", "which routes a full expert keeps", [
  I32EnumAttrCase<"ChoiceThenPosition", 0, "choice_then_position">,
  I32EnumAttrCase<"Position", 1, "position">,
  I32EnumAttrCase<"Probability", 2, "probability">,
  I32EnumAttrCase<"Random", 3, "random">]>;

def MoE_Extra : MoE_Enum<"Extra", "a further result of a gate", [
  I32EnumAttrCase<"ChosenIds", 0, "chosen_ids">,
  I32EnumAttrCase<"Counts", 1, "counts">,
  I32EnumAttrCase<"FirstChoiceLoss", 2, "first_choice_loss">,
  I32EnumAttrCase<"AllChoicesLoss", 3, "all_choices_loss">,
  I32EnumAttrCase<"ZLoss", 4, "z_loss">]>;

def MoE_Layout : MoE_Enum<"Layout", "the order of a weight matrix's axes", [
  I32EnumAttrCase<"OutIn", 0, "out_in">,
  I32EnumAttrCase<"InOut", 1, "in_out">]>;

def MoE_Side : MoE_Enum<"Side", "one of a product's two operands", [
  I32EnumAttrCase<"Lhs", 0, "lhs">,
  I32EnumAttrCase<"Rhs", 1, "rhs">]>;

def MoE_Holding : MoE_Enum<"Holding", "what a rank holds of a tensor", [
  I32EnumAttrCase<"Whole", 0, "whole">,
  I32EnumAttrCase<"Tokens", 1, "tokens">,
  I32EnumAttrCase<"Local", 2, "local">,
  I32EnumAttrCase<"Partial", 3, "partial">,
  I32EnumAttrCase<"Seed", 4, "seed">]>;

def MoE_IndexKind : MoE_Enum<"IndexKind", "what an index refers to", [
  I32EnumAttrCase<"Expert", 0, "expert">,
  I32EnumAttrCase<"Slot", 1, "slot">]>;

#endif // MOE_DIALECT_MOEBASE_TD
