// Chooses the tiles and blocks of a matmul stage.

#include "MatmulPlan.h"
#include "../KernelBuilder.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;
using llvm::divideCeilSigned;

TileShape cpu::chooseTile(Type lhs, Type weight, const Isa &isa) {
  if (lhs.isBF16() && weight.isBF16() && isa.hasTiles)
    return {Engine::Tiles, lhs, weight, isa.lanes, 16, 2};
  // Each row takes two registers. The rest hold weights and a broadcast.
  int rows = isa.registers * 3 / 8;
  if (lhs.isBF16() && weight.isBF16() && isa.hasBf16Dot)
    return {Engine::Bf16Dot, lhs, weight, isa.lanes, 1, rows};
  return {Engine::Fma, Float32Type::get(lhs.getContext()), weight, isa.lanes, 1,
          rows};
}

int64_t cpu::getCacheBytes(const Isa &isa) {
  return isa.lanes == 16 ? 1 << 20 : 512 << 10;
}

static bool sumsRows(MatmulStageOp op) {
  return llvm::any_of(op.getOutputs(), [](MatmulStageOp::Output output) {
    return output.kind == MatmulStageOp::Output::RowSums;
  });
}

MatmulPlan::MatmulPlan(MatmulStageOp op, const Isa &isa)
    : tile(chooseTile(op.getLhs().getType().getElementType(),
                      op.getWeightsType().getElementType(), isa)),
      layout(op.getLayout()),
      experts(op.getCounts() ? op.getWeightsType().getDimSize(0) : 1),
      products(op.countSums()), terms(op.getSecondLhs() ? 2 : 1),
      depth(op.getLhs().getType().getDimSize(1)), width(op.getWidth()) {
  units = divideCeilSigned(depth, tile.getUnitDepth());
  vectors = divideCeilSigned(width, int64_t(tile.lanes));
  panels = divideCeilSigned(vectors * products, int64_t(2));

  int64_t rowUnitBytes = tile.getUnitDepth() * sizeOf(tile.lhs);
  int64_t passBytes = getCacheBytes(isa) / 512;
  // A shallow product's epilogue may cost more than it, and wants long rows.
  bool isShallow = !op.getCounts() && terms * depth <= 256;
  blockRows = isShallow ? 48 : 192;
  passUnits = divideCeilSigned(
      units, divideCeilSigned(units * rowUnitBytes, passBytes));
  keepsRows = terms * units * rowUnitBytes <= 12 << 10;
  // An odd number of passes spreads the tiles of one pass over the cache's
  // sets.
  rowPitchUnits =
      keepsRows ? (terms * divideCeilSigned(units, passUnits) | 1) * passUnits
                : passUnits;
  maxStripPanels = 64;
  tallStripPanels = isShallow ? 32 : 8;
  // Two vectors hide each other's latency.
  epilogueColumns =
      sumsRows(op) ? MatmulStageOp::summedColumns : 2 * tile.lanes;
  epiloguePanels = epilogueColumns * products / tile.getPanelSums();
  // They stay in L1 for all of a block's tiles. AMX would spend such short
  // passes moving its sums.
  repackUnits =
      tile.engine == Engine::Tiles
          ? passUnits
          : std::min((16 << 10) / tile.getPanelUnitBytes(), passUnits);
  slabUnits = getCacheBytes(isa) / 16 / tile.getPanelUnitBytes();
  shortRows = op.getBatchInvariant() ? 0 : 4;
}
