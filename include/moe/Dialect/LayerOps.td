// The ops in which users write a layer.

#ifndef MOE_DIALECT_LAYEROPS_TD
#define MOE_DIALECT_LAYEROPS_TD

include "moe/Dialect/MoEBase.td"

def MoE_GateOp
    : MoE_InferredOp<"gate", [AttrSizedOperandSegments, MoE_NamesResults]> {
  let summary = "Chooses each token's experts and weighs them";
  let description = [{
    From `logits` z [T, E] it gives `ids` [T, k] and f32 `weights` [T, k]. It
    computes in f32, in these steps:

    1. The `score` s is softmax(z), sigmoid(z) or sqrt(softplus(z)).
    2. Experts are ranked by s + `selection_bias`. The bias never enters a
       weight.
    3. `groups` cuts the experts into equal runs, and only the best `keep` of
       them can be chosen from. `group_score` rates a run by its best key
       (`max`) or by the sum of its best two (`top2`).
    4. The `top_k` best experts are chosen, best first. The lower id wins a tie,
       among groups too. With `given_ids` those are taken instead.
    5. `renormalize` divides w = s[ids] by Σw + `epsilon` (`sum`), by
       max(Σw, `epsilon`) (`clamped_sum`) or by its `p`-norm (`p_norm`). This is
       done in log space, so scores that underflow keep their ratios.
    6. The weights are multiplied by `scale` and by `expert_scale`[ids].
    7. An expert keeps at most `capacity` routes. First choices queue first,
       each rank of choice in token order. The other routes become empty.

    An empty route has id -1 and weight 0. An expert whose logit is -inf, or
    whose bias is -inf or NaN, is never chosen and adds nothing to its group's
    rating. A token with a NaN or +inf logit gets the lowest ids and NaN
    weights, so that the fault shows in its output. `given_ids` are kept in both
    cases, and one outside [-1, E) is an error at run time.

    ```mlir
    %ids, %weights = moe.gate %logits top_k 8 score sigmoid
        selection_bias(%bias : tensor<256xf32>)
        groups 8 keep 4 group_score top2 renormalize sum scale 2.5
        : tensor<?x256xf32>
    ```
  }];
  let arguments = (ins
    MoE_Rows:$logits,
    Optional<MoE_PerExpert>:$selection_bias,
    Optional<MoE_CallerIds>:$given_ids,
    Optional<MoE_PerExpert>:$expert_scale,
    I64Attr:$top_k,
    DefaultValuedAttr<MoE_Score, "::moe::Score::Softmax">:$score,
    OptionalAttr<I64Attr>:$groups,
    OptionalAttr<I64Attr>:$keep,
    DefaultValuedAttr<MoE_GroupScore, "::moe::GroupScore::Max">:$group_score,
    DefaultValuedAttr<MoE_Renormalize, "::moe::Renormalize::None">:$renormalize,
    OptionalAttr<F32Attr>:$epsilon,
    OptionalAttr<F32Attr>:$p,
    OptionalAttr<F32Attr>:$scale,
    OptionalAttr<I64Attr>:$capacity);
  let results = (outs MoE_Indices:$ids, MoE_RowsOf<F32>:$weights);
  let assemblyFormat = [{
    $logits `top_k` $top_k
    oilist(`score` $score
         | `selection_bias` `(` $selection_bias `:` type($selection_bias) `)`
         | `groups` $groups | `keep` $keep | `group_score` $group_score
         | `given_ids` `(` $given_ids `:` type($given_ids) `)`
         | `renormalize` $renormalize | `epsilon` $epsilon | `p` $p
         | `scale` $scale
         | `expert_scale` `(` $expert_scale `:` type($expert_scale) `)`
         | `capacity` $capacity)
    attr-dict `:` type($logits)
  }];
  let hasVerifier = 1;
  let hasCanonicalizer = 1;
  let extraClassDeclaration = [{
    int64_t getNumExperts() { return getLogits().getType().getDimSize(1); }
  }];
}

def MoE_DispatchOp : MoE_InferredOp<"dispatch", [MoE_NamesResults]> {
  let summary = "Copies each token to its experts' rows";
  let description = [{
    From `x` [T, H] and `ids` [T, k] it gives `rows` [T·k, H], grouped by expert
    and in token order within an expert; `counts` [E]; and `slots` [T, k], each
    route's row. With `weights` [T, k], each row is multiplied by its route's
    weight.

    The ids may come from anywhere, and a token may name an expert twice. Id -1
    is an empty route: its slot is -1 and it leaves a dead row of zeros. Any
    other id outside [0, E) is an error at run time.

    ```mlir
    %rows, %counts, %slots = moe.dispatch %x by %ids experts 128
        : tensor<?x2048xbf16>, tensor<?x8xi32>
    ```
  }];
  let arguments = (ins MoE_Rows:$x, MoE_CallerIds:$ids,
                       Optional<MoE_Rows>:$weights, I64Attr:$experts);
  let results = (outs MoE_Rows:$rows, MoE_Counts:$counts, MoE_Indices:$slots);
  let assemblyFormat = [{
    $x `by` $ids (`weights` $weights^)? `experts` $experts attr-dict
    `:` type($x) `,` type($ids) (`,` type($weights)^)?
  }];
  let hasVerifier = 1;
  let hasCanonicalizer = 1;
}

def MoE_ExpertMatmulOp : MoE_InferredOp<"expert_matmul"> {
  let summary = "Multiplies each expert's rows by that expert's weights";
  let description = [{
    `rows` is [R, K]. `weights` is [E, N, K], as PyTorch stores a linear layer,
    or [E, K, N] with `layout in_out`. For a row r of expert e,

        result[r, n] = Σₖ rows[r, k] · weights[e, n, k] + bias[e, n]

    summed in f32 and rounded once to the type of `rows`. Dead rows give zeros.
    A negative count, or a total above R, is an error at run time.

    ```mlir
    %up = moe.expert_matmul %rows, %w groups %counts
        : tensor<?x2048xbf16>, tensor<128x768x2048xbf16>
    ```
  }];
  let arguments = (ins
    MoE_Rows:$rows, MoE_StaticOf<MoE_Float, [3]>:$weights, MoE_Counts:$counts,
    Optional<MoE_StaticOf<MoE_Float, [2]>>:$bias,
    DefaultValuedAttr<MoE_Layout, "::moe::Layout::OutIn">:$layout);
  let results = (outs MoE_Rows:$result);
  let assemblyFormat = [{
    $rows `,` $weights `groups` $counts (`bias` $bias^)? (`layout` $layout^)?
    attr-dict `:` type($rows) `,` type($weights)
    `` custom<CountsType>(ref(type($weights)), type($counts)) (`,` type($bias)^)?
  }];
  let hasVerifier = 1;
  let hasCanonicalizer = 1;
}

def MoE_CombineOp : MoE_InferredOp<"combine"> {
  let summary = "Sums each token's rows, times their weights";
  let description = [{
    From `rows` [R, H], `slots` [T, k] and `weights` [T, k], which default to 1,

        result[t, :] = Σⱼ weights[t, j] · rows[slots[t, j], :]

    summed in f32 in the order of j and rounded once to the type of `rows`.
    Slot -1 is skipped, whatever its weight. Any other slot outside [0, R) is an
    error at run time.

    ```mlir
    %y = moe.combine %down at %slots weights %weights
        : tensor<?x2048xbf16>, tensor<?x8xi32>, tensor<?x8xf32>
    ```
  }];
  let arguments = (ins MoE_Rows:$rows, MoE_Indices:$slots,
                       Optional<MoE_Rows>:$weights);
  let results = (outs MoE_Rows:$result);
  let assemblyFormat = [{
    $rows `at` $slots (`weights` $weights^)? attr-dict
    `:` type($rows) `,` type($slots) (`,` type($weights)^)?
  }];
  let hasVerifier = 1;
  let hasCanonicalizer = 1;
}

def MoE_Communicator : Resource<"::moe::CommunicatorResource">;

def MoE_AllToAllOp : MoE_Op<"all_to_all", [
    InferTypeOpAdaptor, MemoryEffects<[MemWrite<MoE_Communicator>]>]> {
  let summary = "Sends rows to the ranks that hold their experts, or back";
  let description = [{
    Each of `ranks` ranks holds a run of E / `ranks` experts. From this rank's
    `rows` and `counts` [E], the op gives the rows that all ranks have for this
    rank's experts, grouped by expert and then by sender, and their counts
    [E / `ranks`].

    With `back` it takes rows in that order and the same `counts` [E] that went
    out, returns each row to its place on its sender, and gives `counts` again.

    Every rank must enter the same exchanges in the same order, so the op writes
    to the communicator: it is never merged, moved past another or deleted.
    With one rank it returns its operands; more cannot be compiled yet.

    ```mlir
    %local, %local_counts = moe.all_to_all %rows, %counts ranks 4
        : tensor<?x2048xbf16>, tensor<128xi32>
    ```
  }];
  let arguments = (ins MoE_Rows:$rows, MoE_Counts:$counts, I64Attr:$ranks,
                       UnitAttr:$back);
  let results = (outs MoE_Rows:$result_rows, MoE_Counts:$result_counts);
  let assemblyFormat = [{
    (`back` $back^)? $rows `,` $counts `ranks` $ranks attr-dict
    `:` type($rows) `,` type($counts)
  }];
}

#endif // MOE_DIALECT_LAYEROPS_TD
