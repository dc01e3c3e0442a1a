// How a program and its tensors are spread over ranks.

#ifndef MOE_DIALECT_ATTRIBUTES_TD
#define MOE_DIALECT_ATTRIBUTES_TD

include "mlir/IR/AttrTypeBase.td"
include "moe/Dialect/MoEBase.td"

class MoE_Attr<string name, string attrMnemonic> : AttrDef<MoE_Dialect, name> {
  let mnemonic = attrMnemonic;
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def MoE_GridAttr : MoE_Attr<"Grid", "grid"> {
  let summary = "The ranks that run a module, as its `moe.grid`";
  let description = [{
    Rank e · `tensor` + t holds run number e of the experts, and slice t of
    each. The batch is cut into `expert` shards, and ranks with the same e have
    the same one. With `sequence`, every rank has a shard of its own.
  }];
  let parameters = (ins DefaultValuedParameter<"int64_t", "1">:$expert,
                        DefaultValuedParameter<"int64_t", "1">:$tensor,
                        DefaultValuedParameter<"bool", "false">:$sequence);
  let extraClassDeclaration = [{
    int64_t countRanks() const { return getExpert() * getTensor(); }
    int64_t countShards() const {
      return getSequence() ? countRanks() : getExpert();
    }
  }];
}

def MoE_PlacementAttr : MoE_Attr<"Placement", "placement"> {
  let summary = "What a rank holds of a tensor, as its `moe.placement`";
  let description = [{
    | `kind` | Each rank holds |
    | --- | --- |
    | `whole` | The tensor, but for the axes below. This is the default |
    | `tokens` | The rows of its shard of the batch |
    | `local` | A value of its shard, such as a loss or a saved tensor |
    | `partial` | A term of a sum over the grid's `expert` axis, as a router's gradient is |
    | `seed` | A seed, whose offset counts the tokens of earlier shards too |

    `expert_axis` is cut into equal runs over the grid's `expert` axis. Each of
    the `blocks` equal blocks of `tensor_axis` is cut over its `tensor` axis.
    If the two are one axis, the blocks are those of a run.
  }];
  let parameters = (ins
    EnumParameter<MoE_Holding>:$kind,
    OptionalParameter<"std::optional<unsigned>">:$expert_axis,
    OptionalParameter<"std::optional<unsigned>">:$tensor_axis,
    DefaultValuedParameter<"int64_t", "1">:$blocks);
  let assemblyFormat = [{
    `<` $kind (`,` struct($expert_axis, $tensor_axis, $blocks)^)? `>`
  }];
  let builders = [AttrBuilder<(ins "Holding":$kind), [{
    return $_get($_ctxt, kind, std::nullopt, std::nullopt, 1);
  }]>];
}

def MoE_PipelineAttr : MoE_Attr<"Pipeline", "pipeline"> {
  let summary = "How exchanges are cut, as a function's `moe.pipeline`";
  let description = [{
    A rank takes its received tokens in `chunks`, and its experts in up to
    `groups` groups. With two `streams`, rows go back on one of their own.
  }];
  let parameters = (ins DefaultValuedParameter<"int64_t", "1">:$chunks,
                        DefaultValuedParameter<"int64_t", "1">:$groups,
                        DefaultValuedParameter<"int64_t", "1">:$streams);
  let extraClassDeclaration = [{
    static constexpr int64_t maxParts = 256, maxStreams = 2;
  }];
}

#endif // MOE_DIALECT_ATTRIBUTES_TD
