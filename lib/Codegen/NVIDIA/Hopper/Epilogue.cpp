// An epilogue takes the registers that hold the sums, a run of 64 columns at a
// time. One that is unfit for that takes sums staged in shared memory.

#include "Epilogue.h"
#include "../../Bodies.h"
#include "../StagedSums.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

Epilogue::Epilogue(DeviceKernel &kernel, const Stage &stage, const Plan &plan,
                   const SharedLayout &layout, const WarpMemory &memory,
                   std::optional<KeptRows> kept)
    : kernel(kernel), kb(kernel.kb), stage(stage), plan(plan), layout(layout),
      warp(kb), staging(memory.staging.data.as(kb.getF32Type())),
      blocks(plan.getBlocks()),
      runs(int(llvm::divideCeil(
          std::min<int64_t>(plan.getResultColumns(stage), stage.width),
          side))) {
  if (plan.style == Plan::Decode || !stage.finishesInRegisters)
    return;
  inputs.emplace(kernel, stage, memory.inputs, memory.inputsArrived);
  writer.emplace(kernel, stage, memory.staging, kept);
}

void Epilogue::finishRows(const WarpTile &share,
                          function_ref<Vals()> multiply) const {
  if (stage.finishesInRegisters)
    return finishInRegisters(share, multiply);
  Vals sums = multiply();
  size_t each = sums.size() / blocks;
  for (int block = 0; block < blocks; ++block) {
    Run first = share.getRun(block, 0);
    kb.when(first.rows.rows > 0, [&] {
      finishStaged(ArrayRef(sums).slice(block * each, each), first);
    });
  }
}

void Epilogue::forEachRun(ArrayRef<Val> sums, RunVisitor visit) const {
  size_t parts = stage.interleaved ? 1 : stage.products;
  size_t partSums = sums.size() / blocks / parts;
  size_t runSums = stage.products * side / 2, each = runSums / parts;
  Vals inOrder;
  for (int block = 0; block < blocks; ++block)
    for (int run = 0; run < runs; ++run)
      for (size_t part = 0; part < parts; ++part)
        llvm::append_range(
            inOrder,
            sums.slice((block * parts + part) * partSums + run * each, each));

  if (stage.hasShortEpilogue()) {
    for (int i = 0; i < blocks * runs; ++i)
      visit(i / runs, i % runs, ArrayRef(inOrder).slice(i * runSums, runSums));
    return;
  }
  // Registers cannot be indexed, so the later sums move down after each run.
  kb.loop(blocks * runs, inOrder, [&](Val i, Vals left) {
    visit(i / runs, i % runs, ArrayRef(left).take_front(runSums));
    std::copy(left.begin() + runSums, left.end(), left.begin());
    return left;
  });
}

Val Epilogue::isLive(const Run &run) const {
  Val hasRows = run.rows.rows > 0;
  return stage.width % (int64_t(runs) * side) == 0
             ? hasRows
             : hasRows & (run.firstColumn < stage.width);
}

void Epilogue::request(const WarpTile &share, Val block, Val number) const {
  Run run = share.getRun(block, number);
  inputs->request(isLive(run) & (block < blocks), run.rows.firstRow,
                  run.firstColumn);
}

void Epilogue::finishInRegisters(const WarpTile &share,
                                 function_ref<Vals()> multiply) const {
  request(share, 0, 0);
  // A thread has two rows in each block.
  SmallVector<Vals> ofRows;
  for (int i = 0; i < 2 * blocks; ++i) {
    Val row = share.firstRow + i / 2 * side + getPieceRow(warp, i);
    ofRows.push_back(
        inputs->loadRow(share.tile.firstRow + min(row, share.tile.rows - 1),
                        share.tile.expert));
  }

  forEachRun(multiply(), [&](Val block, Val number, ArrayRef<Val> sums) {
    Run run = share.getRun(block, number);
    kb.when(isLive(run), [&] {
      SmallVector<Vals> fetched = inputs->take();
      Val isLast = (run.firstColumn + side >= stage.width) |
                   equal(kb.i32(number), runs - 1);
      request(share, select(isLast, block + 1, block),
              select(isLast, 0, number + 1));
      for (auto [i, input] : llvm::enumerate(stage.rowInputs))
        for (int half = 0; half < 2; ++half)
          fetched[input].push_back(select(equal(block, 0), ofRows[half][i],
                                          ofRows.end()[half - 2][i]));
      writer->write(
          [&](size_t piece) { return evaluate(piece, sums, fetched, run); },
          run);
    });
  });
}

/// Gives what a piece yields. `fetched` has, for each of `ins`, its pieces,
/// a value for each of the thread's two rows, or nothing.
Vals Epilogue::evaluate(size_t piece, ArrayRef<Val> sums,
                        ArrayRef<Vals> fetched, const Run &run) const {
  MatmulStageOp op = stage.op;
  int lanes = stage.getLanes();
  Vals arguments;
  for (size_t product = 0; product < size_t(stage.products); ++product)
    arguments.push_back(kb.fromLanes(sums.slice(
        piece * 2 + product * (stage.interleaved ? 1 : side / 2), lanes)));
  // Past an edge, loads go to the last place within it.
  Val row = min(getPieceRow(warp, piece), run.rows.rows - 1);
  Val column = run.firstColumn + getPieceColumn(warp, piece, lanes);
  if (stage.width % side != 0)
    column = min(column, stage.width - lanes);
  Position position = getEpiloguePosition(
      kernel, op, {run.rows.firstRow + row, column, run.rows.expert}, lanes);
  for (auto [input, map, values] :
       llvm::zip_equal(op.getIns(), op.getIndexingMapsArray(), fetched))
    arguments.push_back(values.empty()
                            ? position.load(kernel.getTensor(input), map)
                            : values[piece % values.size()]);
  return emitBody(kernel, *op.getBody(), arguments, position);
}

void Epilogue::finishStaged(ArrayRef<Val> sums, const Run &first) const {
  int rawColumns = layout.stagedColumns;
  StagedSums staged{staging, layout.getStagedPitch(),
                    rawColumns / int(stage.products), stage.interleaved,
                    // The other sums leave few registers for long arithmetic.
                    /*mostLanes=*/stage.looksUp ? 8 : 2};
  int parts = stage.interleaved ? 1 : int(stage.products);
  int partColumns = rawColumns / parts, steps = plan.columns / rawColumns;
  auto stageSums = [&](int step) {
    for (int column = 0; column < rawColumns; column += 8) {
      int raw = (column / partColumns * steps + step) * partColumns +
                column % partColumns;
      for (int half = 0; half < 2; ++half)
        staged
            .at(getPieceRow(warp, half), getPieceColumn(warp, half, 2) + column)
            .store(kb.fromLanes(sums.slice(raw / 2 + half * 2, 2)), 8);
    }
  };
  // A loop, so that there is one copy of a long epilogue.
  Val left = ceilDiv(stage.width - first.firstColumn, staged.columns);
  kb.forEach(min(left, steps), [&](Val step) {
    kb.specialize(step, 0, steps - 1, stageSums);
    warp.synchronize();
    staged.finish(kernel, stage.op, first.rows,
                  first.firstColumn + step * staged.columns, warp.thread,
                  warpSize);
    warp.synchronize();
  });
}

void Epilogue::finishTransposed(ArrayRef<Val> sums, const RowTile &rows,
                                Val firstColumn, Val group) const {
  constexpr int threads = 4 * warpSize;
  StagedSums staged{staging, plan.getTransposedPitch(),
                    plan.getResultColumns(stage), stage.interleaved};
  Val thread = getThreadIndex(kb) % threads;
  Val row = warp.thread % 4 * 2;
  Val column = thread / warpSize * warpRows + warp.thread / 4;
  synchronizeWarpgroup(kb, group); // The last tile's sums have been read.
  for (auto [number, sum] : llvm::enumerate(sums)) {
    size_t block = number / (plan.rows / 2), i = number % (plan.rows / 2);
    staged
        .at(row + (i / 4 * 8 + i % 2), column + (block * side + i / 2 % 2 * 8))
        .store(sum);
  }
  synchronizeWarpgroup(kb, group);
  staged.finish(kernel, stage.op, rows, firstColumn, thread, threads);
}
