// Chooses the tiles and blocks of a matmul stage.

#include "MatmulPlan.h"
#include "../KernelBuilder.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;
using llvm::divideCeilSigned;

static TileShape chooseTile(Type lhs, Type weight, const Isa &isa) {
  if (lhs.isBF16() && weight.isBF16() && isa.hasTiles)
    return {Engine::Tiles, lhs, weight, isa.lanes, 16, 2};
  // Each row takes two registers. The rest hold weights and a broadcast.
  int rows = isa.registers * 3 / 8;
  if (lhs.isBF16() && weight.isBF16() && isa.hasBf16Dot)
    return {Engine::Bf16Dot, lhs, weight, isa.lanes, 1, rows};
  return {Engine::Fma, Float32Type::get(lhs.getContext()), weight, isa.lanes, 1,
          rows};
}

MatmulPlan::MatmulPlan(MatmulStageOp op, const Isa &isa)
    : tile(chooseTile(op.getLhs().getType().getElementType(),
                      op.getWeightsType().getElementType(), isa)),
      layout(op.getLayout()),
      experts(op.getCounts() ? op.getWeightsType().getDimSize(0) : 1),
      products(int64_t(op.getWeights().size())),
      depth(op.getLhs().getType().getDimSize(1)), width(op.getWidth()) {
  units = divideCeilSigned(depth, tile.getUnitDepth());
  vectors = divideCeilSigned(width, int64_t(tile.lanes));
  panels = divideCeilSigned(vectors * products, int64_t(2));

  // CPUs with AVX-512 have at least 1 MB of L2, and others half of that.
  int64_t rowUnitBytes = tile.getUnitDepth() * sizeOf(tile.lhs);
  int64_t passBytes = isa.lanes == 16 ? 2048 : 1024;
  blockRows = 192;
  passUnits = divideCeilSigned(
      units, divideCeilSigned(units * rowUnitBytes, passBytes));
  keepsRows = units * rowUnitBytes <= 12 << 10;
  // An odd number of passes spreads the tiles of one pass over the cache's
  // sets.
  rowPitchUnits = keepsRows
                      ? (divideCeilSigned(units, passUnits) | 1) * passUnits
                      : passUnits;
  maxStripPanels = 64;
  tallStripPanels = 8;
  // [in, out] weights are scattered as they are repacked, which is quick only
  // in L1.
  repackUnits = layout == Layout::OutIn ? passUnits : 16;
  shortRows = op.getBatchInvariant() ? 0 : 4;
}
