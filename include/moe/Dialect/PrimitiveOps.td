// The ops, beside upstream's, into which a layer decomposes.

#ifndef MOE_DIALECT_PRIMITIVEOPS_TD
#define MOE_DIALECT_PRIMITIVEOPS_TD

include "moe/Dialect/MoEBase.td"

def MoE_TopKOp : MoE_InferredOp<"top_k"> {
  let summary = "Finds the columns of each row's largest keys";
  let description = [{
    From `keys` [T, N] it gives `ids` [T, k], largest first. The lower column
    wins a tie, and -0 equals 0. A key that is -inf or NaN is never chosen, and
    places left over hold -1.

    ```mlir
    %ids = moe.top_k %keys k 8 : tensor<?x128xf32>
    ```
  }];
  let arguments = (ins MoE_RowsOf<F32>:$keys, I64Attr:$k);
  let results = (outs MoE_Indices:$ids);
  let assemblyFormat = "$keys `k` $k attr-dict `:` type($keys)";
}

def MoE_SinkhornOp : MoE_InferredOp<"sinkhorn", [MoE_NamesResults]> {
  let summary = "Finds the shifts of the logits that even out the experts' load";
  let description = [{
    From `logits` z [T, E] it gives `shifts` [E], which are log v, and the number
    of `passes` made. Starting from v = 1, each pass computes

        share[e] = the mean over t of softmax(z[t, :] + log v)[e]
        v[e] ← (1 / E) / (share[e] / v[e] + 10⁻⁸)

    It stops once the mean change of v is at most `tolerance`, or after
    `max_passes`. Rows with a NaN, a +inf or only -inf are left out of the mean.

    ```mlir
    %shifts, %passes = moe.sinkhorn %logits max_passes 20 : tensor<?x8xf32>
    ```
  }];
  let arguments = (ins MoE_Rows:$logits,
                       DefaultValuedAttr<I64Attr, "100">:$max_passes,
                       DefaultValuedAttr<F32Attr, "1e-4f">:$tolerance);
  let results = (outs MoE_StaticOf<F32, [1]>:$shifts, MoE_Count:$passes);
  let assemblyFormat = [{
    $logits oilist(`max_passes` $max_passes | `tolerance` $tolerance)
    attr-dict `:` type($logits)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// What bounds v for an expert that no token wants.
    static constexpr float epsilon = 1e-8f;
    /// Each pass costs launches, even once the iteration has stopped.
    static constexpr int64_t passLimit = 10000;
  }];
}

def MoE_KeepBestOp : MoE_InferredOp<"keep_best"> {
  let summary = "Marks the rows with each expert's largest keys";
  let description = [{
    From `keys` [R], grouped by `counts` as dispatched rows are, it gives an i32
    [R] that is 1 for the `capacity` largest keys of each expert, and 0 for the
    others and for dead rows. The earlier row wins a tie, -0 equals 0, and NaN
    counts as -inf. A negative count, or a total above R, is an error at run time.

    ```mlir
    %kept = moe.keep_best %keys groups %counts capacity %most
        : tensor<?xf32>, tensor<8xi32>
    ```
  }];
  let arguments = (ins 1DTensorOf<[F32]>:$keys, MoE_Counts:$counts,
                       MoE_Count:$capacity);
  let results = (outs 1DTensorOf<[I32]>:$kept);
  let assemblyFormat = [{
    $keys `groups` $counts `capacity` $capacity attr-dict
    `:` type($keys) `,` type($counts)
  }];
}

def MoE_RouteOp : MoE_InferredOp<"route", [MoE_NamesResults]> {
  let summary = "Sorts routes by expert, stably";
  let description = [{
    From `ids` [T, k], each in [-1, E), it gives `counts` [E]; `slots` [T, k],
    each route's row or -1; and their inverse `sources` [T·k], which holds
    t·k + j for the row of route (t, j), and -1 for a dead row.

    An expert's routes are in the order of t and then j, or with `by_choice` in
    the order of j and then t. `sparsity` is a hint that only about one route in
    so many is live.

    ```mlir
    %counts, %slots, %sources = moe.route %ids experts 128 : tensor<?x8xi32>
    ```
  }];
  let arguments = (ins MoE_Indices:$ids, I64Attr:$experts, UnitAttr:$by_choice,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">:$sparsity);
  let results = (outs MoE_Counts:$counts, MoE_Indices:$slots,
                      MoE_Sources:$sources);
  let assemblyFormat = [{
    $ids `experts` $experts (`by_choice` $by_choice^)?
    (`sparsity` $sparsity^)? attr-dict `:` type($ids)
  }];
}

def MoE_GatherOp : MoE_InferredOp<"gather"> {
  let summary = "Copies to each row the token that it came from";
  let description = [{
    With `sources` from `moe.route`, and t and j the quotient and remainder of
    `sources`[r] by k, `result`[r, :] = `weights`[t, j] · `x`[t, :]. The weights
    default to 1. Dead rows are zero.

    ```mlir
    %rows = moe.gather %x at %sources k 8 : tensor<?x2048xbf16>, tensor<?xi32>
    ```
  }];
  let arguments = (ins MoE_Rows:$x, MoE_Sources:$sources,
                       Optional<MoE_Rows>:$weights, I64Attr:$k);
  let results = (outs MoE_Rows:$result);
  let assemblyFormat = [{
    $x `at` $sources (`weights` $weights^)? `k` $k attr-dict
    `:` type($x) `,` type($sources) (`,` type($weights)^)?
  }];
  let hasVerifier = 1;
}

def MoE_CheckIndexOp : MoE_Op<"check_index", [NoMemoryEffect]> {
  let summary = "Narrows a caller's index, after checking its range";
  let description = [{
    Gives `index` as an i32 if it lies in [-1, `bound`). Otherwise it gives -1,
    and the call fails with an error that names the `kind` and the value.

    ```mlir
    %id = moe.check_index expert %raw below %experts : i64
    ```
  }];
  let arguments = (ins MoE_IndexKind:$kind, AnyTypeOf<[I32, I64]>:$index,
                       Index:$bound);
  let results = (outs I32:$result);
  let assemblyFormat = "$kind $index `below` $bound attr-dict `:` type($index)";
}

#endif // MOE_DIALECT_PRIMITIVEOPS_TD
