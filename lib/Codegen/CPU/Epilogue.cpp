// Turns the sums of a matmul stage into its results.

#include "../Bodies.h"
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
                          int lanes) {
  for (auto [input, map] :
       llvm::zip_equal(op.getIns(), op.getIndexingMapsArray())) {
    TensorRef tensor = kernel.getTensor(input);
    if (!tensor.splat && map.getNumResults() == 2 &&
        map.getResult(0).isFunctionOfDim(MatmulStageOp::Row) &&
        map.getResult(1).isFunctionOfDim(MatmulStageOp::Column))
      prefetchLine(tensor.at({row, column}));
  }
  for (const Output &output : op.getOutputs()) {
    if (output.kind == Output::RowSums)
      continue;
    bool interleaves = output.kind == Output::Pair && op.getInterleaved();
    for (int64_t part = 0; part < output.countValues(); ++part)
      prefetchLine(kernel.getTensor(output.tensor)
                       .at({row, interleaves ? column * 2 + part * lanes
                                             : column + part * op.getWidth()}));
  }
}

void cpu::finishStrip(Kernel &kernel, MatmulStageOp op, const MatmulPlan &plan,
                      const RowBlock &block, const Strip &strip,
                      function_ref<Ptr(Val, Val)> getSums) {
  KernelBuilder &kb = kernel.kb;
  int lanes = plan.tile.lanes, tail = int(plan.width % lanes);
  int64_t perPanel = 2 / plan.products;
  Val first = strip.firstPanel * perPanel;
  Val vectors = min(strip.panels * perPanel, plan.vectors - first);
  auto rowSums = llvm::filter_to_vector(op.getOutputs(), [](Output output) {
    return output.kind == Output::RowSums;
  });
  Vals zeros(rowSums.size(),
             kb.constant(kb.withLanes(kb.getF32Type(), lanes), 0));

  // Writes the elements of vector `i`, and gives its terms of each row sum.
  auto finish = [&](Val r, Val i, int columns) {
    Ptr from = getSums(i / perPanel, r) + i % perPanel * lanes;
    OutputPlace place{block.firstRow + r, (first + i) * lanes, block.expert};
    Vals sums;
    for (int product = 0; product < plan.products; ++product)
      sums.push_back((from + product * lanes).load(columns));
    Vals yielded = emitEpilogue(kernel, op, sums, place);
    storeElements(kernel, op, yielded, place);
    return llvm::map_to_vector(rowSums, [&](Output output) {
      return kb.padWithZeros(yielded[output.firstValue], lanes);
    });
  };

  kb.forEach(block.rows, [&](Val r) {
    Val row = block.firstRow + r;
    Val ahead = block.firstRow + min(r + rowsAhead, block.rows - 1);
    kb.loop(vectors, zeros, [&](Val i, Vals running) {
      Val column = (first + i) * lanes, end = column + lanes;
      fetchElements(kernel, op, ahead, column, lanes);
      Vals terms = kb.choose(
          tail == 0 ? Val(1) : end <= plan.width,
          [&] { return finish(r, i, lanes); },
          [&] { return finish(r, i, tail); });
      if (rowSums.empty())
        return running;
      for (auto [sum, term] : llvm::zip_equal(running, terms))
        sum = sum + term;
      constexpr int64_t summed = MatmulStageOp::summedColumns;
      return kb.choose(
          equal(end % summed, 0) | (end >= plan.width),
          [&] {
            for (auto [output, sum] : llvm::zip_equal(rowSums, running))
              kernel.getTensor(output.tensor)
                  .store({row, column / summed},
                         kb.reduceLanes(sum, std::plus()));
            return zeros;
          },
          [&] { return running; });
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
  task.launch(ceilDiv(host.getRows(op.getResult(0)) - first, itemRows));
}
