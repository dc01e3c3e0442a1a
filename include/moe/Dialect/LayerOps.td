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

    1. A token whose `mask` is 0 has only empty routes, whatever its logits.
    2. The `score` s is softmax(z), sigmoid(z) or sqrt(softplus(z)).
    3. Experts are ranked by s + `selection_bias`, or with `sinkhorn` by z plus
       the shifts of `moe.sinkhorn`, which makes at most `max_passes` (100).
    4. `groups` cuts the experts into equal runs, and only the best `keep` of
       them can be chosen from. `group_score` rates a run by its best key
       (`max`) or by the sum of its best two (`top2`).
    5. The `top_k` best experts are chosen, best first. The lower id wins a tie,
       among groups too. `sample` adds Gumbel noise to z for `all_choices`, or
       for the `later_choices` after the first, which draws them from softmax(z)
       without replacement. With `given_ids` those are taken instead. Bias,
       shifts and noise never enter a weight or a loss.
    6. `renormalize` divides w = s[ids] by Σw + `epsilon` (`sum`), by
       max(Σw, `epsilon`) (`clamped_sum`) or by its `p`-norm (`p_norm`). This is
       done in log space, so scores that underflow keep their ratios. With
       `after_drop`, w holds only the routes that step 8 keeps.
    7. The weights are multiplied by `scale` and by `expert_scale`[ids].
    8. An expert keeps at most C routes, and the others become empty. C is
       `capacity`, or ⌈f32(T / E) · f32(k · `capacity_factor`)⌉ but at least
       `min_capacity`. T includes masked tokens. With neither, all are kept.

    | `drop` | A full expert keeps |
    | --- | --- |
    | `choice_then_position` (default) | First choices in token order, then second choices, and so on |
    | `position` | The earliest tokens |
    | `probability` | The largest scores s, and the earlier token at a tie |
    | `random` | The largest of uniform keys, likewise |

    Noise is what `moe.random` gives for `seed`, in stream 1 for `sample` and in
    stream 2 for `drop random`. `sample_noise` and `drop_keys`, both [T, E],
    replace it.

    With `evaluation`, `eval_capacity_factor` replaces `capacity_factor` if it is
    given, `sample` and `sinkhorn` are off, and `drop random` without `drop_keys`
    is the default rule.

    `returns` adds results, in its own order. None of them sees a drop. Below, n
    is the number of tokens that are not masked, means are over those, and
    p = softmax(z) whatever the `score`. A loss is a `tensor<f32>`, and is 0 if
    n is.

    | `returns` | Value |
    | --- | --- |
    | `chosen_ids` | [T, k]: the ids of step 5, which `given_ids` can replay |
    | `counts` | [E]: the routes that ask for each expert |
    | `first_choice_loss` | E · Σₑ mean(p[:, e]) · (tokens whose first choice is e) / n |
    | `all_choices_loss` | E · Σₑ mean(p[:, e]) · `counts`[e] / (k · n) |
    | `z_loss` | mean((log Σₑ exp z[:, e])²) |

    An empty route has id -1 and weight 0. An expert whose logit is -inf, or
    whose bias is -inf or NaN, is never chosen and adds nothing to its group's
    rating. A token whose logits are all -inf adds 0 to a mean. A token with a
    NaN or +inf logit gets the lowest ids and NaN weights, and makes the losses
    NaN, so that the fault shows. `given_ids` are kept in all these cases, and
    one outside [-1, E) is an error at run time.

    ```mlir
    %ids, %weights = moe.gate %logits top_k 8 score sigmoid
        selection_bias(%bias : tensor<256xf32>)
        groups 8 keep 4 group_score top2 renormalize sum scale 2.5
        : tensor<?x256xf32>

    %ids, %weights, %counts, %loss = moe.gate %logits top_k 2
        mask(%used : tensor<?xi8>) sample later_choices seed(%seed : tensor<2xi64>)
        renormalize sum after_drop capacity_factor 1.25 min_capacity 4
        returns(counts, first_choice_loss) : tensor<?x8xf32>
    ```
  }];
  let arguments = (ins
    MoE_Rows:$logits,
    Optional<MoE_PerExpert>:$selection_bias,
    Optional<MoE_CallerIds>:$given_ids,
    Optional<MoE_PerExpert>:$expert_scale,
    Optional<MoE_Mask>:$mask,
    Optional<MoE_Seed>:$seed,
    Optional<MoE_Rows>:$sample_noise,
    Optional<MoE_Rows>:$drop_keys,
    I64Attr:$top_k,
    DefaultValuedAttr<MoE_Score, "::moe::Score::Softmax">:$score,
    UnitAttr:$sinkhorn,
    OptionalAttr<I64Attr>:$max_passes,
    OptionalAttr<I64Attr>:$groups,
    OptionalAttr<I64Attr>:$keep,
    DefaultValuedAttr<MoE_GroupScore, "::moe::GroupScore::Max">:$group_score,
    DefaultValuedAttr<MoE_Sample, "::moe::Sample::None">:$sample,
    DefaultValuedAttr<MoE_Renormalize, "::moe::Renormalize::None">:$renormalize,
    OptionalAttr<F32Attr>:$epsilon,
    OptionalAttr<F32Attr>:$p,
    UnitAttr:$after_drop,
    OptionalAttr<F32Attr>:$scale,
    OptionalAttr<I64Attr>:$capacity,
    OptionalAttr<F64Attr>:$capacity_factor,
    OptionalAttr<F64Attr>:$eval_capacity_factor,
    OptionalAttr<I64Attr>:$min_capacity,
    DefaultValuedAttr<MoE_Drop, "::moe::Drop::ChoiceThenPosition">:$drop,
    UnitAttr:$evaluation,
    OptionalAttr<TypedArrayAttrBase<MoE_Extra, "further results of a gate">>:$returns);
  let results = (outs MoE_Indices:$ids, MoE_RowsOf<F32>:$weights,
                      Variadic<RankedTensorOf<[I32, F32]>>:$extras);
  let skipDefaultBuilders = 1;
  let builders = [OpBuilder<(ins "::mlir::Value":$logits, "int64_t":$topK)>];
  let assemblyFormat = [{
    $logits `top_k` $top_k
    oilist(`mask` `(` $mask `:` type($mask) `)`
         | `score` $score
         | `selection_bias` `(` $selection_bias `:` type($selection_bias) `)`
         | `sinkhorn` $sinkhorn | `max_passes` $max_passes
         | `groups` $groups | `keep` $keep | `group_score` $group_score
         | `sample` $sample
         | `sample_noise` `(` $sample_noise `:` type($sample_noise) `)`
         | `seed` `(` $seed `:` type($seed) `)`
         | `given_ids` `(` $given_ids `:` type($given_ids) `)`
         | `renormalize` $renormalize | `epsilon` $epsilon | `p` $p
         | `after_drop` $after_drop | `scale` $scale
         | `expert_scale` `(` $expert_scale `:` type($expert_scale) `)`
         | `capacity` $capacity | `capacity_factor` $capacity_factor
         | `eval_capacity_factor` $eval_capacity_factor
         | `min_capacity` $min_capacity | `drop` $drop
         | `drop_keys` `(` $drop_keys `:` type($drop_keys) `)`
         | `evaluation` $evaluation
         | `returns` `` custom<Extras>($returns))
    attr-dict `:` type($logits)
  }];
  let hasVerifier = 1;
  let hasCanonicalizer = 1;
  let extraClassDeclaration = [{
    /// The streams of `moe.random` that the gate draws from.
    enum Stream : uint32_t { SampleStream = 1, DropStream = 2 };

    int64_t getNumExperts() { return getLogits().getType().getDimSize(1); }
    bool hasCapacity() { return getCapacity() || getCapacityFactor(); }
    /// What each of `extras` is.
    ::llvm::SmallVector<Extra> getExtraKinds();
  }];
}

def MoE_MaskOp : MoE_Op<"mask", [Pure, AllTypesMatch<["x", "result"]>]> {
  let summary = "Replaces the rows of masked tokens by zeros";
  let description = [{
    Gives `x` [T, H], with zeros in each row whose `mask` [T] is 0. A gate's own
    mask cannot reach the product before it, where one NaN in a padding row
    would fill the router's gradient. So give every dense product this result.

    ```mlir
    %clean = moe.mask %x by %used : tensor<?x2048xbf16>, tensor<?xi8>
    ```
  }];
  let arguments = (ins MoE_Rows:$x, MoE_Mask:$mask);
  let results = (outs MoE_Rows:$result);
  let assemblyFormat = "$x `by` $mask attr-dict `:` type($x) `,` type($mask)";
  let hasVerifier = 1;
}

def MoE_RandomOp : MoE_InferredOp<"random"> {
  let summary = "Gives noise that depends only on a seed and a place";
  let description = [{
    Gives f32 noise with the shape of `like`, whose elements are not read. It is
    uniform between `from` (0) and `to` (1), or with `gumbel` it is
    -log(-log u). Every target and the reference give the same bits.

    `seed` holds a seed and an offset. Element [t, c] has u = (⌊x / 2⁹⌋ + ½) / 2²³,
    where x is the first word of Philox-4x32-10 with the seed as its key and the
    counter (offset + t in two words, c, `stream`), low words first. The offset
    thus numbers the first token: add T to it for each batch, and a token's noise
    does not depend on how the batches are cut.

    ```mlir
    %jitter = moe.random %seed like %x from 0.99 to 1.01
        : tensor<2xi64>, tensor<?x2048xbf16>
    ```
  }];
  let arguments = (ins MoE_Seed:$seed, MoE_Rows:$like, UnitAttr:$gumbel,
                       OptionalAttr<F32Attr>:$from, OptionalAttr<F32Attr>:$to,
                       DefaultValuedAttr<I32Attr, "0">:$stream);
  let results = (outs MoE_RowsOf<F32>:$result);
  let assemblyFormat = [{
    (`gumbel` $gumbel^)? $seed `like` $like
    oilist(`from` $from | `to` $to | `stream` $stream)
    attr-dict `:` type($seed) `,` type($like)
  }];
  let hasVerifier = 1;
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

#endif // MOE_DIALECT_LAYEROPS_TD
