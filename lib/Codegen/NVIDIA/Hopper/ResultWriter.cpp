// Elements go through boxes to TMA stores. Row sums are shuffled within quads.

#include "ResultWriter.h"
#include "../StagedSums.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

namespace {
/// Adds neighbouring columns first, as every other kernel does. At each of the
/// two steps across a quad a thread gives away half of its terms, so it ends
/// with one of the run's four sums of its two rows.
class RowSums {
public:
  RowSums(Kernel &kernel, const Stage &stage,
          const MatmulStageOp::Output &output, const Run &run)
      : kernel(kernel), kb(kernel.kb), stage(stage), output(output), run(run),
        warp(kb) {
    for (int pair = 0; pair < side / 4 / stage.getLanes(); ++pair)
      terms.push_back(kb.variable(kb.f32(0)));
  }

  /// Takes each piece in turn. Those that a branch skips count as zero.
  void add(const Vals &yielded) {
    Val term = kb.reduceLanes(yielded[output.firstValue], std::plus());
    if (stage.width % summed != 0) {
      Val column = getPieceColumn(warp, pieces, stage.getLanes());
      term = select(run.firstColumn + column < stage.width, term, 0);
    }
    if (pieces % 2 == 0)
      upper = term;
    else
      terms[pieces / 2].store(trade(upper, term, 1));
    ++pieces;
  }

  void store() const {
    Vals sums;
    for (size_t i = 0, half = terms.size() / 2; i < half; ++i)
      sums.push_back(trade(terms[i].load(), terms[half + i].load(), 2));
    Val total = sumNeighbours(warp, kb.fromLanes(sums), /*threads=*/1);
    TensorRef result = kernel.getTensor(output.tensor);
    Val row = warp.thread / 4 + warp.thread % 2 * 8;
    Val column = run.firstColumn / summed + warp.thread / 2 % 2;
    kb.when((row < run.rows.rows) & (column < result.shape[1]),
            [&] { result.store({run.rows.firstRow + row, column}, total); });
  }

private:
  static constexpr int64_t summed = MatmulStageOp::summedColumns;
  static_assert(side == 2 * summed);

  /// Of two threads that differ in `bit`, one gets the sum of their `first`,
  /// and the other that of their `second`.
  Val trade(Val first, Val second, int bit) const {
    Val keepsFirst = equal(warp.thread & bit, 0);
    Val kept = select(keepsFirst, first, second);
    return kept + warp.exchange(select(keepsFirst, second, first), bit);
  }

  Kernel &kernel;
  KernelBuilder &kb;
  const Stage &stage;
  MatmulStageOp::Output output;
  const Run &run;
  Warp warp;
  size_t pieces = 0;
  Val upper;
  /// A variable for each two pieces.
  SmallVector<Ptr> terms;
};
} // namespace

ResultWriter::ResultWriter(DeviceKernel &kernel, const Stage &stage,
                           const Staging &staging, std::optional<KeptRows> kept)
    : kernel(kernel), kb(kernel.kb), stage(stage), warp(kb), staging(staging),
      kept(kept) {
  Value keptResult = kept ? stage.getChainable()->op.getLhs() : Value();
  for (const BoxedMatrix &matrix : stage.boxedResults) {
    std::optional<Val> map;
    if (matrix.view.root != keptResult)
      map = kernel.passMap(mapRows(kernel.host, stage, matrix));
    for (int number = 0; number < matrix.countBoxes(); ++number)
      targets.push_back({&matrix, map, number});
  }
}

/// Waits until the boxes for `batch` are free.
SmallVector<Box> ResultWriter::takeBoxes(ArrayRef<Target> batch,
                                         const Run &run) const {
  if (!batch.front().map)
    return {Box(kept->at(run.rowInTile, run.firstColumn))};
  Ptr first = staging.take();
  SmallVector<Box> boxes;
  for (auto [i, target] : llvm::enumerate(batch))
    boxes.emplace_back(first.plusBytes(i * SharedLayout::boxBytes)
                           .as(target.matrix->getElementType()));
  return boxes;
}

Val ResultWriter::getPiece(const BoxedMatrix &matrix,
                           const Vals &yielded) const {
  int parts = matrix.countParts(), lanes = stage.getLanes();
  return kb.shuffle(yielded[*matrix.values.front()],
                    yielded[*matrix.values.back()], lanes * parts,
                    [&](int i) { return i % parts * lanes + i / parts; });
}

void ResultWriter::write(function_ref<Vals(size_t)> evaluate,
                         const Run &run) const {
  SmallVector<RowSums, 1> rowSums;
  for (const MatmulStageOp::Output &output : stage.op.getOutputs())
    if (output.kind == MatmulStageOp::Output::RowSums)
      rowSums.emplace_back(kernel, stage, output, run);
  // Pieces are evaluated as late as they can be, to spare registers.
  SmallVector<Vals> yielded;
  auto evaluateUpTo = [&](size_t end) {
    while (yielded.size() < end) {
      yielded.push_back(evaluate(yielded.size()));
      for (RowSums &sums : rowSums)
        sums.add(yielded.back());
    }
  };

  size_t pieces = side / 2 / stage.getLanes();
  for (size_t next = 0; next < targets.size(); next += staging.batch) {
    ArrayRef<Target> batch = ArrayRef(targets).slice(next, staging.batch);
    // Meanwhile the last stores leave the boxes.
    evaluateUpTo(staging.batch > 1 ? Box::piecesAtOnce : pieces);
    SmallVector<Box> boxes = takeBoxes(batch, run);
    auto fill = [&](size_t begin, size_t end) {
      for (size_t first = begin; first < end; first += Box::piecesAtOnce) {
        evaluateUpTo(first + Box::piecesAtOnce);
        for (auto [target, box] : llvm::zip_equal(batch, boxes)) {
          size_t each = pieces / target.matrix->countBoxes();
          if (int(first / each) != target.number)
            continue;
          Vals values;
          for (const Vals &all :
               ArrayRef(yielded).slice(first, Box::piecesAtOnce))
            values.push_back(getPiece(*target.matrix, all));
          box.write(first % each, values);
        }
      }
    };
    // These branches also keep ptxas from starting every piece at once, which
    // spills.
    constexpr int quarters = 4;
    for (int i = 0; i < quarters; ++i)
      kb.when(
          i > 0 && staging.batch > 1
              ? run.firstColumn + i * side / quarters < stage.width
              : 1,
          [&] { fill(i * pieces / quarters, (i + 1) * pieces / quarters); });
    if (!batch.front().map)
      continue;
    staging.publish();
    for (auto [target, box] : llvm::zip_equal(batch, boxes))
      store(box, target, run);
    commitStores(kb); // Even with no store, so that groups count batches.
  }
  // Last, since the fence for a box would wait for these stores.
  evaluateUpTo(pieces);
  for (const RowSums &sums : rowSums)
    sums.store();
}

void ResultWriter::store(const Box &box, const Target &target,
                         const Run &run) const {
  const BoxedMatrix &matrix = *target.matrix;
  const RowTile &rows = run.rows;
  Val column =
      run.firstColumn * matrix.countParts() + target.number * box.columns;
  auto storeWhole = [&] {
    onLeader(kb, [&] {
      storeBox(*target.map, {column, rows.firstRow, 0}, box.data);
    });
  };
  // A box would run on into the next group.
  auto storeLastOfGroup = [&] {
    int lanes = box.getChunkElements(), chunks = box.columns / lanes;
    kb.forEach({warp.thread, rows.rows * chunks, warpSize}, [&](Val i) {
      Val r = i / chunks, c = i % chunks * lanes;
      kb.when(column + c < stage.width * matrix.countParts(), [&] {
        kernel.getTensor(matrix.view.root)
            .store({rows.firstRow + r, column + c + matrix.view.offset},
                   box.at(r, c).load(lanes, SharedTile::chunkBytes));
      });
    });
  };
  kb.when(equal(rows.rows, warpRows), storeWhole, storeLastOfGroup);
}
