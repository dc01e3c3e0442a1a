// An sm_90a module written by hand. It loads a box of 8 rows from the second
// matrix of each argument, and gives both as they lie in shared memory.

#include "moe/ModuleABI.h"

// NOLINTBEGIN(readability-identifier-naming): the ABI fixes these names.

#define TEXT(...) #__VA_ARGS__

// clang-format off
const char moe_manifest[1024] = TEXT(
  {"abi": 1, "target": "cuda", "features": [], "sm": 90, "exact_sm": true,
   "kernels": [{"name": "boxes", "threads": 512, "shared_bytes": 0, "start": "after"}],
   "functions": [
    {"name": "boxes",
     "arguments": [{"name": "wide", "dtype": "i32", "shape": [2, 5, 12]},
                   {"name": "narrow", "dtype": "f16", "shape": [-1, 3, 72], "max_rows": 9}],
     "results": [{"name": "boxes", "dtype": "i32", "shape": [2, 8, 32]}]}]});
// clang-format on

const char moe_source[] = "";

#define LOAD_BOX(place, map)                                                   \
  "  cp.async.bulk.tensor.3d.shared::cluster.global.tile"                      \
  ".mbarrier::complete_tx::bytes [" place "], [" map                           \
  ", {%zero, %zero, %one}], [%barrier];\n"

// clang-format off
const char moe_ptx[] =
    ".version 8.0\n"
    ".target sm_90a\n"
    ".address_size 64\n"
    ".visible .entry boxes(.param .align 64 .b8 wide[128],\n"
    "                      .param .align 64 .b8 narrow[128], .param .u64 out) {\n"
    "  .shared .align 1024 .b8 tiles[2048];\n"
    "  .shared .align 8 .b8 full[8];\n"
    "  .reg .pred %p;\n"
    "  .reg .b32 %thread, %tiles, %barrier, %zero, %one, %word;\n"
    "  .reg .b64 %wide, %narrow, %out;\n"
    "  griddepcontrol.wait;\n"
    "  mov.u32 %thread, %tid.x;\n"
    "  mov.u32 %tiles, tiles;\n"
    "  mov.u32 %barrier, full;\n"
    "  setp.ne.u32 %p, %thread, 0;\n"
    "  @%p bra issued;\n"
    "  mov.u32 %zero, 0;\n"
    "  mov.u32 %one, 1;\n"
    "  mov.b64 %wide, wide;\n"
    "  mov.b64 %narrow, narrow;\n"
    "  cvta.param.u64 %wide, %wide;\n"
    "  cvta.param.u64 %narrow, %narrow;\n"
    "  mbarrier.init.shared.b64 [%barrier], 1;\n"
    "  fence.mbarrier_init.release.cluster;\n"
    "  fence.proxy.async;\n"
    "  mbarrier.arrive.expect_tx.shared.b64 _, [%barrier], 2048;\n"
    LOAD_BOX("%tiles", "%wide")
    LOAD_BOX("%tiles+1024", "%narrow")
    "issued:\n"
    "  bar.sync 0;\n"
    "wait:\n"
    "  mbarrier.try_wait.parity.shared.b64 %p, [%barrier], 0;\n"
    "  @!%p bra wait;\n"
    "  mad.lo.u32 %tiles, %thread, 4, %tiles;\n"
    "  ld.shared.u32 %word, [%tiles];\n"
    "  ld.param.u64 %out, [out];\n"
    "  mad.wide.u32 %out, %thread, 4, %out;\n"
    "  st.global.u32 [%out], %word;\n"
    "  ret;\n"
    "}\n";
// clang-format on

void moe_run_0(MoeAbiCall *call) {
  MoeAbiTensorMap maps[] = {
      {call->tensors[0], 4, {12, 5, 2}, {48, 240}, 8},
      {call->tensors[1], 2, {72, 3, call->rows[1]}, {144, 432}, 8}};
  int64_t out = (int64_t)call->tensors[2];
  call->launch(call, 0, 1, maps, 2, &out, 1);
}

int64_t moe_workspace_0(const MoeAbiCall *call) { return 0; }

// NOLINTEND(readability-identifier-naming)
