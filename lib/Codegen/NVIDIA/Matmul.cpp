// A matmul stage on a GPU. A block finds its tile, streams gathered rows and
// weights through a ring in shared memory, and then passes its sums through the
// same memory, so that the epilogue writes whole runs of each row.

#include "../Bodies.h"
#include "../StageRows.h"
#include "Instructions.h"
#include "Multiplier.h"
#include "StagedSums.h"
#include "Stages.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

namespace {
class MatmulKernel {
public:
  MatmulKernel(Host &host, DeviceModule &device, MatmulStageOp op,
               const MatmulPlan &plan, const TilePlan &tile)
      : kernel(host, device, op, "by" + std::to_string(tile.rows),
               tile.threads),
        kb(kernel.kb), op(op), plan(plan), tile(tile),
        startsEarly(device.sm >= 90),
        resultColumns(tile.columns / int(plan.products)),
        columnTiles(
            llvm::divideCeilSigned(plan.width, int64_t(resultColumns))) {}

  Launch generate() {
    // Neighbouring blocks share their rows, and soon after them their weights.
    Val block = getBlockIndex(kb);
    if (tile.slices > 1 && startsEarly)
      prefetchWeights(block);
    // A router's tallest tile leaves no room for the gate's blocks, which would
    // crowd onto the multiprocessors that come free first.
    kernel.awaitEarlierKernels(plan.isSliced() && &tile == &plan.tiles.front()
                                   ? Handover::AtExit
                                   : getHandover(op));
    Val most = getMostRowTiles(kernel.host, op, tile.rows) * columnTiles;
    if (kernel.host.part || getSparsity(op.getCounts()) > 1)
      return generateSparse(most);
    takeTile(block);
    return kernel.finish(most);
  }

  Val countLikelyTiles() const {
    return getLikelyRowTiles(kernel.host, op, tile.rows) * columnTiles;
  }

private:
  /// Gives whether there is such a tile.
  Val takeTile(Val number) {
    place = findRowTile(kernel, op, tile.rows, number / columnTiles);
    firstColumn = number % columnTiles * resultColumns;
    Val exists = place.rows > 0;
    kb.when(exists, [&] {
      std::unique_ptr<Multiplier> multiplier = Multiplier::create(
          kb,
          {plan.usesTensorCores ? plan.lhs : Type(),
           /*rowsDepthFirst=*/false, plan.layout == Layout::InOut},
          tile);
      finish(*multiplier, multiply(*multiplier));
    });
    return exists;
  }

  /// Most of the `most` blocks would find no tile. So there are only as many as
  /// are likely to, or as fill the GPU, and they go on until none is left.
  Launch generateSparse(Val most) {
    kb.loopWhile(
        getBlockIndex(kb),
        [&](const Vals &number) { return takeTile(number[0]); },
        [&](const Vals &number) {
          synchronizeBlock(kb); // The staged sums have been read.
          return Vals{number[0] + getBlockCount(kb)};
        });
    constexpr int residentBlocks = 2;
    Val filling =
        kernel.host.getInteger(offsetof(MoeAbiCall, multiprocessors)) *
        residentBlocks;
    return kernel.finish(min(most, max(countLikelyTiles(), filling)));
  }

  /// The ring holds only part of a thin tile's weights, and can be filled only
  /// when the kernel before has ended. So the first blocks fetch them all to
  /// L2.
  void prefetchWeights(Val block) {
    constexpr int64_t bytes = 64;
    TensorRef weights = kernel.getTensor(op.getWeights()[0]);
    int64_t run = bytes / sizeOf(plan.weight);
    int64_t runs = llvm::divideCeilSigned(weights.shape[1], run);
    Val first = kb.i64(block) * tile.threads + getThreadIndex(kb);
    kb.when(block < columnTiles, [&] {
      kb.forEach(
          {first, weights.shape[0] * runs, columnTiles * tile.threads},
          [&](Val i) { prefetch(weights.at({i / runs, i % runs * run})); });
    });
  }

  /// One product's share of the tile's raw columns, or all of them.
  int getPartColumns() const {
    return plan.interleaved ? tile.columns : resultColumns;
  }

  /// The depth in the operands of the tile's depth `at`, less `at`.
  Val getDepthOffset(Val step, Val at) const {
    int part = tile.depth / tile.slices;
    if (tile.slices == 1)
      return step * part;
    return step * part + at / part * (plan.sliceDepth - part);
  }

  void loadWeights(const TileCopy &copy, const SharedTile &to, int term,
                   Val step) {
    int scale = plan.interleaved ? 2 : 1, columns = getPartColumns();
    Val depth = getDepthOffset(step, copy.getColumn());
    for (int part = 0; part * columns < tile.columns; ++part) {
      TensorRef weights = kernel.getTensor(op.getWeights()[term + part]);
      auto source = [&](Val row, int64_t rows, int tileRows, Val column) {
        Vals indices{place.expert, row, column};
        return TileCopy::Source{
            weights.at(ArrayRef(indices).take_back(weights.shape.size())),
            rows % tileRows == 0 ? Val(1) : row < rows};
      };
      SmallVector<TileCopy::Source> sources;
      for (Val row : copy.getRows())
        sources.push_back(
            plan.layout == Layout::OutIn
                ? source(firstColumn + row, plan.width, columns, depth)
                : source(getDepthOffset(step, row) + row, plan.depth,
                         tile.depth, firstColumn));
      if (plan.layout == Layout::OutIn)
        copy.start(to, part * columns, 0, sources,
                   TileCopy::getColumns(weights, depth, tile.depth));
      else
        copy.start(to, 0, part * columns, sources,
                   TileCopy::getColumns(weights, firstColumn, columns, scale));
    }
  }

  Vals multiply(const Multiplier &multiplier) {
    bool outIn = plan.layout == Layout::OutIn;
    Ptr shared = kernel.getSharedMemory(0);
    SharedTile rows{shared.as(plan.lhs), tile.rows, tile.depth};
    SharedTile weights{(shared + rows.getBytes()).as(plan.weight),
                       outIn ? tile.columns : tile.depth,
                       outIn ? tile.depth : tile.columns};
    int64_t bufferBytes = rows.getBytes() + weights.getBytes();
    kernel.getSharedMemory(bufferBytes * tile.stages);

    TileCopy rowCopy(kb, plan.lhs, tile.rows, tile.depth, tile.threads);
    TileCopy weightCopy(kb, plan.weight, outIn ? getPartColumns() : tile.depth,
                        outIn ? tile.depth : getPartColumns(), tile.threads);
    // The gather happens here: each thread looks its rows up once.
    std::array<Value, 2> lhs{op.getLhs(), op.getSecondLhs()};
    std::array<SmallVector<TileCopy::Source>, 2> lhsRows;
    for (Val row : rowCopy.getRows()) {
      Val at = place.firstRow + min(row, place.rows - 1);
      lhsRows[0].push_back({getLhsRow(kernel, op, at), row < place.rows});
      if (lhs[1])
        lhsRows[1].push_back(
            {kernel.getTensor(lhs[1]).at(at), row < place.rows});
    }

    auto loadTerm = [&](int term, Val step, Val offset) {
      Val depth = getDepthOffset(step, rowCopy.getColumn());
      TileCopy::Columns columns =
          TileCopy::getColumns(kernel.getTensor(lhs[term]), depth, tile.depth);
      SmallVector<TileCopy::Source> sources = lhsRows[term];
      for (TileCopy::Source &source : sources)
        source.start = source.start + depth;
      rowCopy.start(rows.movedBy(offset), 0, 0, sources, columns);
      loadWeights(weightCopy, weights.movedBy(offset), term, step);
    };
    int64_t termSteps = llvm::divideCeilSigned(plan.depth, int64_t(tile.depth));
    auto load = [&](Val step, Val buffer) {
      kb.specialize(step / termSteps, 0, int(plan.terms) - 1, [&](int term) {
        loadTerm(term, step - term * termSteps, buffer * bufferBytes);
      });
    };
    auto use = [&](Val, Val buffer, const Vals &sums) {
      Val offset = buffer * bufferBytes;
      SharedTile currentRows = rows.movedBy(offset);
      return multiplier.multiply(currentRows, weights.movedBy(offset), sums);
    };
    int64_t steps = plan.terms * termSteps;
    size_t count = tile.rows * tile.columns * tile.slices / tile.threads;
    if (!plan.isSliced() || tile.slices > 1)
      return pipeline(kb, steps, tile.stages, Vals(count, kb.f32(0)), load,
                      use);

    // Carries the earlier slices' totals, and then this slice's sums.
    auto endSlice = [&](Vals values) {
      for (size_t i = 0; i < count; ++i)
        values[i] = values[i] + std::exchange(values[count + i], kb.f32(0));
      return values;
    };
    auto useInSlices = [&](Val step, Val buffer, Vals values) {
      values = kb.choose(
          equal(step % (plan.sliceDepth / tile.depth), 0),
          [&] { return endSlice(values); }, [&] { return values; });
      Vals sums = use(step, buffer, Vals(ArrayRef(values).drop_front(count)));
      llvm::copy(sums, &values[count]);
      return values;
    };
    Vals totals = endSlice(pipeline(
        kb, steps, tile.stages, Vals(2 * count, kb.f32(0)), load, useInSlices));
    totals.truncate(count);
    return totals;
  }

  /// Adds each later slice's rows to the first's, in order.
  void addSlices(const StagedSums &staged) {
    Val thread = getThreadIndex(kb);
    kb.when(thread < tile.rows * tile.columns, [&] {
      Val row = thread / tile.columns, column = thread % tile.columns;
      Val total = kb.f32(0);
      for (int slice = 0; slice < tile.slices; ++slice)
        total = total + staged.at(row + slice * tile.rows, column).load();
      staged.at(row, column).store(total);
    });
    synchronizeBlock(kb);
  }

  void finish(const Multiplier &multiplier, const Vals &sums) {
    // The padding puts the rows that a warp writes at once in different banks.
    int pitch = tile.columns + 8;
    Ptr memory =
        kernel.getSharedMemory(int64_t(tile.rows) * tile.slices * pitch * 4);
    StagedSums staged{memory.as(kb.getF32Type()), pitch, resultColumns,
                      plan.interleaved};
    multiplier.drain(sums, [&](Val row, Val column, Val values) {
      staged.at(row, column).store(values, int64_t(values.getLanes()) * 4);
    });
    synchronizeBlock(kb);
    if (tile.slices > 1)
      addSlices(staged);
    staged.finish(kernel, op, place, firstColumn, getThreadIndex(kb),
                  tile.threads);
  }

  DeviceKernel kernel;
  KernelBuilder &kb;
  MatmulStageOp op;
  const MatmulPlan &plan;
  const TilePlan &tile;
  bool startsEarly;
  int resultColumns;
  int64_t columnTiles;
  RowTile place;
  Val firstColumn;
};
} // namespace

/// Takes the tallest tile that a mean group fills well and that gives every
/// multiprocessor a block. A sliced product takes the shortest that does not
/// crowd the GPU. All give the same bits, so a part may choose for itself.
Launch nvidia::generateMatmul(Host &host, DeviceModule &device,
                              MatmulStageOp op) {
  MatmulPlan plan(op);
  Val rows = expectLiveRows(host.part ? countRoutesOfPart(host, op)
                                      : host.getRows(op.getResult(0)),
                            op.getCounts());
  Val multiprocessors = host.getInteger(offsetof(MoeAbiCall, multiprocessors));
  std::optional<Launch> chosen;
  Val shorterIsCrowded;
  for (const TilePlan &tile : llvm::reverse(plan.tiles)) {
    MatmulKernel kernel(host, device, op, plan, tile);
    Launch launch = kernel.generate();
    // Up to 64 rows the weights' bytes bound the time, so padding is free.
    int64_t leastRows = tile.rows <= 64 ? 16 : tile.rows;
    Val tiles = kernel.countLikelyTiles();
    Val fits = plan.isSliced() ? shorterIsCrowded
                               : (rows >= plan.experts * leastRows) &
                                     (tiles >= multiprocessors);
    chosen = chosen ? Launch::choose(fits, launch, *chosen) : launch;
    shorterIsCrowded = tiles > multiprocessors * tile.mostBlocks;
  }
  return *chosen;
}
