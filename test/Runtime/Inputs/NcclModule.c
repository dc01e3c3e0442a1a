// A CUDA module of several ranks, written by hand. Each function sends rows of
// one number to their ranks, which add 100 times their own number plus 100 and
// send them back. A negative number is a fault. Tests put the number of ranks
// in place of RANKS. "summed" is "fixed", but declares a sum of dynamic size.

#include "moe/ModuleABI.h"

// NOLINTBEGIN(readability-identifier-naming): the ABI fixes these names.

#define TEXT(...) #__VA_ARGS__

// clang-format off
#define FUNCTION(name, sums, ...) TEXT(                                        \
  {"name": name,                                                               \
   "arguments": [{"name": "x", "dtype": "i32", "shape": [-1], "max_rows": 64}, \
                 {"name": "counts", "dtype": "i32", "shape": [RANKS]}],        \
   "results": [{"name": "y", "dtype": "i32", "shape": [-1],                    \
                "rows": {"argument": 0, "times": 1}},                          \
               {"name": "notes", "dtype": "i32", "shape": [3]}],               \
   "collectives": {"hash": name, "max_receive_rows": 64, "layouts": [          \
     {"ranks": RANKS, "stride": 1, "experts": 1, "tokens": false,              \
      "chunks": 1, "groups": 1, __VA_ARGS__}], "sums": sums}})

#define SUM [{"ranks": RANKS, "rows": {"argument": 0, "times": 1}}]

const char moe_manifest[] =
  "{" TEXT("abi": 1, "target": "cuda", "sm": 80,
           "kernels": [{"name": "add", "threads": 1, "shared_bytes": 0}],
           "functions":) "["
  FUNCTION("ragged", [], "sent_rows": {"argument": 0, "times": 1}, "choices": 1) ","
  FUNCTION("fixed", [], "fixed_rows": 2) ","
  FUNCTION("summed", SUM, "fixed_rows": 2) "]}";
// clang-format on

const char moe_source[] = "";

const char moe_ptx[] =
    ".version 7.0\n"
    ".target sm_80\n"
    ".address_size 64\n"
    ".visible .entry add(.param .u64 in, .param .u64 out,\n"
    "                    .param .u64 addend, .param .u64 fault) {\n"
    "  .reg .pred %p<1>;\n"
    "  .reg .b32 %r<3>;\n"
    "  .reg .b64 %rd<7>;\n"
    "  ld.param.u64 %rd0, [in];\n"
    "  ld.param.u64 %rd1, [out];\n"
    "  ld.param.u64 %rd2, [addend];\n"
    "  ld.param.u64 %rd3, [fault];\n"
    "  mov.u32 %r0, %ctaid.x;\n"
    "  mul.wide.u32 %rd4, %r0, 4;\n"
    "  add.s64 %rd0, %rd0, %rd4;\n"
    "  add.s64 %rd1, %rd1, %rd4;\n"
    "  ld.global.u32 %r1, [%rd0];\n"
    "  cvt.u32.u64 %r2, %rd2;\n"
    "  add.s32 %r2, %r2, %r1;\n"
    "  st.global.u32 [%rd1], %r2;\n"
    "  setp.lt.s32 %p0, %r1, 0;\n"
    "  mov.u64 %rd5, 1;\n"
    "  cvt.s64.s32 %rd6, %r1;\n"
    "  @%p0 st.global.u64 [%rd3], %rd5;\n"
    "  @%p0 st.global.u64 [%rd3+8], %rd6;\n"
    "  ret;\n"
    "}\n";

typedef struct {
  int32_t counts[64], sent[64], arrived[64], changed[64], returned[64];
} Workspace;

/// The result `notes`.
typedef struct {
  int32_t arrivals, multiprocessorsDuring, multiprocessorsAfter;
} Notes;

static void add(MoeAbiCall *call, const void *in, void *out, int64_t rows,
                int64_t addend) {
  int64_t arguments[] = {(int64_t)in, (int64_t)out, addend,
                         (int64_t)&call->faults[MoeAbiFaultExpertId]};
  call->launch(call, 0, rows, 0, 0, arguments, 4);
}

static void observe(MoeAbiCall *call, const char *name, const int32_t *counts) {
  if (call->observe)
    call->observe(call, name, counts, counts != 0);
}

static const MoeAbiSpan *list(MoeAbiCall *call, int64_t side) {
  return call->listSpans(call, 0, MOE_ABI_ALL, MOE_ABI_ALL, side);
}

static void move(MoeAbiCall *call, int isBack, int32_t *from, int32_t *to) {
  call->groupStart(call, isBack ? "combine" : "dispatch", isBack);
  const MoeAbiSpan *span =
      list(call, isBack ? MoeAbiExpertSide : MoeAbiSourceSide);
  for (; span->rows; ++span)
    call->send(call, from + span->first, span->rows * 4, span->peer);
  span = list(call, isBack ? MoeAbiSourceSide : MoeAbiExpertSide);
  for (; span->rows; ++span)
    call->receive(call, to + span->first, span->rows * 4, span->peer);
  call->groupEnd(call);
}

static void run(MoeAbiCall *call, int isRagged) {
  Workspace *memory = call->workspace;
  Notes *notes = call->tensors[3];
  call->clear(call, notes, 3);
  add(call, call->tensors[0], memory->sent, call->rows[0], 0);
  observe(call, "pack", 0);
  if (isRagged) {
    add(call, call->tensors[1], memory->counts, call->rows[1], 0);
    call->shareCounts(call, 0, memory->counts, &notes->arrivals);
    if (call->failed)
      return;
  }

  move(call, 0, memory->sent, memory->arrived);
  add(call, &notes->multiprocessorsDuring, &notes->multiprocessorsDuring, 1,
      call->multiprocessors);
  call->wait(call, 0);
  if (call->failed)
    return;
  add(call, memory->arrived, memory->changed,
      list(call, MoeAbiExpertRuns)->rows, 100 * call->rank + 100);
  observe(call, "experts", &notes->arrivals);

  move(call, 1, memory->changed, memory->returned);
  call->wait(call, 1);
  if (call->failed)
    return;
  add(call, memory->returned, call->tensors[2], call->rows[0], 0);
  add(call, &notes->multiprocessorsAfter, &notes->multiprocessorsAfter, 1,
      call->multiprocessors);
  observe(call, "unpack", 0);
}

void moe_run_0(MoeAbiCall *call) { run(call, 1); }
void moe_run_1(MoeAbiCall *call) { run(call, 0); }
void moe_run_2(MoeAbiCall *call) { run(call, 0); }

int64_t moe_workspace_0(const MoeAbiCall *call) { return sizeof(Workspace); }
int64_t moe_workspace_1(const MoeAbiCall *call) { return sizeof(Workspace); }
int64_t moe_workspace_2(const MoeAbiCall *call) { return sizeof(Workspace); }

// NOLINTEND(readability-identifier-naming)
