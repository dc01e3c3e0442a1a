// Cuts one call of an outer product into items.

#include "OuterProductSchedule.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;
using llvm::divideCeilSigned;

/// Fewer than a matmul's, as each cut has an operand packed once more.
static constexpr int64_t itemsPerThread = 8;

/// Writing a group's result costs about as much as summing this many rows.
static constexpr int64_t storeCostInRows = 16;

/// A smaller result may still be in the cache when it is next read.
static constexpr int64_t leastStreamedBytes = 4 << 20;

/// Without an instruction for pairs, both operands are widened as they are
/// packed.
static TileShape chooseOuterTile(OuterProductOp op, const Isa &isa) {
  TileShape tile = chooseTile(op.getLhs().getType().getElementType(),
                              op.getRhs().getType().getElementType(), isa);
  tile.weight = tile.lhs;
  return tile;
}

OuterProductPlan::OuterProductPlan(OuterProductOp op, const Isa &isa)
    : tile(chooseOuterTile(op, isa)),
      experts(op.getCounts() ? op.getType().getDimSize(0) : 1),
      height(op.getLhs().getType().getDimSize(1)),
      width(op.getRhs().getType().getDimSize(1)) {
  // Whole tiles and whole panels on every instruction set.
  blockRows = std::min<int64_t>(192, llvm::alignTo(height, tile.lanes));
  blocks = divideCeilSigned(height, blockRows);
  vectors = divideCeilSigned(width, int64_t(tile.lanes));
  panels = divideCeilSigned(vectors, int64_t(2));
  // An odd number of vectors spreads a tile's units over the cache's sets.
  unitRows = (blockRows / tile.lanes | 1) * tile.lanes;
  // A tile of rows then stays in L1 while the strip's panels pass through.
  maxPassUnits = 160 / tile.lanes;
  maxStripBytes = getCacheBytes(isa) / 2;

  // Streaming pays only for whole lines.
  int64_t element = sizeOf(op.getType().getElementType());
  mayStream = !op.getOnto() && tile.getPanelSums() * element % lineBytes == 0 &&
              width * element % lineBytes == 0 &&
              op.getType().getNumElements() * element >= leastStreamedBytes;
}

OuterProductScratch::OuterProductScratch(Host &host, OuterProductOp op,
                                         const OuterProductPlan &plan) {
  const TileShape &tile = plan.tile;
  Val threads = host.getInteger(offsetof(MoeAbiCall, threads));
  Val units =
      max(ceilDiv(host.getRows(op.getSummedRows()), tile.getUnitDepth()), 1);
  Val passUnits = min(units, plan.maxPassUnits);
  Val panelBytes = passUnits * tile.getPanelUnitBytes();
  int64_t panelSumsBytes = plan.blockRows * tile.getPanelSums() * 4;

  // Very many threads make do with narrower strips and shorter ranges.
  Val share = scratchBudget / threads / 3 & -MOE_ABI_ALIGNMENT;
  stripBytes =
      max(min(min(share, plan.maxStripBytes), panelBytes * plan.panels),
          panelBytes);
  // Sums are kept only from one pass to the next.
  Val kept = min(min(share, plan.maxStripBytes) * 2,
                 plan.blocks * plan.panels * panelSumsBytes);
  sumsBytes = max(select(units > passUnits, kept, 0), panelSumsBytes);

  firstThread = roundUp(plan.experts * RowBlock::bytes, MOE_ABI_ALIGNMENT);
  strip = passUnits * plan.unitRows * tile.getStepBytes();
  sums = strip + stripBytes;
  threadBytes = sums + sumsBytes;
  totalBytes = firstThread + threadBytes * threads;
}

OuterProductSchedule::OuterProductSchedule(Host &host, OuterProductOp op,
                                           const OuterProductPlan &plan)
    : scratch(host, op, plan), groups(host.getScratch()) {
  const TileShape &tile = plan.tile;
  Task task(host, op, "groups");
  Vals totals = task.compute(2, [&] {
    Ptr list = task.pass(groups);
    return task.forEachGroup(op.getCounts(), task.getRows(op.getSummedRows()),
                             Val(1),
                             [&](const RowBlock &group, const Vals &most) {
                               group.store(list, group.expert);
                               return Vals{max(most[0], group.rows)};
                             });
  });
  Val tallest = totals[0], liveRows = totals[1];

  auto cutEvenly = [](Val total, Val most) {
    return ceilDiv(total, ceilDiv(total, most));
  };
  Val units = ceilDiv(tallest, tile.getUnitDepth());
  passUnits = cutEvenly(units, plan.maxPassUnits);

  // The panels of blocks whose sums an item can keep.
  Val keepable =
      select(units > passUnits,
             scratch.sumsBytes / (plan.blockRows * tile.getPanelSums() * 4),
             plan.blocks * plan.panels);
  Val widest =
      cutEvenly(plan.panels,
                min(scratch.stripBytes / (passUnits * tile.getPanelUnitBytes()),
                    keepable));

  // Even the tallest group's items must be a small share of the work.
  Val threads = host.getInteger(offsetof(MoeAbiCall, threads));
  Val parts = ceilDiv(threads * itemsPerThread * (tallest + storeCostInRows),
                      liveRows + plan.experts * storeCostInRows);
  Val wantedRanges = ceilDiv(parts, ceilDiv(plan.panels, widest));
  rangeBlocks = cutEvenly(
      plan.blocks, min(ceilDiv(plan.blocks, wantedRanges), keepable / widest));
  ranges = ceilDiv(plan.blocks, rangeBlocks);
  stripPanels = min(ceilDiv(plan.panels, ceilDiv(parts, ranges)), widest);
  strips = ceilDiv(plan.panels, stripPanels);
  items = strips * ranges * plan.experts;
}
