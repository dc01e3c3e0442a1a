// The kernels in which a warp takes a row, or another item of work.

#include "../StageRows.h"
#include "Instructions.h"
#include "OverlapLoads.h"
#include "Stages.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

/// The shared memory that every GPU gives a block.
static constexpr int64_t plainSharedBytes = 48 << 10;
static constexpr int mostWarps = 4;

/// A warp takes a row. If its threads never meet, several warps share the row,
/// so that even one token is spread over the GPU.
Launch nvidia::generateRows(Host &host, DeviceModule &device, RowStageOp op) {
  constexpr int mostWarpsInRow = 32;
  int64_t temporaryBytes = getTemporaryBytes(op);
  int warps = int(std::clamp<int64_t>(
      plainSharedBytes / std::max<int64_t>(temporaryBytes, 1), 1, mostWarps));

  DeviceKernel kernel(host, device, op, "", warps * warpSize);
  KernelBuilder &kb = kernel.kb;
  Val warpInBlock = getWarpIndex(kb);
  Val warpInGrid = kb.i64(getBlockIndex(kb)) * warps + warpInBlock;
  Warp team(kb);
  int64_t width = getIndependentWidth(op).value_or(1);
  int warpsInRow = int(std::min<int64_t>(
      llvm::divideCeilSigned(width, team.lanes * warpSize), mostWarpsInRow));
  team.threads *= warpsInRow;
  team.thread = team.thread + kb.i32(warpInGrid % warpsInRow) * warpSize;

  RowRange rows = getRowsToRun(host, op);
  Val row = kernel.pass(rows.first) + warpInGrid / warpsInRow;
  Ptr temporaries = kernel.getSharedMemory(temporaryBytes * warps) +
                    warpInBlock * temporaryBytes;
  kb.when(row < kernel.pass(rows.end), [&] {
    overlapLoads(kb, [&] { emitRow(kernel, op, team, row, temporaries); });
  });
  return kernel.finish(ceilDiv(rows.size() * warpsInRow, warps));
}

Launch nvidia::generateTeams(Host &host, DeviceModule &device, Operation *stage,
                             StringRef role, Val items,
                             Backend::TeamBody body) {
  DeviceKernel kernel(host, device, stage, role, mostWarps * warpSize);
  KernelBuilder &kb = kernel.kb;
  Val item = kb.i64(getBlockIndex(kb)) * mostWarps + getWarpIndex(kb);
  Warp team(kb);
  kb.when(item < kernel.pass(items), [&] { body(kernel, team, item); });
  return kernel.finish(ceilDiv(items, mostWarps));
}
