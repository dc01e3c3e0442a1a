// The ops that differentiation reads or leaves.

#ifndef MOE_DIALECT_GRADIENTOPS_TD
#define MOE_DIALECT_GRADIENTOPS_TD

include "moe/Dialect/MoEBase.td"

def MoE_DetachOp : MoE_Op<"detach", [Pure, SameOperandsAndResultType]> {
  let summary = "Gives its operand, and passes no gradient back";
  let description = [{
    ```mlir
    %fixed = moe.detach %scores : tensor<?x8xf32>
    ```
  }];
  let arguments = (ins AnyRankedTensor:$input);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def MoE_OuterProductOp
    : MoE_Op<"outer_product", [Pure, AttrSizedOperandSegments]> {
  let summary = "Sums the outer products of each expert's rows";
  let description = [{
    From `lhs` [R, M] and `rhs` [R, N] it gives a weight's gradient:

        result[e, m, n] = onto[e, m, n] + Σᵣ lhs[r, m] · rhs[r, n]

    over the rows r of expert e, summed in f32 and rounded once. An expert with
    no rows gets `onto`, which defaults to zeros. Without `groups` all rows are
    summed, and the result is [M, N].

    It is also a stage, to which fusion adds `onto` and `gather`. With `gather`,
    row r of the operand that `side` names is its row `sources`[r] / k.

    ```mlir
    %dw = moe.outer_product %dy, %rows : tensor<?x32xbf16>, tensor<?x64xbf16>
        groups(%counts : tensor<8xi32>) -> tensor<8x32x64xbf16>
    ```
  }];
  let arguments = (ins
    MoE_Rows:$lhs, MoE_Rows:$rhs, Optional<MoE_Counts>:$counts,
    Optional<MoE_Sources>:$sources,
    Optional<MoE_StaticOf<MoE_Float, [2, 3]>>:$onto,
    DefaultValuedAttr<MoE_Side, "::moe::Side::Rhs">:$side,
    DefaultValuedAttr<I64Attr, "1">:$k);
  let results = (outs MoE_StaticOf<MoE_Float, [2, 3]>:$result);
  let builders = [OpBuilder<(ins "::mlir::Type":$element, "::mlir::Value":$lhs,
                                 "::mlir::Value":$rhs, "::mlir::Value":$counts)>];
  let assemblyFormat = [{
    $lhs `,` $rhs `:` type($lhs) `,` type($rhs)
    (`groups` `(` $counts^ `:` type($counts) `)`)?
    (`gather` `(` $sources^ `:` type($sources) `)`)? (`k` $k^)? (`side` $side^)?
    (`onto` `(` $onto^ `:` type($onto) `)`)? attr-dict `->` type($result)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    ::mlir::Value getFactor(Side side) {
      return side == Side::Lhs ? getLhs() : getRhs();
    }
    bool gathers(Side side) { return getSources() && getSide() == side; }
    /// An operand with one row for each term of the sums.
    ::mlir::Value getSummedRows() {
      return getFactor(gathers(Side::Lhs) ? Side::Rhs : Side::Lhs);
    }
  }];
}

def MoE_RouteDotOp : MoE_InferredOp<"route_dot"> {
  let summary = "Multiplies each token by each of its rows";
  let description = [{
    From `x` [T, H], `rows` [R, H] and `slots` [T, k] it gives the f32 gradient
    of the routes' weights:

        result[t, j] = Σₕ x[t, h] · rows[slots[t, j], h]

    Slot -1 gives 0. Any other slot outside [0, R) is an error at run time.

    ```mlir
    %dw = moe.route_dot %dy, %down at %slots
        : tensor<?x64xbf16>, tensor<?x64xbf16>, tensor<?x2xi32>
    ```
  }];
  let arguments = (ins MoE_Rows:$x, MoE_Rows:$rows, MoE_Indices:$slots);
  let results = (outs MoE_RowsOf<F32>:$result);
  let assemblyFormat = [{
    $x `,` $rows `at` $slots attr-dict
    `:` type($x) `,` type($rows) `,` type($slots)
  }];
  let hasVerifier = 1;
}

def MoE_JoinOp : MoE_InferredOp<"join", [AllTypesMatch<["first", "second"]>]> {
  let summary = "Puts the columns of two matrices side by side";
  let description = [{
    From two [R, N] it gives [R, 2N]: all of `first` and then all of `second`,
    or with `interleaved` a column of each in turn. It is the gradient of a
    product that holds both the gate and the up projection.

    ```mlir
    %both = moe.join interleaved %dgate, %dup : tensor<?x32xbf16>
    ```
  }];
  let arguments = (ins MoE_Rows:$first, MoE_Rows:$second, UnitAttr:$interleaved);
  let results = (outs MoE_Rows:$result);
  let assemblyFormat = [{
    (`interleaved` $interleaved^)? $first `,` $second attr-dict `:` type($first)
  }];
}

def MoE_ZeroDeadRowsOp
    : MoE_Op<"zero_dead_rows", [Pure, AllTypesMatch<["rows", "result"]>]> {
  let summary = "Replaces the rows that no expert owns by zeros";
  let description = [{
    What it reads need not have defined dead rows, so that stages can skip them.

    ```mlir
    %saved = moe.zero_dead_rows %up groups %counts
        : tensor<?x32xbf16>, tensor<8xi32>
    ```
  }];
  let arguments = (ins MoE_Rows:$rows, MoE_Counts:$counts);
  let results = (outs MoE_Rows:$result);
  let assemblyFormat =
      "$rows `groups` $counts attr-dict `:` type($rows) `,` type($counts)";
}

def MoE_RoundedOp : MoE_Op<"rounded", [
    Pure, SameOperandsAndResultType, Elementwise, Vectorizable]> {
  let summary = "Keeps fusion from dropping the rounding of an element";
  let description = [{
    It gives its operand. Whatever a backward pass may read passes through it,
    so that a value has the same bits whether it is saved or recomputed.

    ```mlir
    %kept = moe.rounded %product : bf16
    ```
  }];
  let arguments = (ins AnyTypeOf<[BF16, F16]>:$input);
  let results = (outs AnyTypeOf<[BF16, F16]>:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

#endif // MOE_DIALECT_GRADIENTOPS_TD
