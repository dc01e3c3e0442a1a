// Multiplies a few rows by [out, in] weights in place. The lanes run along the
// depth, so the weights stream through once and are never transposed.

#include "../Bodies.h"
#include "Matmul.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;

/// `sums` plus the products of one unit's depths of a row and a column.
static Val addUnit(KernelBuilder &kb, const TileShape &tile, Val sums, Val row,
                   Val column) {
  if (tile.engine != Engine::Fma)
    return dotPairs(sums, row, column);
  for (int half = 0; half < tile.getWordDepth(); ++half) {
    auto widen = [&](Val values) {
      return kb.f32(kb.slice(values, half * tile.lanes, tile.lanes));
    };
    Val factor = widen(row);
    sums = fma(factor, widen(column), sums);
  }
  return sums;
}

void cpu::multiplyShortBlock(Kernel &kernel, MatmulStageOp op,
                             const MatmulPlan &plan, const RowBlock &block,
                             function_ref<ColumnPair(Val)> getColumns,
                             Ptr sums) {
  KernelBuilder &kb = kernel.kb;
  const TileShape &tile = plan.tile;
  int unitDepth = int(tile.getUnitDepth()), tail = int(plan.depth % unitDepth);
  kb.specialize(block.rows, 1, plan.shortRows, [&](int height) {
    SmallVector<Ptr> rows;
    for (int r = 0; r < height; ++r)
      rows.push_back(getLhsRow(kernel, op, block.firstRow + r));

    kb.forEach(tile.lanes, [&](Val lane) {
      ColumnPair columns = getColumns(lane);
      auto add = [&](Val depth, int count, Vals running) {
        auto load = [&](Ptr from) {
          return kb.padWithZeros((from + depth).load(count), unitDepth);
        };
        for (int v = 0; v < 2; ++v) {
          prefetchLine(columns.next[v] + depth);
          Val column = load(columns.now[v]);
          for (int r = 0; r < height; ++r)
            running[2 * r + v] =
                addUnit(kb, tile, running[2 * r + v], load(rows[r]), column);
        }
        return running;
      };
      Val zero = kb.constant(kb.withLanes(kb.getF32Type(), tile.lanes), 0);
      Vals totals = kb.loop({0, plan.depth - tail, unitDepth},
                            Vals(size_t(height) * 2, zero),
                            [&](Val depth, const Vals &running) {
                              return add(depth, unitDepth, running);
                            });
      if (tail)
        totals = add(plan.depth - tail, tail, totals);
      for (auto [i, total] : llvm::enumerate(totals))
        (sums + (lane + i * tile.lanes))
            .store(kb.reduceLanes(total, [](Val a, Val b) { return a + b; }));
    });
  });
}
