// An epilogue runs on the registers that hold the sums, a slab of 128-byte rows
// at a time. One that is unfit for that runs on sums staged in shared memory.

#include "Epilogue.h"
#include "../../Bodies.h"
#include "../StagedSums.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

namespace {
/// A thread's results in a slab of a warp's rows.
class SlabResults {
public:
  SlabResults(Kernel &kernel, const Stage &stage, const WarpSums &tile,
              int firstColumn);

  void write(const SharedTile &slab) const;

private:
  // A piece is what a thread has of one row in 8 raw columns. Even pieces are
  // in the upper 8 rows.
  Val getRow(size_t piece) const { return lane / 4 + piece % 2 * 8; }
  Val getColumn(size_t piece) const {
    return (lane % 4 + piece / 2 * 4) * lanes;
  }

  KernelBuilder &kb;
  Val lane;
  int lanes;
  Vals pieces;
};
} // namespace

static int getSlabColumns(const Stage &stage) {
  return slabRowBytes / int(sizeOf(stage.result));
}

SlabResults::SlabResults(Kernel &kernel, const Stage &stage,
                         const WarpSums &tile, int firstColumn)
    : kb(kernel.kb), lane(getThreadIndex(kb) % warpSize),
      lanes(stage.interleaved ? 1 : 2) {
  size_t productSums = tile.sums.size() / stage.products;
  for (int piece = 0; piece < getSlabColumns(stage) / 2 / lanes; ++piece) {
    size_t first = size_t(firstColumn / lanes) + size_t(piece) * 2;
    Vals sums;
    for (size_t product = 0; product < size_t(stage.products); ++product)
      sums.push_back(stage.interleaved
                         ? tile.sums[first + product]
                         : kb.fromLanes(tile.sums.slice(
                               first + product * productSums, 2)));
    // Past an edge, the epilogue's inputs come from the last place within it.
    Val row = tile.rows.firstRow + min(getRow(piece), tile.rows.rows - 1);
    Val column = tile.firstColumn + firstColumn + getColumn(piece);
    if (stage.width % getSlabColumns(stage) != 0)
      column = min(column, stage.width - lanes);
    pieces.push_back(
        emitEpilogue(kernel, stage.op, sums, {row, column, tile.rows.expert})
            .front());
  }
}

void SlabResults::write(const SharedTile &slab) const {
  int64_t elementBytes = sizeOf(slab.data.element);
  if (lanes == 1 || elementBytes != 2) {
    for (auto [piece, value] : llvm::enumerate(pieces))
      slab.at(getRow(piece), getColumn(piece))
          .store(value, lanes * elementBytes);
    return;
  }
  for (size_t first = 0; first < pieces.size(); first += 4)
    storeMatrices(
        slab.at(lane % 16, lane / 16 * 8 + first * 4),
        llvm::map_to_vector(ArrayRef(pieces).slice(first, 4), [&](Val pair) {
          return kb.bitcast(pair, kb.getI32Type());
        }));
}

/// Calls `finish` with the offset of each run of `columns` result columns that
/// starts within the result.
static void forEachRun(KernelBuilder &kb, const Stage &stage,
                       const WarpSums &tile, int columns,
                       function_ref<void(int)> finish) {
  int64_t all = int64_t(tile.sums.size()) * 2 / stage.products;
  int64_t inLastTile = (stage.width - 1) % all + 1;
  for (int first = 0; first < std::min(all, stage.width); first += columns)
    kb.when(first < inLastTile ? 1 : tile.firstColumn + first < stage.width,
            [&] { finish(first); });
}

void hopper::keepResult(Kernel &kernel, const Stage &stage,
                        const WarpSums &tile, const KeptRows &kept,
                        Val firstRow) {
  forEachRun(kernel.kb, stage, tile, side, [&](int first) {
    SlabResults(kernel, stage, tile, first)
        .write({kept.at(firstRow, tile.firstColumn + first), warpRows, side});
  });
}

ResultWriter::ResultWriter(DeviceKernel &kernel, const Stage &stage,
                           const Plan &plan, int stagingBytes)
    : kernel(kernel), kb(kernel.kb), stage(stage), plan(plan), warp(kb),
      boxes(stagingBytes / SharedLayout::boxBytes),
      nextBox(kb.variable(kb.i32(0))) {
  MatmulStageOp op = stage.op;
  if (plan.style != Plan::Decode && stage.finishesInRegisters)
    resultMap = kernel.passMap({.data = kernel.host.getData(op.getResult(0)),
                                .columns = stage.width,
                                .rows = kernel.host.getRows(op.getResult(0)),
                                .rowStride = stage.width,
                                .boxRows = warpRows});
}

void ResultWriter::storeSlab(const SharedTile &slab, const RowTile &rows,
                             Val column) const {
  auto storeWhole = [&] {
    onLeader(kb, [&] {
      storeBox(resultMap, {column, rows.firstRow, 0}, slab.data);
    });
  };
  // A box would run on into the next group.
  auto storeLastOfGroup = [&] {
    int lanes = slab.getChunkElements(), chunks = slab.columns / lanes;
    kb.forEach({warp.thread, rows.rows * chunks, warpSize}, [&](Val i) {
      Val r = i / chunks, c = i % chunks * lanes;
      kb.when(column + c < stage.width, [&] {
        kernel.getTensor(stage.op.getResult(0))
            .store({rows.firstRow + r, column + c},
                   slab.at(r, c).load(lanes, SharedTile::chunkBytes));
      });
    });
  };
  kb.when(equal(rows.rows, warpRows), storeWhole, storeLastOfGroup);
  commitStores(kb); // Even with no store, so that groups count slabs.
}

void ResultWriter::writeRows(const WarpSums &tile, Ptr staging) const {
  if (!stage.finishesInRegisters)
    return writeStaged(tile, staging);
  int columns = getSlabColumns(stage);
  forEachRun(kb, stage, tile, columns, [&](int first) {
    SlabResults results(kernel, stage, tile, first);
    Val box = nextBox.load();
    nextBox.store((box + 1) % boxes);
    SharedTile slab{(staging + box * SharedLayout::boxBytes).as(stage.result),
                    warpRows, columns};
    awaitStoreSources(kb, boxes - 1);
    warp.synchronize();
    results.write(slab);
    fenceSharedProxy(kb);
    warp.synchronize();
    storeSlab(slab, tile.rows, tile.firstColumn + first);
  });
}

void ResultWriter::writeStaged(const WarpSums &tile, Ptr staging) const {
  constexpr int rawColumns = SharedLayout::stagedColumns;
  StagedSums staged{staging.as(kb.getF32Type()), SharedLayout::stagedPitch,
                    rawColumns / int(stage.products), stage.interleaved,
                    // The other sums leave few registers for long arithmetic.
                    /*mostLanes=*/stage.looksUp ? 8 : 2};
  int parts = stage.interleaved ? 1 : int(stage.products);
  int partColumns = rawColumns / parts, runs = plan.columns / rawColumns;
  auto stageRun = [&](int run) {
    for (int column = 0; column < rawColumns; column += 8) {
      int raw = (column / partColumns * runs + run) * partColumns +
                column % partColumns;
      for (int half = 0; half < 2; ++half)
        staged.at(warp.thread / 4 + half * 8, warp.thread % 4 * 2 + column)
            .store(kb.fromLanes(tile.sums.slice(raw / 2 + half * 2, 2)), 8);
    }
  };
  // A loop, so that there is one copy of a long epilogue.
  Val left = ceilDiv(stage.width - tile.firstColumn, staged.columns);
  kb.forEach(min(left, runs), [&](Val run) {
    kb.specialize(run, 0, runs - 1, stageRun);
    warp.synchronize();
    staged.finish(kernel, stage.op, tile.rows,
                  tile.firstColumn + run * staged.columns, warp.thread,
                  warpSize);
    warp.synchronize();
  });
}

void ResultWriter::writeTransposed(ArrayRef<Val> sums, const RowTile &rows,
                                   Val firstColumn, Val group,
                                   Ptr staging) const {
  constexpr int threads = 4 * warpSize;
  StagedSums staged{staging.as(kb.getF32Type()), plan.getTransposedPitch(),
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
