// What fusion leaves, beside `moe.route` and `moe.outer_product`. Each stage
// becomes one kernel.

#ifndef MOE_DIALECT_STAGEOPS_TD
#define MOE_DIALECT_STAGEOPS_TD

include "moe/Dialect/MoEBase.td"

def MoE_MatmulStageOp : MoE_Op<"matmul_stage", [
    AttrSizedOperandSegments, RecursiveMemoryEffects, SingleBlock]> {
  let summary = "One or two products of the same rows, and their epilogue";
  let description = [{
    Multiplies `lhs` by each of `weights`, which have one type. With `groups`
    they are 3-D and the rows are ragged, as for `moe.expert_matmul`, but dead
    rows of the results are not written unless `zero_dead_rows` is set. Without,
    they are 2-D. With `gather`, row r is row `sources`[r] / k of `lhs`. With
    `plus`, the second weights multiply those rows instead, and the two products
    make one sum.

    The region takes the f32 sums for one row and column, and one element of
    each of `ins`, found by `indexing_maps` from (row, column, expert, token,
    choice). The last two need `gather`. For products of N columns, a result's
    width says what it takes of the values that the region yields:

    | Width | Takes |
    | --- | --- |
    | N | One value, as its element |
    | 2N | Two values, placed as by `moe.join`, with this op's `interleaved` |
    | ⌈N / 32⌉ | One f32 value, summed over each 32 columns in a fixed order |

    `batch_invariant` demands one order of summation for every row count and
    for packed and plain weights, since a selection reads the result.

    ```mlir
    %hidden = moe.matmul_stage %x : tensor<?x64xf32>
        weights(%gate, %up : tensor<8x32x64xf32>, tensor<8x32x64xf32>)
        groups(%counts : tensor<8xi32>) gather(%sources : tensor<?xi32>) k 2 {
    ^bb0(%g: f32, %u: f32):
      %product = arith.mulf %g, %u : f32
      moe.yield %product : f32
    } -> tensor<?x32xf32>
    ```
  }];
  let arguments = (ins
    MoE_Rows:$lhs, Optional<MoE_Rows>:$second_lhs,
    Variadic<MoE_StaticOf<MoE_Float, [2, 3]>>:$weights,
    Optional<MoE_Counts>:$counts, Optional<MoE_Sources>:$sources,
    Variadic<AnyRankedTensor>:$ins,
    DefaultValuedAttr<MoE_Layout, "::moe::Layout::OutIn">:$layout,
    DefaultValuedAttr<I64Attr, "1">:$k,
    OptionalAttr<AffineMapArrayAttr>:$indexing_maps,
    UnitAttr:$batch_invariant, UnitAttr:$interleaved, UnitAttr:$zero_dead_rows);
  let results = (outs Variadic<MoE_Rows>:$results);
  let regions = (region SizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    $lhs `:` type($lhs) (`plus` `(` $second_lhs^ `:` type($second_lhs) `)`)?
    `weights` `(` $weights `:` type($weights) `)`
    (`layout` $layout^)? (`groups` `(` $counts^ `:` type($counts) `)`)?
    (`gather` `(` $sources^ `:` type($sources) `)`)? (`k` $k^)?
    (`ins` `(` $ins^ `:` type($ins) `)`)? (`at` $indexing_maps^)?
    (`batch_invariant` $batch_invariant^)? (`interleaved` $interleaved^)?
    (`zero_dead_rows` $zero_dead_rows^)?
    attr-dict-with-keyword $epilogue `->` type($results)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The dimensions of `indexing_maps`.
    enum Axis : unsigned { Row, Column, Expert, Token, Choice, NumAxes };

    /// The columns that each element of a result of row sums covers.
    static constexpr int64_t summedColumns = 32;

    /// A result, and what it takes of the yielded values from `firstValue` on.
    struct Output {
      enum Kind { Whole, Pair, RowSums };
      ::mlir::TypedValue<::mlir::RankedTensorType> tensor;
      Kind kind;
      unsigned firstValue;

      unsigned countValues() const { return kind == Pair ? 2 : 1; }
    };
    ::llvm::SmallVector<Output> getOutputs();
    /// Whether the only result is `Whole`.
    bool hasPlainResult();

    /// The columns of each product.
    int64_t getWidth();
    /// The sums that the region takes.
    unsigned countSums() { return getSecondLhs() ? 1 : getWeights().size(); }
    ::mlir::RankedTensorType getWeightsType() {
      return ::llvm::cast<::mlir::RankedTensorType>(getWeights()[0].getType());
    }
    ::llvm::SmallVector<::mlir::AffineMap> getIndexingMapsArray() {
      if (!getIndexingMapsAttr())
        return {};
      return ::llvm::to_vector(
          getIndexingMapsAttr().getAsValueRange<::mlir::AffineMapAttr>());
    }
  }];
}

def MoE_PositionOp : MoE_Op<"position", [Pure, HasParent<"MatmulStageOp">]> {
  let summary = "The row (0) or column (1) that an epilogue computes";
  let description = [{
    With it an epilogue can look up other tensors, as when a combine is added to
    a shared expert's last product.
  }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<1>]>:$dim);
  let results = (outs Index:$result);
  let assemblyFormat = "$dim attr-dict";
}

def MoE_RowStageOp : MoE_Op<"row_stage", [
    RecursiveMemoryEffects, SingleBlock, NoRegionArguments]> {
  let summary = "Ops that run together, one row at a time";
  let description = [{
    The region holds `linalg.generic` and `moe.top_k` ops with the same number
    of rows, and views of their results. Each reads only its own row of what the
    region computes, so values that are not yielded never reach memory.

    ```mlir
    %ids = moe.row_stage -> tensor<?x2xi32> {
      %best = moe.top_k %keys k 2 : tensor<?x8xf32>
      moe.yield %best : tensor<?x2xi32>
    }
    ```
  }];
  let results = (outs Variadic<AnyRankedTensor>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "`->` type($results) attr-dict-with-keyword $region";
  let hasVerifier = 1;
}

def MoE_YieldOp : MoE_Op<"yield", [
    Pure, Terminator, ParentOneOf<["MatmulStageOp", "RowStageOp"]>]> {
  let summary = "Ends a stage's region";
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

#endif // MOE_DIALECT_STAGEOPS_TD
