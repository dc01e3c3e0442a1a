// A module for pairs of ranks, written by hand.
//
// "visit" sends the values of x to the experts that `counts` gives them, in two
// chunks. There each gains 1000 (rank + 1), and then it comes back as y. "swap"
// sends half of x to each rank, and "sum" gives the sum of both ranks' x.
//
// Each takes the address of a test's Hook, which stands in for kernels.

#include "RanksModule.h"

// NOLINTBEGIN(readability-identifier-naming): the ABI fixes these names.

#define TEXT(...) #__VA_ARGS__

// clang-format off
const char moe_manifest[4096] = TEXT(
  {"abi": 1, "target": "cpu", "grid": {"expert": 2, "tensor": 1}, "functions": [
    {"name": "visit",
     "arguments": [
       {"name": "hook", "dtype": "i64", "shape": [1]},
       {"name": "x", "dtype": "i32", "shape": [-1], "max_rows": 100000000,
        "placement": {"kind": "tokens"}},
       {"name": "counts", "dtype": "i32", "shape": [-1], "max_rows": 10000,
        "placement": {"kind": "whole", "expert_axis": 0}}],
     "results": [
       {"name": "y", "dtype": "i32", "shape": [-1], "rows": {"argument": 1, "times": 1}},
       {"name": "guests", "dtype": "i32", "shape": [-1], "rows": {"received": true, "times": 1}}],
     "collectives": {
       "hash": "aa", "facts": {"top_k": "2"}, "max_receive_rows": 200000000,
       "layouts": [{"ranks": 2, "stride": 1, "experts": 2, "tokens": true, "chunks": 2,
                    "groups": 1, "sent_rows": {"argument": 1, "times": 1}, "choices": 1}]}},
    {"name": "swap",
     "arguments": [
       {"name": "hook", "dtype": "i64", "shape": [1]},
       {"name": "x", "dtype": "i32", "shape": [4]}],
     "results": [{"name": "y", "dtype": "i32", "shape": [4]}],
     "collectives": {"hash": "bb", "layouts": [{"ranks": 2, "fixed_rows": 2}]}},
    {"name": "sum",
     "arguments": [
       {"name": "hook", "dtype": "i64", "shape": [1]},
       {"name": "x", "dtype": "i32", "shape": [-1], "max_rows": 100000000}],
     "results": [
       {"name": "y", "dtype": "i32", "shape": [-1], "rows": {"argument": 1, "times": 1}}],
     "collectives": {"hash": "cc", "sums": [{"ranks": 2, "rows": {"argument": 1, "times": 1}}]}}]});
// clang-format on

const char moe_source[] = "";

enum { Chunks = 2, ValueBytes = sizeof(int32_t) };

static void runHook(MoeAbiCall *call, enum Moment moment) {
  const struct Hook *hook = *(struct Hook **)call->tensors[0];
  if (hook)
    hook->run(hook, call, moment);
}

static void move(MoeAbiCall *call, const char *name, int64_t chunk,
                 int32_t *from, enum MoeAbiSide fromSide, int32_t *to) {
  call->groupStart(call, name, /*stream=*/fromSide);
  for (const MoeAbiSpan *span =
           call->listSpans(call, 0, chunk, MOE_ABI_ALL, fromSide);
       span->rows; ++span)
    call->send(call, from + span->first, span->rows * ValueBytes, span->peer);
  for (const MoeAbiSpan *span =
           call->listSpans(call, 0, chunk, MOE_ABI_ALL, !fromSide);
       span->rows; ++span)
    call->receive(call, to + span->first, span->rows * ValueBytes, span->peer);
  call->groupEnd(call);
}

void moe_run_0(MoeAbiCall *call) {
  int32_t *x = call->tensors[1], *y = call->tensors[3];
  int32_t *guests = call->tensors[4], *received = call->workspace;
  runHook(call, AtStart);
  call->shareCounts(call, 0, call->tensors[2], received);
  if (call->failed)
    return;
  if (call->observe)
    call->observe(call, "route", received, call->rows[2] / 2);
  for (int chunk = 0; chunk < Chunks; ++chunk)
    move(call, "dispatch", chunk, x, MoeAbiSourceSide, guests);
  runHook(call, AfterDispatchStarts);

  for (int chunk = 0; chunk < Chunks; ++chunk) {
    call->wait(call, chunk);
    if (call->failed)
      return;
    for (const MoeAbiSpan *run =
             call->listSpans(call, 0, chunk, MOE_ABI_ALL, MoeAbiExpertRuns);
         run->rows; ++run)
      for (int64_t row = run->first; row < run->first + run->rows; ++row)
        guests[row] += 1000 * (int32_t)(call->rank + 1);
    if (call->observe)
      call->observe(call, "experts", 0, 0);
  }
  runHook(call, BeforeCombine);
  for (int chunk = 0; chunk < Chunks; ++chunk)
    move(call, "combine", chunk, guests, MoeAbiExpertSide, y);
  for (int chunk = 0; chunk < Chunks && !call->failed; ++chunk)
    call->wait(call, Chunks + chunk);
  runHook(call, AtEnd);
}

int64_t moe_workspace_0(const MoeAbiCall *call) {
  return call->rows[2] * ValueBytes;
}

void moe_run_1(MoeAbiCall *call) {
  runHook(call, AtStart);
  move(call, "swap", MOE_ABI_ALL, call->tensors[1], MoeAbiSourceSide,
       call->tensors[2]);
  call->wait(call, 0);
}

int64_t moe_workspace_1(const MoeAbiCall *call) { return 0; }

void moe_run_2(MoeAbiCall *call) {
  int32_t *x = call->tensors[1], *y = call->tensors[2];
  call->groupStart(call, "sum", 0);
  if (call->rows[1]) {
    call->send(call, x, call->rows[1] * ValueBytes, call->rank ^ 1);
    call->receive(call, y, call->rows[1] * ValueBytes, call->rank ^ 1);
  }
  call->groupEnd(call);
  call->wait(call, 0);
  for (int64_t row = 0; row < call->rows[1] && !call->failed; ++row)
    y[row] += x[row];
}

int64_t moe_workspace_2(const MoeAbiCall *call) { return 0; }

// NOLINTEND(readability-identifier-naming)
