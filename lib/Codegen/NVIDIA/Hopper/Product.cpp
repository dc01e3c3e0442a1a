// Weights arrive as boxes in either layout, and wgmma reads them as they lie.
// Rows arrive as boxes too, or are gathered by plain copies.

#include "Product.h"
#include "../../Bodies.h"
#include "Boxes.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

Product::Product(DeviceKernel &kernel, const Stage &stage, const Plan &plan,
                 const Ring &ring, std::optional<KeptRows> kept)
    : stage(stage), steps(plan.getSteps(stage)), kernel(kernel), kb(kernel.kb),
      plan(plan), ring(ring), kept(kept),
      partColumns(stage.interleaved ? plan.columns
                                    : plan.getResultColumns(stage)) {
  MatmulStageOp op = stage.op;
  for (Value weights : op.getWeights().take_front(stage.interleaved ? 1 : 2))
    weightMaps.push_back(passWeights(weights));
  if (!kept && !stage.copiesRows)
    for (Value lhs : stage.allLhs)
      rowMaps.push_back(kernel.passMap(
          mapRows(kernel.host, *resolveView(lhs), stage.depth,
                  kernel.host.getRows(lhs), std::min(plan.rows, side))));
}

Val Product::passWeights(Value weights) {
  StridedView view = *resolveView(weights);
  bool outIn = stage.layout == Layout::OutIn;
  int64_t width = stage.width * (stage.interleaved ? 2 : 1);
  int64_t rows = outIn ? width : stage.depth;
  int64_t rowStride = view.strides.end()[-2];
  return kernel.passMap({.data = kernel.host.getData(view.root) + view.offset,
                         .columns = outIn ? stage.depth : width,
                         .rows = rows,
                         .rowStride = rowStride,
                         .boxRows = outIn ? partColumns : side,
                         .matrices = stage.experts,
                         .matrixStride = view.strides.size() == 3
                                             ? std::optional(view.strides[0])
                                             : std::nullopt});
}

void Product::prefetchMaps() const {
  llvm::for_each(weightMaps, prefetchMap);
  llvm::for_each(rowMaps, prefetchMap);
}

Ptr Product::getRows(Ptr buffer, int slab) const {
  return (buffer + slab * plan.getSlabBytes()).as(stage.lhs);
}

Ptr Product::getWeights(Ptr buffer, int slab) const {
  return getRows(buffer, slab) + plan.rows * side;
}

Val Product::getDepth(Val step, int slab) const {
  return (step * plan.getSlabs() + slab) * side;
}

void Product::fillSteps(
    function_ref<void(size_t, Val, Ptr, Barrier)> fill) const {
  for (size_t lhs = 0; lhs < stage.allLhs.size(); ++lhs)
    kb.forEach(plan.getLhsSteps(stage), [&](Val step) {
      ring.fill(
          [&](Ptr buffer, Barrier full) { fill(lhs, step, buffer, full); });
    });
}

void Product::loadWeights(Val expert, Val columnTile) const {
  // Weights that pass only once should not push the rest out of L2.
  std::optional<Val> policy;
  if (plan.style == Plan::Decode || plan.waveRows)
    policy = createStreamingPolicy(kb);
  Val first = columnTile * partColumns;
  auto loadPart = [&](Ptr to, Val map, Val depth, Barrier full) {
    if (stage.layout == Layout::OutIn)
      return loadBox(to, map, {depth, first, expert}, full, policy);
    for (int column = 0; column < partColumns; column += side)
      loadBox(to + column * side, map, {first + column, depth, expert}, full,
              policy);
  };
  size_t parts = plan.columns / partColumns;
  fillSteps([&](size_t lhs, Val step, Ptr buffer, Barrier full) {
    onLeader(kb, [&] {
      full.arriveExpecting(plan.getSlabs() * plan.columns * slabRowBytes);
      for (int slab = 0; slab < plan.getSlabs(); ++slab)
        for (size_t part = 0; part < parts; ++part)
          loadPart(getWeights(buffer, slab) + part * partColumns * side,
                   weightMaps[lhs * parts + part], getDepth(step, slab), full);
    });
  });
}

void Product::copyRows(const RowTile &tile) const {
  TileCopy copy(kb, stage.lhs, plan.rows, side, copyingWarps * warpSize);
  // The gather happens here: each thread looks its rows up once.
  SmallVector<TileCopy::Source> rows;
  // LLVM would keep each row's place in the tile in a register of its own.
  Val first = pin(tile.firstRow + copy.getRows().front())[0];
  Val last = tile.firstRow + tile.rows - 1;
  int rowStep = plan.rows / int(copy.getRows().size());
  for (int offset = 0; offset < plan.rows; offset += rowStep)
    // A tall tile repeats its last row, to need no flag for each.
    rows.push_back({getLhsRow(kernel, stage.op, min(first + offset, last)),
                    plan.style == Plan::Decode ? first + offset <= last : 1});
  bool isWhole = steps * plan.getSlabs() * side == stage.depth;
  fillSteps([&](size_t, Val step, Ptr buffer, Barrier full) {
    for (int slab = 0; slab < plan.getSlabs(); ++slab) {
      Val depth = getDepth(step, slab);
      SmallVector<TileCopy::Source> sources = rows;
      for (TileCopy::Source &source : sources)
        source.start = source.start + depth;
      copy.start({getRows(buffer, slab), plan.rows, side}, 0, 0, sources,
                 {isWhole ? std::nullopt : std::optional(stage.depth - depth),
                  /*stride=*/1, SharedTile::chunkBytes});
    }
    full.arriveAfterCopies();
  });
}

void Product::loadRows(const RowTile &tile) const {
  if (stage.copiesRows)
    return copyRows(tile);
  // The last box may take other groups' rows, whose sums are never stored.
  int boxRows = std::min(plan.rows, side);
  Val boxes = plan.rows == boxRows ? 1 : ceilDiv(tile.rows, boxRows);
  fillSteps([&](size_t lhs, Val step, Ptr buffer, Barrier full) {
    onLeader(kb, [&] {
      full.arriveExpecting(boxes * (plan.getSlabs() * boxRows * slabRowBytes));
      for (int slab = 0; slab < plan.getSlabs(); ++slab)
        for (int row = 0; row < plan.rows; row += boxRows)
          kb.when(row == 0 ? 1 : row < tile.rows, [&] {
            loadBox(getRows(buffer, slab) + row * side, rowMaps[lhs],
                    {getDepth(step, slab), tile.firstRow + row, 0}, full);
          });
    });
  });
}

void Product::loadNoRows(int64_t emptySteps) const {
  kb.forEach(emptySteps, [&](Val) {
    ring.fill([&](Ptr, Barrier full) {
      if (stage.copiesRows)
        return full.arrive();
      onLeader(kb, [&] { full.arrive(); });
    });
  });
}

Vals Product::multiplyStep(Ptr buffer, Val step, Val firstRow, int blocks,
                           const Vals &sums) const {
  size_t blockSums = sums.size() / blocks;
  Vals next;
  for (int block = 0; block < blocks; ++block) {
    Vals running(ArrayRef(sums).slice(block * blockSums, blockSums));
    for (int slab = 0; slab < plan.getSlabs(); ++slab) {
      Slab rows{kept ? kept->at(0, getDepth(step, slab))
                     : getRows(buffer, slab)};
      Slab weights{getWeights(buffer, slab), stage.layout == Layout::InOut};
      auto [a, b] = plan.style == Plan::Decode ? std::pair(weights, rows)
                                               : std::pair(rows, weights);
      a.data = a.data + (firstRow + block * side) * side;
      running = multiplySlabs(a, b, running);
    }
    next.append(running);
  }
  return next;
}

Vals Product::multiply(Val firstRow, int blocks,
                       function_ref<void()> whenStarted) const {
  // Decoding waits for memory, so it frees each buffer at once. Otherwise a
  // step starts before the last has ended, and frees that one's buffer.
  bool overlaps = plan.style != Plan::Decode;
  size_t count = size_t(blocks) * (overlaps ? plan.columns : plan.rows) / 2;
  Vals carried = pin(Vals(count, kb.f32(0)));
  carried.push_back(0);
  carried = kb.loop(steps, carried, [&](Val step, Vals sums) {
    Val last = sums.pop_back_val(), current = ring.take();
    if (stage.copiesRows && !kept)
      fenceSharedProxy(kb);
    beginProducts(kb);
    sums = multiplyStep(ring.getBuffer(current), step, firstRow, blocks, sums);
    commitProducts(kb);
    awaitProducts(kb, overlaps ? 1 : 0);
    kb.when(overlaps ? step > 0 : 1,
            [&] { ring.release(overlaps ? last : current); });
    sums.push_back(current);
    return sums;
  });
  Val last = carried.pop_back_val();
  if (whenStarted)
    whenStarted();
  if (overlaps) {
    awaitProducts(kb, 0);
    ring.release(last);
  }
  return pin(carried);
}

void Product::ignore() const {
  kb.forEach(steps, [&](Val) { ring.release(ring.take()); });
}
