// Zeroes the rows of a matmul stage's results that follow the last group.

#include "../StageRows.h"
#include "Groups.h"
#include "Instructions.h"
#include "Stages.h"

#include <numeric>

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

Launch nvidia::generateDeadRows(Host &host, DeviceModule &device,
                                MatmulStageOp op) {
  constexpr int threads = 256;
  DeviceKernel kernel(host, device, op, "dead_rows", threads);
  KernelBuilder &kb = kernel.kb;
  // The stage's own kernel follows, and may rely on earlier ones having ended.
  kernel.awaitEarlierKernels(Handover::AfterWaiting);
  Groups groups(op);
  RowTile last = findGroup(kernel, groups, groups.size() - 1);
  Val live = kb.i64(last.firstRow + last.rows);
  Val thread = getBlockIndex(kb) * threads + getThreadIndex(kb);
  for (Value result : op.getResults()) {
    TensorRef tensor = kernel.getTensor(result);
    Type element = tensor.data.element;
    int64_t width = tensor.shape[1];
    int lanes = int(std::gcd(width, 16 / sizeOf(element)));
    Val zeros = kb.constant(kb.withLanes(element, lanes), 0);
    kb.forEach({live * width + thread * lanes, kernel.getRows(result) * width,
                getBlockCount(kb) * (threads * lanes)},
               [&](Val i) {
                 (tensor.data + i).store(zeros, lanes * sizeOf(element));
               });
  }
  Val blocks = ceilDiv(host.getRows(groups.rows), threads / warpSize);
  blocks = min(blocks, host.getInteger(offsetof(MoeAbiCall, multiprocessors)));
  return kernel.finish(select(zeroesDeadRows(host), blocks, 0));
}
