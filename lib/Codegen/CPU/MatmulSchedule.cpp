// Cuts one call of a matmul stage into items.

#include "MatmulSchedule.h"
#include "Task.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

/// With this many items each, threads that steal work finish close together.
static constexpr int64_t itemsPerThread = 16;

/// What all threads together may use beyond a share of the stage's own tensors.
static constexpr int64_t scratchBudget = 24 << 20;

/// Blocks stay tall enough for a tile of any engine, and so for results not to
/// depend on where a group is cut.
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
  int64_t repackedBytes = 2 * plan.repackUnits * tile.getUnitBytes();

  // Very many threads on a small batch make do with shorter blocks.
  Val budget =
      (rows * ((plan.depth + plan.width) / 4) + scratchBudget) / threads;
  Val affordable = max(budget - repackedBytes, 0) /
                   (rowBytes + plan.tallStripPanels * panelBytes);
  blockRows =
      min(max(affordable / tile.rowQuantum * tile.rowQuantum, leastBlockRows),
          plan.blockRows);
  stripRows = blockRows * plan.tallStripPanels;

  Val tallest = roundUp(min(rows, blockRows), tile.rowQuantum);
  Val blocks = rows / leastBlockRows + plan.experts;
  firstThread = roundUp(blocks * (RowBlock::fields * 4), MOE_ABI_ALIGNMENT);
  sums = roundUp(tallest * rowBytes, MOE_ABI_ALIGNMENT);
  repacked = sums + min(tallest * plan.maxStripPanels, stripRows) * panelBytes;
  threadBytes = repacked + repackedBytes;
  totalBytes = firstThread + threadBytes * threads;
}

/// Cuts each group into equal blocks. Gives their number and greatest height.
static std::pair<Val, Val> listBlocks(Task &task, MatmulStageOp op,
                                      const MatmulPlan &plan, Val blockRows,
                                      Ptr list) {
  KernelBuilder &kb = task.kb;
  Vals totals = kb.loop(plan.experts, {0, 0, 1}, [&](Val expert, Vals before) {
    Val listed = before[0], start = before[1], tallest = before[2];
    Val rows = task.getRows(op.getResult(0)) - start;
    if (op.getCounts())
      rows = task.checkCount(
          kb.i64(task.getTensor(op.getCounts()).load(expert)), rows);
    Val parts = ceilDiv(rows, blockRows);
    Vals after = kb.loop(parts, tallest, [&](Val part, Vals most) {
      Val first = rows * part / parts;
      Val height = rows * (part + 1) / parts - first;
      Ptr entry = list + (listed + part) * RowBlock::fields;
      entry.store(expert);
      (entry + 1).store(start + first);
      (entry + 2).store(height);
      return Vals{max(most[0], height)};
    });
    return Vals{listed + parts, start + rows, after[0]};
  });
  return {totals[0], totals[2]};
}

MatmulSchedule::MatmulSchedule(Host &host, MatmulStageOp op,
                               const MatmulPlan &plan, Val isPacked)
    : scratch(host, op, plan) {
  blocks = host.getScratch().as(host.kb.getI32Type());
  Ptr summary = host.kb.allocate(host.kb.getI64Type(), 2);
  Task task(host, op, "blocks");
  task.once([&] {
    Val blockRows = task.pass(scratch.blockRows);
    auto [count, tallest] =
        listBlocks(task, op, plan, blockRows, task.pass(blocks));
    Ptr out = task.pass(summary);
    out.store(count);
    (out + 1).store(tallest);
  });

  Val count = summary.load();
  Val height = (summary + 1).load(),
      tallest = roundUp(height, plan.tile.rowQuantum);
  Val threads = host.getInteger(offsetof(MoeAbiCall, threads));
  Val widest = min(min(scratch.stripRows / tallest, plan.maxStripPanels),
                   max(count * plan.panels / (threads * itemsPerThread), 1));
  if (plan.layout == Layout::InOut) {
    // A strip shares `repackUnits`. Taller blocks want them for deeper passes.
    Val repacks = equal(host.kb.i64(isPacked), 0) & (height > plan.shortRows);
    Val leastUnits = select(height > tallBlockRows, 4, 2);
    widest =
        select(repacks, min(widest, plan.repackUnits / leastUnits), widest);
  }
  stripPanels = ceilDiv(plan.panels, ceilDiv(plan.panels, widest));
  strips = ceilDiv(plan.panels, stripPanels);
  items = count * strips;
}
