// A matmul stage on a GPU. A block finds its tile, streams gathered rows and
// weights through a ring in shared memory, and then passes its sums through the
// same memory, so that the epilogue writes whole runs of each row.

#include "../Bodies.h"
#include "Instructions.h"
#include "Multiplier.h"
#include "StagedSums.h"
#include "Stages.h"

#include <numeric>

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;

/// Runs `steps` steps with `stages` buffers: `load` starts to fill one, and
/// `use` reads it `stages` - 1 steps later.
static Vals pipeline(KernelBuilder &kb, int64_t steps, int stages,
                     const Vals &initial,
                     function_ref<void(Val step, Val buffer)> load,
                     function_ref<Vals(Val step, Val buffer, Vals)> use) {
  // One loop fills the ring and then uses it, so each body is emitted once.
  int lead = stages - 1;
  Vals results =
      kb.loop(steps + lead, initial, [&](Val ahead, const Vals &values) {
        Val step = ahead - lead, isFilled = step >= 0;
        kb.when(isFilled, [&] {
          awaitCopies(kb, lead - 1);
          // After this, every thread's part of this step has landed, and no
          // thread still reads the last step's buffer, which is filled next.
          synchronizeBlock(kb);
        });
        kb.when(ahead < steps, [&] { load(ahead, ahead % stages); });
        // Even an empty group is committed, so that groups count steps.
        commitCopies(kb);
        return kb.choose(
            isFilled, [&] { return use(step, step % stages, values); },
            [&] { return values; });
      });
  // The last buffer may be overwritten only when every thread has read it.
  synchronizeBlock(kb);
  return results;
}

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
    place = findRowTile(kernel, op, tile.rows, block / columnTiles);
    firstColumn = block % columnTiles * resultColumns;
    kb.when(place.rows > 0, [&] {
      std::unique_ptr<Multiplier> multiplier =
          Multiplier::create(kb, plan, tile);
      finish(*multiplier, multiply(*multiplier));
    });
    return kernel.finish(getMostRowTiles(kernel.host, op, tile.rows) *
                         columnTiles);
  }

private:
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

  /// Bounds and alignment of `size` columns of `tensor`, from `first` on.
  static TileCopy::Columns getColumns(const TensorRef &tensor, int64_t size,
                                      Val first, int tileSize, int64_t stride) {
    return {size % tileSize == 0 ? std::nullopt : std::optional(size - first),
            stride, tensor.getAlignment(std::gcd(size, tileSize))};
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

  void loadWeights(const TileCopy &copy, const SharedTile &to, Val step) {
    int scale = plan.interleaved ? 2 : 1, columns = getPartColumns();
    Val depth = getDepthOffset(step, copy.getColumn());
    for (int part = 0; part * columns < tile.columns; ++part) {
      TensorRef weights = kernel.getTensor(op.getWeights()[part]);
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
                   getColumns(weights, plan.depth, depth, tile.depth, 1));
      else
        copy.start(to, 0, part * columns, sources,
                   getColumns(weights, plan.width * scale, firstColumn * scale,
                              columns, weights.strides.back() / scale));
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
    SmallVector<TileCopy::Source> lhsRows;
    for (Val row : rowCopy.getRows())
      lhsRows.push_back(
          {getLhsRow(kernel, op, place.firstRow + min(row, place.rows - 1)),
           row < place.rows});

    auto load = [&](Val step, Val buffer) {
      Val depth = getDepthOffset(step, rowCopy.getColumn());
      Val offset = buffer * bufferBytes;
      SmallVector<TileCopy::Source> sources = lhsRows;
      for (TileCopy::Source &source : sources)
        source.start = source.start + depth;
      rowCopy.start(rows.movedBy(offset), 0, 0, sources,
                    getColumns(kernel.getTensor(op.getLhs()), plan.depth, depth,
                               tile.depth, 1));
      loadWeights(weightCopy, weights.movedBy(offset), step);
    };
    auto use = [&](Val, Val buffer, const Vals &sums) {
      Val offset = buffer * bufferBytes;
      SharedTile currentRows = rows.movedBy(offset);
      return multiplier.multiply(currentRows, weights.movedBy(offset), sums);
    };
    int64_t steps = llvm::divideCeilSigned(plan.depth, int64_t(tile.depth));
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
/// crowd the GPU.
Launch nvidia::generateMatmul(Host &host, DeviceModule &device,
                              MatmulStageOp op) {
  MatmulPlan plan(op);
  Val rows = host.getRows(op.getResult(0));
  Val multiprocessors = host.getInteger(offsetof(MoeAbiCall, multiprocessors));
  std::optional<Launch> chosen;
  Val shorterIsCrowded;
  for (const TilePlan &tile : llvm::reverse(plan.tiles)) {
    Launch launch = MatmulKernel(host, device, op, plan, tile).generate();
    // Up to 64 rows the weights' bytes bound the time, so padding is free.
    int64_t leastRows = tile.rows <= 64 ? 16 : tile.rows;
    Val fits = plan.isSliced() ? shorterIsCrowded
                               : (rows >= plan.experts * leastRows) &
                                     (launch.blocks >= multiprocessors);
    chosen = chosen ? Launch::choose(fits, launch, *chosen) : launch;
    shorterIsCrowded = launch.blocks > multiprocessors * tile.mostBlocks;
  }
  return *chosen;
}
