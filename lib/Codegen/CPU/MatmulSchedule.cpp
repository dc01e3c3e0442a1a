// Cuts one call of a matmul stage into items.

#include "MatmulSchedule.h"
#include "../StageRows.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

/// With this many items each, threads that steal work finish close together.
static constexpr int64_t itemsPerThread = 16;

/// Blocks stay tall enough for a tile of any engine.
static constexpr int64_t leastBlockRows = 16;

static constexpr int64_t tallBlockRows = 32;

MatmulScratch::MatmulScratch(Host &host, MatmulStageOp op,
                             const MatmulPlan &plan) {
  const TileShape &tile = plan.tile;
  Val rows = host.getRows(op.getResult(0));
  Val threads = host.getInteger(offsetof(MoeAbiCall, threads));
  int64_t rowBytes =
      plan.rowPitchUnits * tile.getUnitDepth() * sizeOf(tile.lhs);
  int64_t panelBytes = tile.getPanelSums() * 4;
  int64_t repackedBytes = plan.repackUnits * tile.getPanelUnitBytes();

  // Very many threads on a small batch make do with shorter blocks.
  Val likelyRows = expectLiveRows(rows, op.getCounts());
  Val budget = (likelyRows * ((plan.terms * plan.depth + plan.width) / 4) +
                scratchBudget) /
               threads;
  Val affordable = max(budget - repackedBytes, 0) /
                   (rowBytes + plan.tallStripPanels * panelBytes);
  blockRows =
      min(max(affordable / tile.rowQuantum * tile.rowQuantum, leastBlockRows),
          plan.blockRows);
  stripRows = blockRows * plan.tallStripPanels;

  Val tallest = roundUp(min(rows, blockRows), tile.rowQuantum);
  Val blocks = rows / leastBlockRows + plan.experts;
  firstThread = roundUp(blocks * RowBlock::bytes, MOE_ABI_ALIGNMENT);
  sums = roundUp(tallest * rowBytes, MOE_ABI_ALIGNMENT);
  repacked = sums + min(tallest * plan.maxStripPanels, stripRows) * panelBytes;
  threadBytes = repacked + repackedBytes;
  totalBytes = firstThread + threadBytes * threads;
}

/// Cuts each group, or what the host's part has of it, into equal blocks. Gives
/// their number, their greatest height, and the live rows of the whole stage.
static Vals listBlocks(Task &task, MatmulStageOp op, Val blockRows, Ptr list) {
  auto cut = [&](const RowBlock &group, const Vals &before) {
    RowRange rows{group.firstRow, group.firstRow + group.rows};
    if (task.host.part)
      rows = narrowToPart(task, Team(), op, group.expert, rows);
    Val size = rows.size(), listed = before[0],
        blocks = ceilDiv(size, blockRows);
    Vals tallest = task.kb.loop(blocks, before[1], [&](Val block, Vals most) {
      Val first = size * block / blocks;
      Val height = size * (block + 1) / blocks - first;
      RowBlock{group.expert, rows.first + first, height}.store(list,
                                                               listed + block);
      return Vals{max(most[0], height)};
    });
    return Vals{listed + blocks, tallest[0]};
  };
  return task.forEachGroup(op.getCounts(), task.getRows(op.getResult(0)),
                           {0, 1}, cut);
}

MatmulSchedule::MatmulSchedule(Host &host, MatmulStageOp op,
                               const MatmulPlan &plan, Val isPacked)
    : scratch(host, op, plan), blocks(host.getScratch()) {
  Task task(host, op, "blocks");
  Vals totals = task.compute(3, [&] {
    Val blockRows = task.pass(scratch.blockRows);
    return listBlocks(task, op, blockRows, task.pass(blocks));
  });
  Val count = totals[0];
  liveRows = totals[2];

  Val tallest = roundUp(totals[1], plan.tile.rowQuantum);
  Val threads = host.getInteger(offsetof(MoeAbiCall, threads));
  Val wantedItems = threads * itemsPerThread;
  // Plain [in, out] weights are read in runs as wide as a strip. That counts
  // for more than balance, above all where few rows wait for them.
  if (plan.layout == Layout::InOut)
    wantedItems = wantedItems / select(host.kb.i64(isPacked) > 0, 1,
                                       select(tallest > tallBlockRows, 2, 4));
  Val widest = min(min(scratch.stripRows / tallest, plan.maxStripPanels),
                   count * plan.panels / wantedItems);
  Val quanta = ceilDiv(plan.panels, plan.epiloguePanels);
  Val mostQuanta = max(widest / plan.epiloguePanels, 1);
  stripPanels =
      ceilDiv(quanta, ceilDiv(quanta, mostQuanta)) * plan.epiloguePanels;
  strips = ceilDiv(plan.panels, stripPanels);
  items = count * strips;
}
