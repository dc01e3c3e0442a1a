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

/// A block's rows, cut into tiles of nearly equal height.
struct Tiling {
  Tiling(const TileShape &shape, Val rows)
      : quantum(shape.rowQuantum), quanta(ceilDiv(rows, quantum)),
        tiles(ceilDiv(quanta, shape.maxQuanta)), least(quanta / tiles),
        taller(quanta % tiles) {}

  Val getQuanta(Val tile) const { return least + select(tile < taller, 1, 0); }
  Val getHeight(Val tile) const { return getQuanta(tile) * quantum; }
  Val getFirstRow(Val tile) const {
    return (tile * least + min(tile, taller)) * quantum;
  }
  Val getPaddedRows() const { return quanta * quantum; }

  int quantum;
  Val quanta, tiles, least, taller;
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
        Val isShort = plan.shortRows == 0
                          ? Val(0)
                          : select(weights.isPacked(), 0,
                                   item.block.rows <= plan.shortRows);
        kb.when(
            isShort,
            [&] {
              multiplyShortBlock(
                  task, op, plan, weights,
                  {item.block,
                   {item.strip, next, 0, plan.units},
                   [&](Val panel) { return getSums(tiling, panel, 0); }});
            },
            [&] { multiplyInPasses(item, next, tiling, lastBlock[0]); });
        finishStrip(item, tiling);
        return Vals{item.blockNumber};
      });
    });
    task.launch(schedule.items);
  }

private:
  Item getItem(Val number) {
    Val block = number / strips, firstPanel = number % strips * stripPanels;
    auto field = [&](int i) {
      return kb.i64((blocks + (block * RowBlock::fields + i)).load());
    };
    return {block,
            {field(0), field(1), field(2)},
            {field(0), firstPanel, min(stripPanels, plan.panels - firstPanel)}};
  }

  Ptr getSums(const Tiling &tiling, Val panelInStrip, Val row) {
    return sums +
           (panelInStrip * tiling.getPaddedRows() + row) * tile.getPanelSums();
  }

  /// Where a unit of the pass starts in the packed rows of tile `t`.
  Ptr getPackedRows(const Tiling &tiling, Val t, const DepthPass &pass,
                    Val unit) {
    Val stored = plan.keepsRows ? pass.firstUnit + unit : unit;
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
        Ptr from = getLhsRow(task, op, block.firstRow + top + r);
        kb.forEach(pass.units, [&](Val i) {
          Val unit = pass.firstUnit + i;
          Ptr to = getPackedRows(tiling, t, pass, i) + r * unitDepth;
          withUnitLoader(kb, plan, unit, [&](function_ref<Val(Ptr)> load) {
            to.store(load(from + unit * unitDepth));
          });
        });
      });
    });
  }

  void multiplyInPasses(const Item &item, const Strip &next,
                        const Tiling &tiling, Val lastBlock) {
    Val passUnits = weights.getPassUnits(item.strip, item.block.rows);
    Val needsRows = plan.keepsRows ? differ(item.blockNumber, lastBlock) : 1;
    kb.forEach({0, plan.units, passUnits}, [&](Val unit) {
      DepthPass pass{item.strip, next, unit, min(passUnits, plan.units - unit)};
      kb.when(needsRows, [&] { packRows(item.block, tiling, pass); });
      weights.beginPass(pass);
      kb.forEach(item.strip.panels,
                 [&](Val i) { multiplyPanel(tiling, pass, i); });
    });
  }

  void multiplyPanel(const Tiling &tiling, const DepthPass &pass, Val i) {
    PanelSource source = weights.readPanel(pass, i, tiling.tiles);
    kb.forEach(tiling.tiles, [&](Val t) {
      Val fetches = t < source.fetchingTiles;
      Prefetch prefetch = source.prefetch;
      prefetch.stepBytes = select(fetches, prefetch.stepBytes, 0);
      prefetch.unitBytes = select(fetches, prefetch.unitBytes, 0);
      for (Ptr &from : prefetch.from)
        from = from.plusBytes(t * pass.units * prefetch.unitBytes);
      multiplyTile(kb, tile,
                   {tiling.getQuanta(t), getPackedRows(tiling, t, pass, 0),
                    source.weights, pass.units,
                    getSums(tiling, i, tiling.getFirstRow(t)),
                    equal(pass.firstUnit, 0), prefetch});
    });
  }

  void finishStrip(const Item &item, const Tiling &tiling) {
    TensorRef result = task.getTensor(op.getResult(0));
    int64_t perPanel = 2 / plan.products;
    int tail = int(plan.width % tile.lanes);
    Val first = item.strip.firstPanel * perPanel;
    Val vectors = min(item.strip.panels * perPanel, plan.vectors - first);
    kb.forEach(item.block.rows, [&](Val r) {
      Val row = item.block.firstRow + r;
      kb.forEach(vectors, [&](Val i) {
        Ptr from = getSums(tiling, i / perPanel, r) + i % perPanel * tile.lanes;
        Val column = (first + i) * tile.lanes;
        auto finish = [&](int lanes) {
          Vals values;
          for (int product = 0; product < plan.products; ++product)
            values.push_back((from + product * tile.lanes).load(lanes));
          result.store(
              {row, column},
              emitEpilogue(task, op, values, {row, column, item.block.expert})
                  .front());
        };
        kb.when(
            tail == 0 ? Val(1) : column < plan.width - tail,
            [&] { finish(tile.lanes); }, [&] { finish(tail); });
      });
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

void cpu::runMatmul(Host &host, MatmulStageOp op, const MatmulPlan &plan,
                    const PackedArguments &packing) {
  MatmulTask(host, op, plan, packing).launch();
}
