// A warp empties its boxes into registers at once, so the next run arrives in
// them while it computes.

#include "EpilogueInputs.h"
#include "../../Bodies.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia;
using namespace moe::nvidia::hopper;

EpilogueInputs::EpilogueInputs(DeviceKernel &kernel, const Stage &stage,
                               Ptr boxes, Barrier arrived)
    : kernel(kernel), kb(kernel.kb), stage(stage), boxes(boxes),
      arrived(arrived), parity(kb.variable(kb.i32(0))) {
  for (const BoxedMatrix &matrix : stage.boxedInputs)
    maps.push_back(kernel.passMap(mapRows(kernel.host, stage, matrix)));
}

Vals EpilogueInputs::loadRow(Val row, Val expert) const {
  MatmulStageOp op = stage.op;
  Position position = getEpiloguePosition(kernel, op, {row, 0, expert}, 1);
  return llvm::map_to_vector(stage.rowInputs, [&](unsigned input) {
    return position.load(kernel.getTensor(op.getIns()[input]),
                         op.getIndexingMapsArray()[input]);
  });
}

Box EpilogueInputs::getBox(const BoxedMatrix &matrix, int number) const {
  return Box(
      (boxes + number * SharedLayout::boxBytes).as(matrix.getElementType()));
}

void EpilogueInputs::request(Val exists, Val firstRow, Val firstColumn) const {
  if (maps.empty())
    return;
  auto start = [&] {
    arrived.arriveExpecting(countBoxes(stage.boxedInputs) *
                            SharedLayout::boxBytes);
    int number = 0;
    for (auto [matrix, map] : llvm::zip_equal(stage.boxedInputs, maps))
      for (int i = 0; i < matrix.countBoxes(); ++i) {
        Box box = getBox(matrix, number++);
        Val column = firstColumn * matrix.countParts() + i * box.columns;
        loadBox(box.data, map, {column, firstRow, 0}, arrived,
                createStreamingPolicy(kb));
      }
  };
  // ptxas would turn a branch into predicates, and then start the copies only
  // after the arithmetic that should hide them. It leaves a loop alone.
  kb.forEach(pin(kb.i32(exists))[0], [&](Val) { onLeader(kb, start); });
}

SmallVector<Vals> EpilogueInputs::take() const {
  SmallVector<Vals> inputs(stage.op.getIns().size());
  if (maps.empty())
    return inputs;
  Val now = parity.load();
  arrived.await(now);
  parity.store(now ^ 1);
  int number = 0, lanes = stage.getLanes();
  for (const BoxedMatrix &matrix : stage.boxedInputs) {
    int parts = matrix.countParts();
    Vals pieces;
    for (int i = 0; i < matrix.countBoxes(); ++i)
      pieces.append(getBox(matrix, number++).read(lanes * parts));
    for (int part = 0; part < parts; ++part)
      if (std::optional<unsigned> input = matrix.values[part])
        inputs[*input] = llvm::map_to_vector(pieces, [&](Val piece) {
          return kb.shuffle(piece, piece, lanes,
                            [&](int i) { return i * parts + part; });
        });
  }
  fenceSharedProxy(kb); // The next request overwrites what was read.
  Warp(kb).synchronize();
  return inputs;
}
