// Finds each term's row, through `sources` if the operand is gathered.

#include "FactorCopy.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

FactorCopy::FactorCopy(Kernel &kernel, const OuterPlan &plan, Side side,
                       const OuterTile &tile, int slabColumns, int threads)
    : kernel(kernel), plan(plan), side(side), tile(tile),
      slabColumns(slabColumns),
      factor(kernel.getTensor(plan.op.getFactor(side))),
      copy(kernel.kb, factor.data.element, plan.tile.depth, slabColumns,
           threads) {
  if (!plan.op.gathers(side))
    return;
  KernelBuilder &kb = kernel.kb;
  while (nextSources.size() < copy.getRows().size())
    nextSources.push_back(kb.variable(kb.i32(0)));
  kb.when(tile.terms.rows > 0, [&] { lookUp(0); });
}

void FactorCopy::lookUp(Val step) const {
  TensorRef sources = kernel.getTensor(plan.op.getSources());
  for (auto [row, next] : llvm::zip_equal(copy.getRows(), nextSources))
    next.store(
        sources.load(tile.terms.firstRow +
                     min(step * plan.tile.depth + row, tile.terms.rows - 1)));
}

void FactorCopy::start(Ptr to, Val step) const {
  bool gathers = plan.op.gathers(side);
  Val firstColumn = tile.getFirstColumn(side);
  SmallVector<TileCopy::Source> rows;
  for (auto [i, row] : llvm::enumerate(copy.getRows())) {
    Val term = step * plan.tile.depth + row;
    Val source = gathers ? nextSources[i].load() / plan.op.getK()
                         : tile.terms.firstRow + term;
    rows.push_back({factor.at({source, firstColumn}), term < tile.terms.rows});
  }
  if (gathers)
    lookUp(step + 1);

  int columns = plan.getColumns(side);
  for (int first = 0; first < columns; first += slabColumns) {
    Ptr slab = to.as(factor.data.element) + first * plan.tile.depth;
    copy.start({slab, plan.tile.depth, slabColumns}, 0, 0, rows,
               TileCopy::getColumns(factor, firstColumn + first, columns));
    for (TileCopy::Source &row : rows)
      row.start = row.start + slabColumns;
  }
}
