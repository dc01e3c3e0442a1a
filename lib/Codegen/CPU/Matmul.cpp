// A thread's part of a matmul stage: for each item, packs the block's rows,
// multiplies them by the strip's panels a pass at a time, and runs the
// epilogue on the sums.

#include "Matmul.h"
#include "../Bodies.h"
#include "Task.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

namespace {
struct Item {
  Val blockNumber;
  RowBlock block;
  Strip strip;
};

class MatmulTask {
public:
  MatmulTask(Host &host, MatmulStageOp op, const MatmulPlan &plan,
             const PackedArguments &packing)
      : schedule(host, op, plan, packing.isPacked(host, op)),
        scratch(schedule.scratch), task(host, op), kb(task.kb), op(op),
        plan(plan), tile(plan.tile),
        memory(task.pass(host.getScratch() + scratch.firstThread) +
               task.getThread() * task.pass(scratch.threadBytes)),
        sums((memory + task.pass(scratch.sums)).as(kb.getF32Type())),
        weights(task, op, plan, packing, memory + task.pass(scratch.repacked)),
        blocks(task.pass(schedule.blocks)),
        stripPanels(task.pass(schedule.stripPanels)),
        strips(task.pass(schedule.strips)) {}

  void launch() {
    Val lastItem = task.pass(schedule.items) - 1;
    withEngine(kb, tile, [&] {
      task.forEachItem(Val(-1), [&](Val number, const Vals &lastBlock) {
        Item item = getItem(number);
        Strip next = getItem(min(number + 1, lastItem)).strip;
        Tiling tiling(tile, item.block.rows);
        Val isShort = isOfShortGroup(item.block);
        for (int term = 0; term < plan.terms; ++term) {
          Strip strip = item.strip, following = item.strip;
          strip.term = term;
          following.term = term + 1;
          DepthPass whole{strip, following.term < plan.terms ? following : next,
                          0, plan.units};
          kb.when(
              isShort,
              [&] {
                multiplyShortBlock(task, op, plan, weights,
                                   {item.block, whole, [&](Val panel) {
                                      return getSums(tiling, panel, 0);
                                    }});
              },
              [&] { multiplyInPasses(item, whole, tiling, lastBlock[0]); });
        }
        finishStrip(
            task, op, plan, item.block, item.strip,
            [&](Val panel, Val row) { return getSums(tiling, panel, row); });
        return Vals{item.blockNumber};
      });
    });
    task.launch(schedule.items);
    if (op.getZeroDeadRows())
      zeroDeadRows(task.host, op, schedule.liveRows);
  }

private:
  Item getItem(Val number) {
    Val block = number / strips, firstPanel = number % strips * stripPanels;
    RowBlock rows = RowBlock::load(blocks, block);
    return {
        block,
        rows,
        {rows.expert, firstPanel, min(stripPanels, plan.panels - firstPanel)}};
  }

  /// Short groups sum in another order, so the whole group decides, and not
  /// what a part has of it.
  Val isOfShortGroup(const RowBlock &block) {
    if (plan.shortRows == 0)
      return 0;
    Val rows = op.getCounts()
                   ? task.getTensor(op.getCounts()).load(block.expert)
                   : block.rows;
    return select(weights.isPacked(), 0, rows <= plan.shortRows);
  }

  Ptr getSums(const Tiling &tiling, Val panelInStrip, Val row) {
    return sums +
           (panelInStrip * tiling.getPaddedRows() + row) * tile.getPanelSums();
  }

  /// Where a unit of the pass starts in the packed rows of tile `t`.
  Ptr getPackedRows(const Tiling &tiling, Val t, const DepthPass &pass,
                    Val unit) {
    Val stored = plan.keepsRows
                     ? pass.strip.term * plan.units + pass.firstUnit + unit
                     : unit;
    return memory.as(tile.lhs) + (tiling.getFirstRow(t) * plan.rowPitchUnits +
                                  stored * tiling.getHeight(t)) *
                                     tile.getUnitDepth();
  }

  /// Gathers and converts the block's rows, so that each tile is one stream.
  void packRows(const RowBlock &block, const Tiling &tiling,
                const DepthPass &pass) {
    int64_t unitDepth = tile.getUnitDepth();
    kb.forEach(tiling.tiles, [&](Val t) {
      Val top = tiling.getFirstRow(t);
      kb.forEach(min(tiling.getHeight(t), block.rows - top), [&](Val r) {
        Ptr from =
            getTermRow(task, op, pass.strip.term, block.firstRow + top + r);
        kb.forEach(pass.units, [&](Val i) {
          Val unit = pass.firstUnit + i;
          // The next pass reads on from where this one stops.
          prefetchLine(from + (unit + pass.units) * unitDepth);
          Ptr to = getPackedRows(tiling, t, pass, i) + r * unitDepth;
          withUnitLoader(kb, plan, unit, [&](function_ref<Val(Ptr)> load) {
            to.store(load(from + unit * unitDepth));
          });
        });
      });
    });
  }

  void multiplyInPasses(const Item &item, const DepthPass &whole,
                        const Tiling &tiling, Val lastBlock) {
    Val passUnits = weights.getPassUnits(item.strip, item.block.rows);
    Val needsRows = plan.keepsRows ? differ(item.blockNumber, lastBlock) : 1;
    kb.forEach({0, plan.units, passUnits}, [&](Val unit) {
      DepthPass pass{whole.strip, whole.nextStrip, unit,
                     min(passUnits, plan.units - unit)};
      kb.when(needsRows, [&] { packRows(item.block, tiling, pass); });
      kb.forEach(item.strip.panels,
                 [&](Val i) { multiplyPanel(tiling, pass, i); });
    });
  }

  void multiplyPanel(const Tiling &tiling, const DepthPass &pass, Val i) {
    PanelSource source = weights.readPanel(pass, i, tiling.tiles);
    kb.forEach(tiling.tiles, [&](Val t) {
      Prefetch prefetch = source.prefetch;
      prefetch.firstUnit = prefetch.firstUnit + t * pass.units;
      multiplyTile(kb, tile,
                   {tiling.getQuanta(t), getPackedRows(tiling, t, pass, 0),
                    tiling.getHeight(t), source.weights,
                    pass.units * tile.lanes,
                    getSums(tiling, i, tiling.getFirstRow(t)),
                    equal(pass.firstUnit + pass.strip.term, 0), prefetch});
    });
  }

  MatmulSchedule schedule;
  const MatmulScratch &scratch;
  Task task;
  KernelBuilder &kb;
  MatmulStageOp op;
  const MatmulPlan &plan;
  const TileShape &tile;
  Ptr memory, sums;
  WeightReader weights;
  Ptr blocks;
  Val stripPanels, strips;
};
} // namespace

Ptr cpu::getTermRow(Kernel &kernel, MatmulStageOp op, int term, Val row) {
  return term == 0 ? getLhsRow(kernel, op, row)
                   : kernel.getTensor(op.getSecondLhs()).at(row);
}

void cpu::runMatmul(Host &host, MatmulStageOp op, const MatmulPlan &plan,
                    const PackedArguments &packing) {
  MatmulTask(host, op, plan, packing).launch();
}
