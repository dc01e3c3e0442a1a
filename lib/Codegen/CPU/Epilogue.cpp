// Turns the sums of a matmul stage into its results.

#include "../Bodies.h"
#include "../StageRows.h"
#include "Matmul.h"

using namespace mlir;
using namespace moe;
using namespace moe::cpu;
using Output = MatmulStageOp::Output;

/// A strip's rows are too short for the CPU to see them coming, so the epilogue
/// fetches this many ahead.
static constexpr int64_t rowsAhead = 4;

/// About the bytes that make zeroing worth handing to another thread.
static constexpr int64_t zeroedItemBytes = 256 << 10;

/// Fetches the elements that the epilogue reads and writes at a place.
static void fetchElements(Kernel &kernel, MatmulStageOp op, Val row, Val column,
                          int64_t columns) {
  for (auto [input, map] :
       llvm::zip_equal(op.getIns(), op.getIndexingMapsArray())) {
    TensorRef tensor = kernel.getTensor(input);
    if (!tensor.splat && map.getNumResults() == 2 &&
        map.getResult(0).isFunctionOfDim(MatmulStageOp::Row) &&
        map.getResult(1).isFunctionOfDim(MatmulStageOp::Column))
      prefetchElements(tensor.at({row, column}), columns);
  }
  for (const Output &output : op.getOutputs()) {
    if (output.kind == Output::RowSums)
      continue;
    TensorRef result = kernel.getTensor(output.tensor);
    if (output.kind == Output::Pair && op.getInterleaved())
      prefetchElements(result.at({row, column * 2}), columns * 2);
    else
      for (int64_t part = 0; part < output.countValues(); ++part)
        prefetchElements(result.at({row, column + part * op.getWidth()}),
                         columns);
  }
}

/// One row's sums of a product, for `columns` columns from a panel's first on.
static Val loadSums(KernelBuilder &kb, const MatmulPlan &plan, int64_t product,
                    int columns, function_ref<Ptr(int64_t panel)> getSums) {
  int run = int(plan.tile.getPanelSums() / plan.products);
  if (columns <= run)
    return (getSums(0) + product * run).load(columns);
  Val front = (getSums(0) + product * run).load(run);
  Val back = loadSums(kb, plan, product, columns - run,
                      [&](int64_t panel) { return getSums(panel + 1); });
  front = kb.padWithZeros(front, columns);
  return kb.shuffle(front, kb.padWithZeros(back, columns), columns,
                    [&](int i) { return i < run ? i : columns + i - run; });
}

void cpu::finishStrip(Kernel &kernel, MatmulStageOp op, const MatmulPlan &plan,
                      const RowBlock &block, const Strip &strip,
                      function_ref<Ptr(Val, Val)> getSums) {
  KernelBuilder &kb = kernel.kb;
  auto finish = [&](Val r, Val i, const OutputPlace &place, int columns) {
    Vals sums;
    for (int64_t product = 0; product < plan.products; ++product)
      sums.push_back(loadSums(kb, plan, product, columns, [&](int64_t panel) {
        return getSums(i + panel, r);
      }));
    Vals yielded = emitEpilogue(kernel, op, sums, place);
    storeElements(kernel, op, yielded, place);
    for (const Output &output : op.getOutputs())
      if (output.kind == Output::RowSums)
        kernel.getTensor(output.tensor)
            .store({place.row, place.column / MatmulStageOp::summedColumns},
                   kb.reduceLanes(yielded[output.firstValue], std::plus()));
  };

  int whole = int(plan.epilogueColumns), tail = int(plan.width % whole);
  kb.forEach(block.rows, [&](Val r) {
    Val ahead = block.firstRow + min(r + rowsAhead, block.rows - 1);
    kb.forEach({0, strip.panels, plan.epiloguePanels}, [&](Val i) {
      Val column = (strip.firstPanel + i) * (whole / plan.epiloguePanels);
      OutputPlace place{block.firstRow + r, column, block.expert};
      fetchElements(kernel, op, ahead, column, whole);
      kb.when(
          tail == 0 ? Val(1) : column < plan.width - tail,
          [&] { finish(r, i, place, whole); },
          [&] { finish(r, i, place, tail); });
    });
  });
}

void cpu::zeroDeadRows(Host &host, MatmulStageOp op, Val first) {
  Task task(host, op, "dead_rows");
  KernelBuilder &kb = task.kb;
  int64_t allBytes = 0;
  for (const Output &output : op.getOutputs())
    allBytes += getRowBytes(output.tensor.getType());
  int64_t itemRows = llvm::divideCeilSigned(zeroedItemBytes, allBytes);
  task.forEachItem({}, [&](Val item, const Vals &) {
    Val top = task.pass(first) + item * itemRows;
    Val rows = min(task.getRows(op.getResult(0)) - top, itemRows);
    for (const Output &output : op.getOutputs()) {
      Ptr to = task.getTensor(output.tensor).at(top);
      Val bytes = rows * getRowBytes(output.tensor.getType());
      LLVM::MemsetOp::create(kb, to.address, kb.constant(kb.getI8Type(), 0),
                             bytes, /*isVolatile=*/false);
    }
    return Vals();
  });
  Val items = ceilDiv(host.getRows(op.getResult(0)) - first, itemRows);
  task.launch(select(zeroesDeadRows(host), items, 0));
}
