// Chooses the tiles of a matmul stage.

#include "MatmulPlan.h"
#include "moe/Transforms/Views.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

static bool isInterleaved(MatmulStageOp op) {
  if (op.getLayout() != Layout::InOut || op.countSums() != 2)
    return false;
  StridedView even = *resolveView(op.getWeights()[0]);
  StridedView odd = *resolveView(op.getWeights()[1]);
  return even.root == odd.root && even.strides == odd.strides &&
         even.strides.back() == 2 && odd.offset == even.offset + 1;
}

/// The depth of a thin tile, over all its slices.
static constexpr int thinDepth = 512;

/// Whether `op` is deep and narrow, as routers and shared experts' gates are.
/// Thin tiles are narrower than the runs of a row sum.
static bool needsSlices(MatmulStageOp op) {
  using Output = MatmulStageOp::Output;
  bool sumsRows = llvm::any_of(op.getOutputs(), [](const Output &output) {
    return output.kind == Output::RowSums;
  });
  return !op.getCounts() && op.getWeights().size() == 1 && !sumsRows &&
         op.getLhs().getType().getDimSize(1) >= thinDepth &&
         op.getWidth() <= (op.getBatchInvariant() ? 1024 : 64);
}

MatmulPlan::MatmulPlan(MatmulStageOp op)
    : lhs(op.getLhs().getType().getElementType()),
      weight(op.getWeightsType().getElementType()), layout(op.getLayout()),
      experts(op.getCounts() ? op.getWeightsType().getDimSize(0) : 1),
      products(op.countSums()), terms(op.getSecondLhs() ? 2 : 1),
      depth(op.getLhs().getType().getDimSize(1)), width(op.getWidth()),
      usesTensorCores(lhs == weight && !lhs.isF32()),
      interleaved(isInterleaved(op)), sliceDepth(depth) {
  if (needsSlices(op))
    planSlices();
  else
    planWhole();
}

void MatmulPlan::planWhole() {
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

void MatmulPlan::planSlices() {
  auto fitColumns = [&](int least, int most) {
    return int(llvm::PowerOf2Ceil(std::clamp<int64_t>(width, least, most)));
  };
  // The tallest rereads no more weights from L2 than it reads rows from memory,
  // and needs 96 KB. The thin one is one 16-byte chunk of weights wide.
  int chunk = 128 / int(weight.getIntOrFloatBitWidth());
  if (usesTensorCores)
    tiles = {{128, fitColumns(64, 128), 64, 3, 256},
             {32, 64, 64, 6, 128, 1, 2},
             {8, chunk, thinDepth, 5, 256, 8, 2}};
  else
    tiles = {{64, fitColumns(16, 128), 32, 3},
             {16, fitColumns(16, 64), 32, 6, 128, 1, 4},
             {16 / chunk, chunk, thinDepth, 5, 256, 16, 24}};
  sliceDepth = int64_t(llvm::alignTo(depth, thinDepth)) / tiles.back().slices;
}
