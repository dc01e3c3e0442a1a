// A CUDA module written by hand. It copies the first id of each row, and raises
// a fault for one of 3 or more. A second function gives 0 for the last row.

#include "moe/ModuleABI.h"

// NOLINTBEGIN(readability-identifier-naming): the ABI fixes these names.

#define TEXT(...) #__VA_ARGS__

// clang-format off
const char moe_manifest[1024] = TEXT(
  {"abi": 1, "target": "cuda", "features": [], "sm": 80,
   "kernels": [{"name": "copy", "threads": 1, "shared_bytes": 65536}],
   "functions": [
    {"name": "first",
     "arguments": [{"name": "ids", "dtype": "i32", "shape": [-1, 2], "max_rows": 9999999999}],
     "results": [
       {"name": "first", "dtype": "i32", "shape": [-1], "rows": {"argument": 0, "times": 1}}],
     "equal": []},
    {"name": "all_but_last",
     "arguments": [{"name": "ids", "dtype": "i32", "shape": [-1, 2], "max_rows": 9}],
     "results": [
       {"name": "first", "dtype": "i32", "shape": [-1], "rows": {"argument": 0, "times": 1}}]}]});
// clang-format on

const char moe_source[] = "";

const char moe_ptx[2048] =
    ".version 7.0\n"
    ".target sm_80\n"
    ".address_size 64\n"
    ".visible .entry copy(.param .u64 ids, .param .u64 stride,\n"
    "                     .param .u64 out, .param .u64 fault) {\n"
    "  .reg .pred %p<1>;\n"
    "  .reg .b32 %r<2>;\n"
    "  .reg .b64 %rd<7>;\n"
    "  ld.param.u64 %rd0, [ids];\n"
    "  ld.param.u64 %rd1, [stride];\n"
    "  ld.param.u64 %rd2, [out];\n"
    "  ld.param.u64 %rd3, [fault];\n"
    "  mov.u32 %r0, %ctaid.x;\n"
    "  mul.wide.u32 %rd4, %r0, 4;\n"
    "  mad.lo.s64 %rd0, %rd4, %rd1, %rd0;\n"
    "  add.s64 %rd2, %rd2, %rd4;\n"
    "  ld.global.u32 %r1, [%rd0];\n"
    "  st.global.u32 [%rd2], %r1;\n"
    "  setp.ge.s32 %p0, %r1, 3;\n"
    "  mov.u64 %rd5, 1;\n"
    "  cvt.s64.s32 %rd6, %r1;\n"
    "  @%p0 st.global.u64 [%rd3], %rd5;\n"
    "  @%p0 st.global.u64 [%rd3+8], %rd6;\n"
    "  ret;\n"
    "}\n";

static void copy(MoeAbiCall *call, int64_t rows) {
  int64_t arguments[] = {(int64_t)call->tensors[0], call->rowStrides[0],
                         (int64_t)call->tensors[1],
                         (int64_t)&call->faults[MoeAbiFaultExpertId]};
  call->launch(call, 0, rows, 0, 0, arguments, 4);
}

void moe_run_0(MoeAbiCall *call) { copy(call, call->rows[0]); }

void moe_run_1(MoeAbiCall *call) {
  call->clear(call, 0, 0);
  call->clear(call, call->tensors[1], call->rows[0]);
  copy(call, call->rows[0] - 1);
}

int64_t moe_workspace_0(const MoeAbiCall *call) { return 0; }
int64_t moe_workspace_1(const MoeAbiCall *call) { return 0; }

// NOLINTEND(readability-identifier-naming)
