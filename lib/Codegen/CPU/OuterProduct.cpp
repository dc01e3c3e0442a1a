// A thread's part of an outer product. For each pass over a group's rows it
// packs a strip of `rhs` into L2, and runs each tile of `lhs` along it. Tiles
// are written one by one, so that their stores overlap the next one's work.

#include "OuterProduct.h"
#include "../Bodies.h"
#include "Microkernel.h"
#include "OuterProductSchedule.h"
#include "PackWeights.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

/// Rounds to the nearest even bf16, in half the usual instructions. A NaN among
/// such sums has nothing in its low half that could carry, so it needs no test.
static Val roundSumsOfBf16(KernelBuilder &kb, Val sums) {
  Val bits = kb.bitcast(sums, kb.getI32Type());
  Val halves = kb.bitcast(bits + 0x7FFF + (bits >> 16 & 1), kb.getBF16Type());
  return kb.shuffle(halves, halves, sums.getLanes(),
                    [](int i) { return 2 * i + 1; });
}

namespace {
struct Item {
  RowBlock group;
  Val firstBlock, blocks, firstPanel, panels;
};

/// Some units of a group's rows.
struct RowPass {
  Val firstUnit, units, steps, isLast;
};

/// The part of an expert's result that one call of the microkernel sums.
struct ResultTile {
  Val expert, firstRow, rows, firstColumn;
};

class OuterProductTask {
public:
  OuterProductTask(Host &host, OuterProductOp op, const OuterProductPlan &plan)
      : schedule(host, op, plan), task(host, op), kb(task.kb), op(op),
        plan(plan), tile(plan.tile) {
    const OuterProductScratch &scratch = schedule.scratch;
    Ptr memory = task.pass(host.getScratch() + scratch.firstThread);
    memory = memory + task.getThread() * task.pass(scratch.threadBytes);
    block = memory.as(tile.lhs);
    strip = (memory + task.pass(scratch.strip)).as(tile.weight);
    sums = (memory + task.pass(scratch.sums)).as(kb.getF32Type());
    passUnits = task.pass(schedule.passUnits);
    if (plan.mayStream)
      streams = equal(kb.toInteger(task.getTensor(op).data) % lineBytes, 0);
  }

  void launch() {
    Val ranges = task.pass(schedule.ranges);
    withEngine(kb, tile, [&] {
      task.forEachItem(Val(-1), [&](Val number, const Vals &lastStrip) {
        Val stripNumber = number / ranges;
        Item item = getItem(stripNumber, number % ranges);
        kb.when(changesResult(item.group), [&] {
          multiplyInPasses(item, differ(stripNumber, lastStrip[0]));
        });
        return Vals{stripNumber};
      });
    });
    // Only a fence orders streaming stores before the thread's end.
    if (plan.mayStream)
      LLVM::FenceOp::create(kb, LLVM::AtomicOrdering::seq_cst);
    task.launch(schedule.items);
  }

private:
  Item getItem(Val stripNumber, Val range) {
    Val strips = task.pass(schedule.strips);
    Val panels = task.pass(schedule.stripPanels);
    Val blocks = task.pass(schedule.rangeBlocks);
    Val firstPanel = stripNumber % strips * panels, firstBlock = range * blocks;
    return {RowBlock::load(task.pass(schedule.groups), stripNumber / strips),
            firstBlock, min(blocks, plan.blocks - firstBlock), firstPanel,
            min(panels, plan.panels - firstPanel)};
  }

  /// An empty group adds nothing to a result that is `onto` itself.
  Val changesResult(const RowBlock &group) {
    if (!op.getOnto())
      return 1;
    Val onto = kb.toInteger(task.getTensor(op.getOnto()).data);
    return differ(onto, kb.toInteger(task.getTensor(op).data)) |
           (group.rows > 0);
  }

  void pack(Side side, const RowBlock &group, const PackRange &range,
            Ptr packed, Val vectorBytes, Val unitBytes) {
    auto getRow = [&](Val row) {
      return getFactorRow(task, op, side, group.firstRow + row);
    };
    int64_t width = side == Side::Lhs ? plan.height : plan.width;
    packAlongWidth(kb, tile, {getRow, group.rows, width, 1, /*isCold=*/true},
                   range, packed, vectorBytes, unitBytes);
  }

  void packBlock(const RowBlock &group, const RowPass &pass, Val top,
                 Val rows) {
    int64_t unitBytes = plan.unitRows * tile.getStepBytes();
    Val vectors = ceilDiv(rows, tile.lanes);
    kb.forEach(pass.units, [&](Val unit) {
      Ptr to = block.plusBytes(unit * unitBytes);
      pack(Side::Lhs, group,
           {top / tile.lanes, vectors, pass.firstUnit + unit, 1}, to,
           tile.getUnitBytes(), unitBytes);
      kb.forEach(vectors, [&](Val v) {
        transposeUnit(kb, tile, to.plusBytes(v * tile.getUnitBytes()));
      });
    });
  }

  /// An empty group has one pass of no steps, which gives zeros.
  void multiplyInPasses(const Item &item, Val isNewStrip) {
    Val steps = ceilDiv(item.group.rows, tile.getWordDepth());
    Val units = ceilDiv(steps, tile.lanes);
    Val firstVector = item.firstPanel * 2;
    Val vectors = min(item.panels * 2, plan.vectors - firstVector);
    kb.forEach({0, max(units, 1), passUnits}, [&](Val unit) {
      Val end = min(unit + passUnits, units);
      RowPass pass{unit, end - unit,
                   min(end * tile.lanes, steps) - unit * tile.lanes,
                   equal(end, units)};
      kb.when(isNewStrip | (units > passUnits), [&] {
        pack(Side::Rhs, item.group, {firstVector, vectors, unit, pass.units},
             strip, pass.units * tile.getUnitBytes(), tile.getUnitBytes());
      });
      kb.forEach(item.blocks, [&](Val b) { multiplyBlock(item, pass, b); });
    });
  }

  void multiplyBlock(const Item &item, const RowPass &pass, Val b) {
    Val top = (item.firstBlock + b) * plan.blockRows;
    Val rows = min(plan.height - top, plan.blockRows);
    packBlock(item.group, pass, top, rows);
    Tiling tiling(tile, rows);
    Val isFirst = equal(pass.firstUnit, 0);
    Val vectorBytes = pass.units * tile.getUnitBytes();
    kb.forEach(tiling.tiles, [&](Val t) {
      Val first = tiling.getFirstRow(t), height = tiling.getHeight(t);
      kb.forEach(item.panels, [&](Val i) {
        Val panel = item.firstPanel + i;
        ResultTile place{item.group.expert, top + first,
                         min(height, rows - first),
                         panel * tile.getPanelSums()};
        Val keptRow = (b * plan.blockRows + first) * item.panels + i * height;
        Ptr at = sums + select(isFirst & pass.isLast, 0, keptRow) *
                            tile.getPanelSums();
        Ptr left = strip.plusBytes(vectorBytes * 2 * i);
        // A lone last vector is multiplied twice.
        Ptr right = select(panel * 2 + 1 < plan.vectors,
                           left.plusBytes(vectorBytes), left);
        kb.when(select(streams, 0, pass.isLast), [&] { fetchTile(place); });
        multiplyTile(kb, tile,
                     {tiling.getQuanta(t),
                      block + first * tile.getUnitDepth(),
                      plan.unitRows,
                      {left, right},
                      pass.steps,
                      at,
                      isFirst,
                      Prefetch{{at, at}}});
        kb.when(pass.isLast, [&] { finishTile(place, at); });
      });
    });
  }

  /// Row `r` of a tile, in the result or in `onto`.
  Ptr locate(Value tensor, const ResultTile &place, Val r) {
    Vals indices{place.expert, place.firstRow + r, place.firstColumn};
    return task.getTensor(tensor).at(
        ArrayRef(indices).drop_front(!op.getCounts()));
  }

  void fetchTile(const ResultTile &place) {
    kb.forEach(place.rows, [&](Val r) {
      prefetchElements(locate(op, place, r), tile.getPanelSums());
      if (op.getOnto())
        prefetchElements(locate(op.getOnto(), place, r), tile.getPanelSums());
    });
  }

  void finishTile(const ResultTile &place, Ptr from) {
    auto write = [&](int columns, function_ref<void(Ptr, Val)> store) {
      kb.forEach(place.rows, [&](Val r) {
        Val values = (from + r * tile.getPanelSums()).load(columns);
        if (op.getOnto())
          values =
              kb.f32(locate(op.getOnto(), place, r).load(columns)) + values;
        else if (tile.lhs.isBF16() && op.getType().getElementType().isBF16())
          values = roundSumsOfBf16(kb, values);
        store(locate(op, place, r), values);
      });
    };
    auto finish = [&](int columns) {
      kb.when(
          streams, [&] { write(columns, streamLines); },
          [&] {
            write(columns, [](Ptr to, Val values) { to.store(values); });
          });
    };
    int whole = int(tile.getPanelSums()), tail = int(plan.width % whole);
    kb.when(
        tail == 0 ? Val(1) : place.firstColumn < plan.width - tail,
        [&] { finish(whole); }, [&] { finish(tail); });
  }

  OuterProductSchedule schedule;
  Task task;
  KernelBuilder &kb;
  OuterProductOp op;
  const OuterProductPlan &plan;
  const TileShape &tile;
  Ptr block, strip, sums;
  Val passUnits, streams = 0;
};
} // namespace

Val cpu::getOuterProductScratchBytes(Host &host, OuterProductOp op,
                                     const Isa &isa) {
  return OuterProductScratch(host, op, OuterProductPlan(op, isa)).totalBytes;
}

void cpu::runOuterProduct(Host &host, OuterProductOp op, const Isa &isa) {
  OuterProductTask(host, op, OuterProductPlan(op, isa)).launch();
}
