// The ops in which ranks meet, and those that say when.

#ifndef MOE_DIALECT_COLLECTIVEOPS_TD
#define MOE_DIALECT_COLLECTIVEOPS_TD

include "moe/Dialect/MoEBase.td"

def MoE_Communicator : Resource<"::moe::CommunicatorResource">;
def MoE_Communicates : MemoryEffects<[MemWrite<MoE_Communicator>]>;

def MoE_Payload : MoE_RowsOf<AnyTypeOf<[F32, BF16, F16, I32],
                                       "f32, bf16, f16 or i32">>;
def MoE_RankCount : ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<65536>]>;
def MoE_RankStride : DefaultValuedAttr<MoE_RankCount, "1">;

def MoE_AllToAllOp : MoE_Op<"all_to_all", [
    InferTypeOpAdaptor, AttrSizedOperandSegments, MoE_Communicates]> {
  let summary = "Sends rows to the ranks that hold their experts, or back";
  let description = [{
    Each of `ranks` ranks, which are `stride` apart, holds a run of E / `ranks`
    experts. From this rank's `rows` and `counts` [E], the op gives the rows
    that all of them have for this rank's experts, grouped by expert and then by
    sender, and their counts [E / `ranks`]. The result has as many rows as
    `moe.receive_bound` says, and the dead ones are zero.

    With `back` it takes rows in that order and the same `counts` [E] that went
    out, returns each row to its place on its sender, and gives `counts` again.
    The result has `size` rows, by default as many as went out.

    Without `counts` the exchange has a fixed size, and the host never waits for
    it: `rows` is static, and each rank gets an equal run of them.

    `--moe-partition` sets `tokens`. A row is then a token that travels once to
    a rank, to up to `choices` ranks in all, and counts for its first expert
    there. Rows arrive in the order of a ring, dead rows are not written, and
    what is sent back for a row must depend on no other row.

    Every rank must enter the same exchanges in the same order, so the op writes
    to the communicator: it is never merged, moved past another or deleted.
    With one rank it returns its operands.

    ```mlir
    %local, %local_counts = moe.all_to_all %rows, %counts ranks 4
        : tensor<?x2048xbf16>, tensor<128xi32>
    ```
  }];
  let arguments = (ins
    MoE_Payload:$rows, Optional<MoE_Counts>:$counts, Optional<Index>:$size,
    MoE_RankCount:$ranks, MoE_RankStride:$stride, UnitAttr:$back,
    UnitAttr:$tokens, DefaultValuedAttr<MoE_RankCount, "1">:$choices);
  let results = (outs MoE_Payload:$result_rows,
                      Optional<MoE_Counts>:$result_counts);
  let assemblyFormat = [{
    (`back` $back^)? $rows (`,` $counts^)? (`size` $size^)? `ranks` $ranks
    oilist(`stride` $stride | `tokens` $tokens | `choices` $choices)
    attr-dict `:` type($rows) (`,` type($counts)^)?
  }];
  let extraClassDeclaration = [{
    /// Whether the two move rows between the same places, either way.
    bool sharesLayoutWith(AllToAllOp other);
    /// The counts that go to each rank.
    int64_t getExpertsPerRank() {
      return getCounts() ? getCounts().getType().getDimSize(0) / getRanks() : 1;
    }
  }];
}

def MoE_AllReduceOp : MoE_Op<"all_reduce", [
    SameOperandsAndResultType, MoE_Communicates]> {
  let summary = "Gives neighbouring ranks the sum of their tensors";
  let description = [{
    Each run of `ranks` ranks gets the same bits: the sum in f32, in the order
    of the ranks, rounded once. They all go on to compute the same, so each has
    the whole gradient of the result, which is also that of its operand.

    ```mlir
    %y = moe.all_reduce %partial ranks 2 : tensor<?x2048xbf16>
    ```
  }];
  let arguments = (ins RankedTensorOf<[MoE_Float]>:$input, MoE_RankCount:$ranks);
  let results = (outs RankedTensorOf<[MoE_Float]>:$result);
  let assemblyFormat = "$input `ranks` $ranks attr-dict `:` type($input)";
}

def MoE_FanOutOp : MoE_Op<"fan_out", [Pure, SameOperandsAndResultType]> {
  let summary = "Marks a tensor that neighbouring ranks each use for a share";
  let description = [{
    It gives its operand, which is the same on each run of `ranks` ranks. Its
    gradient is the `moe.all_reduce` of theirs.

    ```mlir
    %shared = moe.fan_out %x ranks 2 : tensor<?x2048xbf16>
    ```
  }];
  let arguments = (ins RankedTensorOf<[MoE_Float]>:$input, MoE_RankCount:$ranks);
  let results = (outs RankedTensorOf<[MoE_Float]>:$result);
  let assemblyFormat = "$input `ranks` $ranks attr-dict `:` type($input)";
}

def MoE_ReceiveBoundOp : MoE_Op<"receive_bound", [Pure]> {
  let summary = "The most rows that an exchange may bring to this rank";
  let description = [{
    The caller chooses it. If more would arrive, the call fails on every rank
    before any row has moved.
  }];
  let results = (outs Index:$result);
  let assemblyFormat = "attr-dict";
}

//===----------------------------------------------------------------------===//
// Schedules. A stage or an exchange that these ops name does not run where it
// stands, but as they say.
//===----------------------------------------------------------------------===//

class MoE_ScheduleOp<string mnemonic> : MoE_Op<mnemonic, [MoE_Communicates]> {
  dag part = (ins OptionalAttr<I64Attr>:$chunk, OptionalAttr<I64Attr>:$group);
  string partFormat = "(`chunk` $chunk^)? (`group` $group^)?";
}

def MoE_ShareCountsOp : MoE_ScheduleOp<"share_counts"> {
  let summary = "Tells every rank the counts of an exchange, and waits";
  let description = [{
    The host then knows the messages of all exchanges with those counts. The
    ranks also learn of each other's errors here.
  }];
  let arguments = (ins AnyRankedTensor:$subject);
  let assemblyFormat = "$subject attr-dict `:` type($subject)";
}

def MoE_StartOp : MoE_ScheduleOp<"start"> {
  let summary = "Starts an exchange, or a part of it, on a stream";
  let description = [{
    A part is the tokens of one `chunk` of the received rows whose first expert
    is in one `group`. A stream's transfers run in order, beside the stages.
  }];
  let arguments = !con((ins AnyRankedTensor:$subject, I64Attr:$stream), part);
  let assemblyFormat =
      "$subject " # partFormat # " `stream` $stream attr-dict `:` type($subject)";
}

def MoE_WaitOp : MoE_ScheduleOp<"wait"> {
  let summary = "Holds later stages back until what was started has ended";
  let arguments = !con((ins AnyRankedTensor:$subject), part);
  let assemblyFormat = "$subject " # partFormat # " attr-dict `:` type($subject)";
}

def MoE_RunOp : MoE_ScheduleOp<"run"> {
  let summary = "Runs a stage on a part of what an exchange brought";
  let description = [{
    A matmul stage takes the routes from the tokens of the `chunk` to the
    experts of the `group`. A row stage takes the tokens of that part.
  }];
  let arguments = !con((ins AnyRankedTensor:$subject, AnyRankedTensor:$exchange),
                       part);
  let assemblyFormat = "$subject `of` $exchange " # partFormat #
                       " attr-dict `:` type($subject) `,` type($exchange)";
}

#endif // MOE_DIALECT_COLLECTIVEOPS_TD
