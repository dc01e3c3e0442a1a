// Chooses the tiles of a matmul stage.

#include "MatmulPlan.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

static bool isInterleaved(MatmulStageOp op) {
  if (op.getLayout() != Layout::InOut || op.getWeights().size() != 2)
    return false;
  StridedView even = *resolveView(op.getWeights()[0]);
  StridedView odd = *resolveView(op.getWeights()[1]);
  return even.root == odd.root && even.strides == odd.strides &&
         even.strides.back() == 2 && odd.offset == even.offset + 1;
}

MatmulPlan::MatmulPlan(MatmulStageOp op)
    : lhs(op.getLhs().getType().getElementType()),
      weight(op.getWeightsType().getElementType()), layout(op.getLayout()),
      experts(op.getCounts() ? op.getWeightsType().getDimSize(0) : 1),
      products(int64_t(op.getWeights().size())),
      depth(op.getLhs().getType().getDimSize(1)),
      width(op.getType().getDimSize(1)),
      usesTensorCores(lhs == weight && !lhs.isF32()),
      interleaved(isInterleaved(op)) {
  // Each needs at most 80 KB of shared memory; every supported GPU has 99. The
  // shortest tile serves decoding: narrow, so that a few experts fill the
  // GPU, and deep, so that much of their weights is in flight.
  if (usesTensorCores)
    tiles = {{128, 128, 32, 4}, {64, 128, 64, 3}, {16, 64, 128, 4}};
  else
    tiles = {{64, 128, 32, 3}, {16, 64, 64, 4}};
  // Copies of single elements take registers that the tallest tile lacks.
  if (usesTensorCores && (depth % 8 != 0 || width % 8 != 0))
    tiles.erase(tiles.begin());
}
